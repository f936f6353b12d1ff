// One instruction set's products. They are slow to compile, so they have a file of their own.
#pragma once

#include "backends/cpu/strip.h"

namespace bellpull::cpu::BELLPULL_SET {

void take_outliers(const float* in, int tiles, float* rest, Outliers& out);
void quantize(Layout layout, const float* in, int tiles, Block* out, ptrdiff_t stride);
void multiply(const StripProduct& product);

}  // namespace bellpull::cpu::BELLPULL_SET
