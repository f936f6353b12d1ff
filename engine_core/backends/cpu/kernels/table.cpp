// Compiled once per instruction set; BELLPULL_KERNELS names that set's table.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/low_rank.h"
#include "backends/cpu/kernels/matmul.h"
#include "backends/cpu/kernels/sequence.h"

namespace bellpull::cpu {

const Kernels BELLPULL_KERNELS = {
    .block_rows = kBlockRows,
    .float_block_rows = kFloatBlockRows,
    .arithmetic_of = BELLPULL_SET::arithmetic_of,
    .pack = BELLPULL_SET::pack,
    .quantize = BELLPULL_SET::quantize,
    .matmul = BELLPULL_SET::matmul,
    .streamed_rows = BELLPULL_SET::streamed_rows,
    .matmul_streams = BELLPULL_SET::matmul_streams,
    .shrink = shrink,
    .expand = expand,
    .gate = gate,
    .norm = norm,
    .sequence = kSequenceKernels,
    .largest = largest_of,
    .exponentiate = exponentiate,
};

}  // namespace bellpull::cpu
