// The inner loops, as a table that exists once per instruction set.
#pragma once

#include <cstddef>

#include "backends/cpu/row_kernels.h"
#include "backends/cpu/strip.h"

namespace bellpull::cpu {

struct Kernels : RowKernels {
  int block_rows;
  void (*quantize)(const Quantization& row);
  void (*matmul)(const StripMatmul& operands);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace bellpull::cpu
