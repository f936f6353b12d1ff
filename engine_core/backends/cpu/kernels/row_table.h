#pragma once

#include "backends/cpu/kernels/attend.h"
#include "backends/cpu/kernels/recur.h"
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
    .convolve = convolve,
    .recur = recur,
    .largest = largest_of,
    .exponentiate = exponentiate,
};

}  // namespace
}  // namespace bellpull::cpu
