// Compiled once per instruction set; BELLPULL_KERNELS names that set's table.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/matmul.h"
#include "backends/cpu/kernels/row_table.h"

namespace bellpull::cpu {

const Kernels BELLPULL_KERNELS = {
    kRowKernels,
    kBlockRows,
    BELLPULL_SET::quantize,
    BELLPULL_SET::matmul,
};

}  // namespace bellpull::cpu
