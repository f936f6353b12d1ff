#pragma once

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/gated_delta_net.h"

namespace bellpull::cpu {
namespace {

constexpr SequenceKernels kSequenceKernels = {
    .rope = rope,
    .store_kv = store_kv,
    .attend = attend,
    .merge = merge,
    .conv1d = conv1d,
    .delta_rule = delta_rule,
};

}  // namespace
}  // namespace bellpull::cpu
