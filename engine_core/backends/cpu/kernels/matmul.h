// One instruction set's matmul kernels. They are slow to compile, so they have files of their own.
#pragma once

#include "backends/cpu/strip.h"

namespace bellpull::cpu::BELLPULL_SET {

Arithmetic arithmetic_of(TensorType type);
void pack(const StripPacking& operands);
void quantize(const Quantization& row);
void matmul(const StripMatmul& operands);
int streamed_rows(TensorType type);
void matmul_streams(const StripMatmul* strips, int count);

}  // namespace bellpull::cpu::BELLPULL_SET
