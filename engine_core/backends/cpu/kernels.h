// The inner loops, as a table that exists once per instruction set, and their operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/strip.h"
#include "model/gating.h"
#include "model/low_rank.h"
#include "model/sizes.h"

namespace bellpull::cpu {

inline constexpr int kSegmentTokens = 512;
inline constexpr int kSegmentQueries = 6;

// One KV head's part of a page has keys as [dimension][token], then values as [token][dimension].
// If they are quantized, as int8, scales for each 32 dimensions follow: the keys' as [run][token],
// then the values' in the same way.
constexpr ptrdiff_t head_bytes(int head_size, bool quantized) {
  const ptrdiff_t runs = (head_size + kQuantizedRun - 1) / kQuantizedRun;
  return (quantized ? head_size + (runs * 2) : ptrdiff_t{head_size} * 2) * 2 * kPageTokens;
}

// Softmax-weighted values, not yet divided by `total`. Weights are relative to exp(peak).
struct Partial {
  alignas(64) float values[kMaxHeadSize];
  float peak;
  float total;
};

// Some queries against one KV head, over up to kSegmentTokens positions.
struct Segment {
  const float* queries[kSegmentQueries];
  // A query sees positions [first, end), which may be none. Neither falls from query to query.
  int first[kSegmentQueries];
  int end[kSegmentQueries];
  int count;
  const uint8_t* head;  // this head's place in page 0
  ptrdiff_t page_stride;
  const int* pages;
  int head_size;
  float scale;
  bool quantized;
};

// Gated DeltaNet's causal convolution of one head's channels, over the rows of a span.
struct Conv1d {
  float* rows;  // overwritten
  ptrdiff_t row_stride;
  int count;
  int size;
  const float* weights;  // [tap][channel]
  float* history;        // [tap - 1][channel]
  ptrdiff_t channels;
  int taps;
  float length;  // if not 0, each result is scaled to this length
};

// Gated DeltaNet's update of one value head's state, over the rows of a span.
struct DeltaRule {
  const float *queries, *keys, *values;
  ptrdiff_t row_stride;
  const float *kept, *written;  // for each row: the state's decay, and the share of the new value
  int count;
  int key_size;
  int value_size;
  float* state;
  float* out;
  ptrdiff_t out_stride;
};

inline constexpr int kShrinkRows = 4;

// out[row][0..rank) = A in[row], times the units and the row's scale. See LowRank for the codes.
struct Shrink {
  const uint8_t* codes;
  bool is_int8;
  int rank;
  int columns;
  const float* units;
  int count;
  const float* in[kShrinkRows];
  float scales[kShrinkRows];
  float* out;
};

// out[rows[i].row - first_row][0..32) += a strip of B times in[i][0..rank)
struct Expand {
  const uint8_t* codes;
  bool is_int8;
  int rank;
  const float* in;
  const AdaptedRow* rows;
  int count;
  int first_row;
  float* out;
  ptrdiff_t out_stride;
};

struct Kernels {
  // How many input rows `matmul` takes through a strip at a time: of any layout, and of floats.
  int block_rows;
  int float_block_rows;
  void (*quantize)(const Quantization& row);
  void (*matmul)(const StripMatmul& operands);
  void (*shrink)(const Shrink& operands);
  void (*expand)(const Expand& operands);
  // out[row][0..32) = activation(gate[row], up[row]), of inputs that are 32 wide. A null `up` is 1.
  void (*gate)(const Gating& gating, const float* gate, const float* up, int rows, float* out,
               ptrdiff_t out_stride);
  // rms_norm, or with a `bias` layer_norm. `out` may be `in`.
  void (*norm)(const float* in, const float* weight, const float* bias, int width, float epsilon,
               float* out, bool add);
  // `cos_sin` has a cosine for each pair of dimensions, then as many sines.
  void (*rope)(float* head, const float* cos_sin, int pairs);
  void (*store_kv)(const float* key, const float* value, int head_size, int token, bool quantized,
                   uint8_t* head);
  void (*attend)(const Segment& segment, Partial* out);
  void (*merge)(Partial& into, const Partial& next, int head_size);
  void (*conv1d)(const Conv1d& convolution);
  void (*delta_rule)(const DeltaRule& recurrence);
  // These two take a count that is a multiple of 32.
  float (*largest)(const float* in, int count);
  // out = exp((in - peak) * factor); returns the sum.
  float (*exponentiate)(const float* in, int count, float peak, float factor, float* out);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace bellpull::cpu
