// The operands of the matmul kernel, which takes one strip of 32 weight rows (see layout.h).
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"

namespace bellpull::cpu {

// Adding a small integer to the bits of this float adds the same to its value.
inline constexpr float kMagic = 0x1.8p23F;
inline constexpr int32_t kMagicBits = 0x4B400000;

// Added to a group's factor where its minimums are divided by it. It changes no half but 0.
inline constexpr float kLeastFactor = 0x1p-60F;

// 32 activations of one row as int8, with the sums that the weights' layout needs precomputed.
struct ActivationBlock {
  int8_t codes[kTile];
  float scale;
  float bias;        // see `unbias` in kernels/dot.h
  int32_t terms[2];  // see `start_of`, `bias_of` and `total_of` in kernels/quantize.h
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
inline constexpr int kOutlierCode = 127;
inline constexpr int kMaxOutliers = 8;
struct Outliers {
  Outlier each[kMaxOutliers];
};

// All in which one instruction set's matmul of a type rounds otherwise than another's, once the
// activations are quantised.
struct Arithmetic {
  bool is_fused;          // whether a product and the sum after it are rounded once
  bool has_zero_in_bias;  // see kZeroInBias in kernels/quantize.h
  bool sums_groups;       // see kSumsGroups in kernels/tiles.h
  uint8_t outliers;
};

// One row of floats, made ready for a quantized layout.
struct Quantization {
  TensorType type;
  const float* in;
  int tiles;
  float* scratch;  // as long as the row
  Outliers* outliers;
  ActivationBlock* out;
  ptrdiff_t stride;  // from tile to tile
};

// Turns 32 rows, as a GGUF file has them, into a strip.
struct StripPacking {
  TensorType type;
  const uint8_t* rows;
  ptrdiff_t row_stride;
  int tiles;
  StripHeader header;
  uint8_t* strip;
  // Half as many bytes as the rows have are prefetched from here meanwhile, unless the type is
  // compact: it is packed in a fraction of the time that its matmul takes.
  const uint8_t* ahead;
};

inline constexpr int kMaxStripRows = 264;
inline constexpr int kMaxStreams = 4;
inline constexpr int kMaxStreamedRows = 4;

// out[row][0..32) = or += strip * in[row]
struct StripMatmul {
  TensorType type;
  bool add;
  bool prefetches_half;
  int tiles;
  const uint8_t* strip;
  const uint8_t* next;  // a strip to prefetch meanwhile
  // For a quantized layout, ActivationBlocks as [block of rows][tile][row]. Else rows of floats.
  const void* in;
  const Outliers* outliers;  // one for each row, with a quantized layout
  int rows;                  // kMaxStripRows at most
  int block_rows;            // at most what Kernels has for the layout
  float* out;
  ptrdiff_t out_stride;
};

}  // namespace bellpull::cpu
