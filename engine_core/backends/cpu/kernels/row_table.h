#pragma once

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/gated_delta_net.h"
#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {
namespace {

constexpr RowKernels kRowKernels = {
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

}  // namespace
}  // namespace bellpull::cpu
