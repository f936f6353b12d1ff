// The inner loops other than matrix products.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"

namespace bellpull::cpu {

inline constexpr int kSegmentTokens = 512;
inline constexpr int kSegmentQueries = 6;
inline constexpr int kMaxHeadSize = 256;

// Softmax-weighted values, not yet divided by `total`. Weights are relative to exp(peak).
struct Partial {
  alignas(64) float values[kMaxHeadSize];
  float peak;
  float total;
};

// Some queries against one KV head, over up to kSegmentTokens positions.
struct Segment {
  const float* queries[kSegmentQueries];
  int visible[kSegmentQueries];  // how many of the positions each query sees; it may be none
  int count;
  // A page has keys as [dimension][token], then values as [token][dimension].
  const Half* head;  // this head's place in page 0
  ptrdiff_t page_stride;
  const int* pages;
  int head_size;
  float scale;
};

struct RowKernels {
  // out[row][0..32) = silu(gate[row]) * up[row]
  void (*gate)(const float* gate, const float* up, int rows, float* out, ptrdiff_t out_stride);
  void (*norm)(const float* in, const float* weight, int width, float epsilon, float* out);
  // `turn` has head_size / 2 cosines, then as many sines.
  void (*rotate)(float* head, const float* turn, int head_size);
  void (*store)(const float* key, const float* value, int head_size, int token, Half* page);
  void (*attend)(const Segment& segment, Partial* out);
  void (*merge)(Partial& into, const Partial& next, int head_size);
  // These two take a count that is a multiple of 32.
  float (*largest)(const float* in, int count);
  // out = exp((in - peak) * factor); returns the sum.
  float (*exponentiate)(const float* in, int count, float peak, float factor, float* out);
};

}  // namespace bellpull::cpu
