// The inner loops, as a table that exists once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "backends/cpu/row_kernels.h"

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

struct Kernels : RowKernels {
  int block_rows;
  void (*take_outliers)(const float* in, int tiles, float* rest, Outliers& out);
  void (*quantize)(Layout layout, const float* in, int tiles, Block* out, ptrdiff_t stride);
  void (*multiply)(const StripProduct& product);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace bellpull::cpu
