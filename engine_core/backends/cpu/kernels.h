// The inner loops, as a table that exists once per instruction set, and their operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/sequence_kernels.h"
#include "backends/cpu/strip.h"
#include "model/gating.h"
#include "model/low_rank.h"
#include "model/sizes.h"

namespace bellpull::cpu {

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
  Arithmetic (*arithmetic_of)(TensorType type);
  void (*pack)(const StripPacking& operands);
  void (*quantize)(const Quantization& row);
  void (*matmul)(const StripMatmul& operands);
  // Up to `streamed_rows` rows against up to kMaxStreams strips of one type and length, with the
  // bits of `matmul`. That is no row if the type's arithmetic is slower than memory.
  int (*streamed_rows)(TensorType type);
  void (*matmul_streams)(const StripMatmul* strips, int count);
  void (*shrink)(const Shrink& operands);
  void (*expand)(const Expand& operands);
  // out[row][0..32) = activation(gate[row], up[row]), of inputs that are 32 wide. A null `up` is 1.
  void (*gate)(const Gating& gating, const float* gate, const float* up, int rows, float* out,
               ptrdiff_t out_stride);
  // rms_norm, or with a `bias` layer_norm. `out` may be `in`.
  void (*norm)(const float* in, const float* weight, const float* bias, int width, float epsilon,
               float* out, bool add);
  SequenceKernels sequence;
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
