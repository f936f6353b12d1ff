// The inner loops, as a table that exists once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"

namespace bellpull::cpu {

// 32 activations of one row as int8, with the terms that one layout's product needs.
struct Block {
  int8_t codes[kTile];
  float scale;
  float bias;        // see `unbias` in kernels/simd.h
  int32_t start[2];  // what each integer sum starts from; with minimums, [1] is the float total
};

// A row's few largest activations would each cost the 31 beside them most of their precision, so
// they are multiplied apart. That takes three quarters off the error that 8 bits add.
struct Outlier {
  int32_t tile;
  int32_t quad;
  int32_t codes;  // a quad in which only this column is not zero
  float scale;
  float bias;
};
inline constexpr int kOutliers = 4;
struct Outliers {
  Outlier each[kOutliers];
};

// out[row][0..32) = or += strip * in[row]
struct StripProduct {
  Layout layout;
  const uint8_t* strip;
  const uint8_t* next;  // a strip to prefetch meanwhile
  int tiles;
  // For a coded layout, Blocks as [block of rows][tile][row]. Otherwise rows of floats.
  const void* in;
  const Outliers* outliers;  // one for each row, with a coded layout
  int rows;
  int block_rows;  // Kernels::block_rows at most
  float* out;
  ptrdiff_t out_stride;
  bool add;
};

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

struct Kernels {
  int block_rows;
  void (*take_outliers)(const float* in, int tiles, float* rest, Outliers& out);
  void (*quantize)(Layout layout, const float* in, int tiles, Block* out, ptrdiff_t stride);
  void (*multiply)(const StripProduct& product);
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

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace bellpull::cpu
