// One instruction set's matmul kernels. They are slow to compile, so they have a file of their own.
#pragma once

#include "backends/cpu/strip.h"

namespace bellpull::cpu::BELLPULL_SET {

void quantize(const Quantization& row);
void matmul(const StripMatmul& operands);

}  // namespace bellpull::cpu::BELLPULL_SET
