// Compiled once per instruction set; BELLPULL_KERNELS names that set's table.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/gated_delta_net.h"
#include "backends/cpu/kernels/low_rank.h"
#include "backends/cpu/kernels/matmul.h"

namespace bellpull::cpu {

const Kernels BELLPULL_KERNELS = {
    .block_rows = kBlockRows,
    .float_block_rows = kFloatBlockRows,
    .quantize = BELLPULL_SET::quantize,
    .matmul = BELLPULL_SET::matmul,
    .shrink = shrink,
    .expand = expand,
    .gate = gate,
    .norm = norm,
    .rope = rope,
    .store_kv = store_kv,
    .attend = attend,
    .merge = merge,
    .conv1d = conv1d,
    .delta_rule = delta_rule,
    .largest = largest_of,
    .exponentiate = exponentiate,
};

}  // namespace bellpull::cpu
