#pragma once

#include "backends/cpu/kernels/attend.h"
#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {
namespace {

constexpr RowKernels kRowKernels = {
    .gate = gate,
    .norm = norm,
    .rotate = rotate,
    .store = store_token,
    .attend = attend,
    .merge = merge,
    .largest = largest_of,
    .exponentiate = exponentiate,
};

}  // namespace
}  // namespace bellpull::cpu
