// The kernels, and their arguments. All pointers are to device memory.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/layout.h"
#include "model/gating.h"
#include "model/low_rank.h"
#include "model/sizes.h"

namespace bellpull {
struct Adjustment;
}

// Arguments are compared byte by byte, to find the CUDA graph that has them, so they must have no
// padding. That is what the `unused` fields are for. x, y and z are a block's place in its grid.
#pragma GCC diagnostic push
#pragma GCC diagnostic warning "-Wpadded"

namespace bellpull::cuda {

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

// The size of grid for so many rows, spans or outputs. Blocks past those end at once.
constexpr int padded(int count) {
  constexpr int kUnit = 128;
  return count > kUnit ? round_up(count, kUnit) : static_cast<int>(std::bit_ceil(1U * count));
}

template <class Args>
struct Kernel {
  const void* address;
};

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kMaxThreads = 1024;

// Activations are written twice: as floats, and as halves for the matmuls to read. The halves are
// divided by this, so that they reach a million.
inline constexpr float kHalfUnit = 16;

// Of every 32 halves, pair 4t + i lies at 4i + t. That is where a tensor core expects the columns
// whose weights lane t has (layout.h). A form that nothing will read may be null.
struct RowsView {
  float* floats;
  uint16_t* halves;
  size_t stride;
  const int* count;  // of rows. A grid may have more, for graphs to come in few sizes.
};

struct GatingView {
  int activation;
  float limit;
  float slope;
};

constexpr GatingView view_of(const Gating& gating) {
  return {static_cast<int>(gating.activation), gating.limit, gating.slope};
}

// --- kernels/rowwise.cu. Unless it says otherwise, x is the row and y a block of columns.

// out = out * kept + in * added, over columns [first, first + size) of every `period` of `in`.
struct MoveArgs {
  const float* in;
  size_t in_stride;
  const int* rows;  // of `in`; null for the same as of `out`
  RowsView out;
  int first, size, period;
  float kept, added;
  int unused;
};
extern const Kernel<MoveArgs> kMove;

// x is a block of 16-byte pieces.
struct CopyArgs {
  const void* from;
  void* to;
  size_t pieces;
};
extern const Kernel<CopyArgs> kCopy;

// A thread has eight columns.
struct EmbedArgs {
  MatrixView table;
  const int* tokens;
  RowsView out;
  float scale;
  int unused;
};
extern const Kernel<EmbedArgs> kEmbed;

inline constexpr int kShortRun = 4 * kLanes;

// rms_norm, or with a bias layer_norm. y is a run of `size` columns, or for kShortNorm kWarps of
// them.
struct NormArgs {
  RowsView in, out;
  const float* weight;
  const float* bias;
  int size;
  float epsilon;
  int add;
  int weights;  // how many there are, after which they repeat
};
extern const Kernel<NormArgs> kNorm, kShortNorm;

struct GatherArgs {
  RowsView in, out;
  const float* columns;  // below -1 for one that stays as it is
};
extern const Kernel<GatherArgs> kGather;

struct ClampArgs {
  RowsView in, out;
  float least, most;
};
extern const Kernel<ClampArgs> kClamp;

struct ActivateArgs {
  RowsView gate, up, out;
  GatingView gating;
  int unused;
};
extern const Kernel<ActivateArgs> kActivate;

// --- kernels/streams.cu. x is the row and y a block of columns, or for kMatchStreams the stream.

struct StreamsArgs {
  RowsView a, b, out;
  float scale;
  int add;
};
extern const Kernel<StreamsArgs> kMeanOfStreams, kSpreadToStreams, kMatchStreams;

// --- kernels/matmul.cu, kernels/tiled_matmul.cu and kernels/add_slices.cu

inline constexpr int kFewRows = 8;  // of activations, in a block of kMatmul
inline constexpr int kMaxMatmuls = 4;
inline constexpr int kExpertParts = 3;
inline constexpr int kStepTiles = 2;  // that are copied and multiplied together
inline constexpr int kInputPieces = kStepTiles * kTile / 8;  // of 16 bytes, in a step of a row
inline constexpr int kMaxRingSteps = 8;

// A pair is a row and one of its experts, numbered row * used + rank. A batch is as many pairs of
// one expert as a block has rows, or fewer.
struct Batch {
  int expert;
  int first;  // in the list of pairs
  int count;
};

// x is a block of rows, or a batch. y is a few strips of one of the matrices.
//
// The columns are cut into slices. Each slice is summed from zero, tile by tile, and then the
// slices are added in order. Every kernel keeps to that, so they all give a row the same bits.
struct MatmulArgs {
  MatrixView weights[kMaxMatmuls];
  RowsView outs[kMaxMatmuls];
  const float* addends[kMaxMatmuls];  // from adapters, as [row][output]; or null
  int ends[kMaxMatmuls];              // in y
  RowsView in;
  // With batches, the weights are experts[expert * kExpertParts]. Those not loaded are skipped.
  const Batch* batches;
  const int* pairs;
  const MatrixView* experts;
  // With these, z is the one slice that a tiled kernel's block does, and kAddSlices follows.
  float* partials;    // [row][y][slice][thread]
  int pairs_per_row;  // of `in`
  int rows;           // padded; with batches, the most that one has
  int blocks;         // in y
  int slices;
  int slice_tiles;  // a multiple of kStepTiles
  int ring_steps;   // that shared memory holds
  int step_pieces;  // of 16 bytes, that a step of a warp's weights has there
  int add;
  int gated;  // the first two matrices are a gate and an up projection
  GatingView gating;
};
// A warp has one slice of a strip, and a ring of steps to itself, each with weights and then rows.
extern const Kernel<MatmulArgs> kMatmul;

inline constexpr int kFewestRingPieces = 72;  // for the warp's sums

constexpr int ring_pieces_of(const MatmulArgs& a) {
  const int pieces =
      a.ring_steps * (a.step_pieces + ((a.rows < kFewRows ? a.rows : kFewRows) * kInputPieces));
  return pieces < kFewestRingPieces ? kFewestRingPieces : pieces;
}

// A warp has a strip. Shared memory has a ring of the block's rows, one of each warp's weights, and
// the block's totals. If a block has one slice, those take the place of the rings.
struct TiledMatmul {
  Kernel<MatmulArgs> kernel;
  int rows;
  int unused = 0;
};
extern const TiledMatmul kTiledMatmuls[3];  // by growing rows

constexpr int tiled_step_bytes(const MatmulArgs& a, int rows) {
  return 16 * ((rows * kInputPieces) + (kWarps * a.step_pieces));
}
constexpr int totals_bytes(int rows) { return rows * kThreads * static_cast<int>(sizeof(float)); }

// x is a few rows, and a thread has four columns.
extern const Kernel<MatmulArgs> kAddSlices;

// For a plain matmul, and the norm of its one output. x is the row.
struct AddSlicesAndNormArgs {
  MatmulArgs matmul;
  NormArgs norm;
};
extern const Kernel<AddSlicesAndNormArgs> kAddSlicesAndNorm;

// --- kernels/low_rank.cu

// A LowRank. Its rank is 0 where an adapter leaves the matrix alone.
struct LowRankView {
  const uint8_t *a, *b;
  const float* units;
  int rank;
  int is_int8;
};

struct LowRankArgs {
  const LowRankView* views;  // by adapter
  const AdaptedRow* uses;    // by row, and then by adapter
  const int* first_uses;     // by row, and then their count
  RowsView in;
  float* products;  // A x, as [use][most_rank]
  float* addends;
  int adapters;
  int most_rank;
  int outputs;
  int unused;
};
// x is a use, and a warp has one rank.
extern const Kernel<LowRankArgs> kShrink;
// x is a row, and y a block of outputs.
extern const Kernel<LowRankArgs> kExpand;

// --- kernels/route.cu

inline constexpr int kMaxExperts = 1024;

struct RouteArgs {
  RowsView logits;
  const float* scales;  // by expert, or null
  int* chosen;          // by pair
  float* weights;       // by pair
  int* pairs;
  Batch* batches;
  int batch_count;  // those that are not needed are left empty
  int used;
  int renormalise;
  int batch_rows;
  const float* bias;  // of sigmoid routing, or null
  int groups, groups_used;
};
// A warp has a row. With several blocks, kBatchPairs follows, as one block.
extern const Kernel<RouteArgs> kRoute, kBatchPairs;

struct CombineArgs {
  RowsView in;  // by pair
  RowsView out;
  const float* weights;
  int used;
  int add;
};
extern const Kernel<CombineArgs> kCombine;

// --- kernels/sample.cu

struct SamplerOpView {
  int kind;
  float value;
  int count;  // of a top-k, or of the adjustments
  int first_adjustment;
};

struct OutputView {
  uint64_t key;
  int row;
  int scored_token;
  int logprobs;
  int first_scored;  // where the sampled token goes, followed by the likeliest
  int first_word;    // of its mask, or -1
  int first_op;
  int ops;
  int unused;
};

struct Scored {
  int token;
  float logprob;
};

// x is the output.
struct SampleArgs {
  RowsView logits;
  float* scratch;  // a row for each output
  const OutputView* outputs;
  const SamplerOpView* ops;
  const Adjustment* adjustments;
  const uint32_t* words;
  Scored* scored;
  const int* count;  // of the outputs
};
extern const Kernel<SampleArgs> kSample;

}  // namespace bellpull::cuda

#pragma GCC diagnostic pop
