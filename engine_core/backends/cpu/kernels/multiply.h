// One instruction set's products. They are slow to compile, so they have a file of their own.
#pragma once

#include "backends/cpu/strip.h"

namespace bellpull::cpu::BELLPULL_SET {

void quantize(const Quantization& row);
void multiply(const StripProduct& product);

}  // namespace bellpull::cpu::BELLPULL_SET
