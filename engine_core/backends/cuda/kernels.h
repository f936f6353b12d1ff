// The kernels, and their arguments. All pointers are to device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/layout.h"
#include "model/gating.h"
#include "model/page.h"

// Arguments are compared byte by byte, to find the graph that has them.
#pragma GCC diagnostic push
#pragma GCC diagnostic warning "-Wpadded"

namespace bellpull::cuda {

template <class T>
constexpr T round_up(T value, T unit) {
  return (value + unit - 1) / unit * unit;
}

constexpr int units_for(int count, int unit) { return (count + unit - 1) / unit; }

template <class Args>
struct Kernel {
  const void* address;
};

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kMostThreads = 1024;

// Activations are written twice: as floats, and as halves for the products to read. The halves
// count in this unit, so that they reach a million.
inline constexpr float kHalfUnit = 16;

struct RowsView {
  float* floats;
  uint16_t* halves;
  size_t stride;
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
  RowsView out;     // its halves may be null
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

// y is a run of `size` columns.
struct NormArgs {
  RowsView in, out;
  const float* weight;
  const float* bias;
  int size;
  float epsilon;
  int add;
  int unused;
};
extern const Kernel<NormArgs> kNorm;

struct ActivateArgs {
  RowsView gate, up, out;
  GatingView gating;
  int unused;
};
extern const Kernel<ActivateArgs> kActivate;

// --- kernels/multiply.cu

inline constexpr int kBlockRows = 32;  // of activations
inline constexpr int kMostProducts = 4;
inline constexpr int kExpertParts = 3;

// A pair is a row and one of its experts, numbered row * used + rank. A batch is up to kBlockRows
// pairs of one expert.
struct Batch {
  int expert;
  int first;  // in the list of pairs
  int count;
};

// x is a block of rows, or a batch. y is a few strips of one of the matrices.
struct MultiplyArgs {
  MatrixView weights[kMostProducts];
  RowsView outs[kMostProducts];
  int ends[kMostProducts];    // in y
  int slices[kMostProducts];  // the warps that share the columns of a strip
  RowsView in;
  // With batches, the weights are experts[expert * kExpertParts], and those without data are left.
  const Batch* batches;
  const int* pairs;
  const MatrixView* experts;
  int pairs_per_row;  // of `in`
  int rows;
  int add;
  int gated;  // the first two matrices are a gate and its values
  GatingView gating;
  int unused;
};
extern const Kernel<MultiplyArgs> kMultiply;

// --- kernels/route.cu

inline constexpr int kMostExperts = 1024;

// One block.
struct RouteArgs {
  RowsView logits;
  const float* scales;  // by expert, or null
  int* chosen;          // by pair
  float* weights;       // by pair
  int* pairs;
  Batch* batches;
  int batch_count;  // those that are not needed are left empty
  int rows;
  int used;
  int renormalise;
};
extern const Kernel<RouteArgs> kRoute;

struct SharesArgs {
  RowsView in;  // by pair
  RowsView out;
  const float* weights;
  int used;
  int add;
};
extern const Kernel<SharesArgs> kShares;

// --- kernels/attend.cu

inline constexpr int kSegmentTokens = 256;
inline constexpr int kBundleQueries = 16;
inline constexpr int kMostHeadSize = 512;
inline constexpr int kCodedRun = 32;

// One layer's keys and values, as [page][KV head]. A head has its keys and then its values, each
// in squares of 16 tokens by 16 dimensions that are laid out as `mma` wants them. Bytes are
// followed by their scales, as [keys, values][run of dimensions][token].
struct CacheView {
  uint8_t* data;
  int kv_heads;
  int head_size;
  int coded;
  int window;
};

constexpr int head_bytes(const CacheView& cache) {
  const int elements = 2 * kPageTokens * cache.head_size;
  const int scales = 2 * kPageTokens * units_for(cache.head_size, kCodedRun);
  return cache.coded != 0 ? elements + (2 * scales) : 2 * elements;
}

struct SpanView {
  int first_row;
  int rows;
  int position;
  int first_page;  // in the window's lists of pages
  int state;
};

// x is the row. A warp has a head of the queries, the keys or the values.
struct StoreArgs {
  CacheView cache;
  RowsView queries, keys, values;  // without keys, it only turns the queries
  const SpanView* spans;
  const int* row_spans;
  const int* pages;
  const float* frequencies;
  int turned_pairs;
  float turn_scale;
};
extern const Kernel<StoreArgs> kStore;

// Some of a span's queries for one KV head, which are numbered by row and then by head.
struct Bundle {
  SpanView span;
  int first;
  int count;
};

struct Positions {
  int first;
  int end;
};

constexpr Positions seen_by(const SpanView& span, int row, int window, bool causal) {
  const int end = span.position + (causal ? row + 1 : span.rows);
  return {window > 0 && end > window ? end - window : 0, end};
}

constexpr Positions seen_by(const Bundle& bundle, int group, int window, bool causal) {
  return {seen_by(bundle.span, bundle.first / group, window, causal).first,
          seen_by(bundle.span, (bundle.first + bundle.count - 1) / group, window, causal).end};
}

// x is a bundle and y a KV head. Without `partials`, a block does all of its segments. With them
// z is the segment, and kMerge follows, for which z is the query.
struct AttendArgs {
  CacheView cache;
  RowsView queries, out;
  const Bundle* bundles;
  const int* pages;
  const float* sinks;
  float* partials;  // [row][head][segment][values, peak, total]
  int segments;
  int group;
  int causal;
  float scale;
};
extern const Kernel<AttendArgs> kAttend, kMerge;

// --- kernels/recur.cu

inline constexpr int kMostTaps = 8;

// x is the span and y the head: for kConvolve of the queries, keys and values, and for kRecur of
// the values. There a warp has one of its dimensions.
struct RecurArgs {
  RowsView in, a, b, out;
  const SpanView* spans;
  const float* convolution;
  const float* decay;
  const float* decay_bias;
  float* states;  // each has the last rows of `in`, and then [head][value][key]
  size_t state_stride;
  int key_heads, value_heads, key_size, value_size, taps, cycles_keys;
};
extern const Kernel<RecurArgs> kConvolve, kRecur;

// --- kernels/sample.cu

struct SamplerOpView {
  int kind;
  float value;
  int count;  // of a top-k, or of the adjustments
  int first_adjustment;
};

struct AdjustmentView {
  int token;
  float shrink, add;
};

struct OutputView {
  uint64_t key;
  int row;
  int given;
  int logprobs;
  int first_scored;  // where the token drawn goes, followed by the likeliest
  int first_word;    // of its mask, or -1
  int first_step;
  int steps;
  int unused;
};

struct Scored {
  int token;
  float logprob;
};

// x is the draw.
struct SampleArgs {
  RowsView logits;
  float* scratch;  // a row for each draw
  const OutputView* outputs;
  const SamplerOpView* steps;
  const AdjustmentView* adjustments;
  const uint32_t* words;
  Scored* scored;
};
extern const Kernel<SampleArgs> kSample;

}  // namespace bellpull::cuda

#pragma GCC diagnostic pop
