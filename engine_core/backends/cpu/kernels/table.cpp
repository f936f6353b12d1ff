// Compiled once per instruction set; BELLPULL_KERNELS names that set's table.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/attend.h"
#include "backends/cpu/kernels/multiply.h"
#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {

const Kernels BELLPULL_KERNELS = {
    .block_rows = kBlockRows,
    .take_outliers = take_outliers,
    .quantize = quantize,
    .multiply = multiply,
    .gate = gate,
    .norm = norm,
    .rotate = rotate,
    .store = store_token,
    .attend = attend,
    .merge = merge,
    .largest = largest_of,
    .exponentiate = exponentiate,
};

}  // namespace bellpull::cpu
