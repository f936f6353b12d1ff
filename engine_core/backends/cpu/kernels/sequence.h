#pragma once

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/gated_delta_net.h"
#include "backends/cpu/kernels/indexer.h"

namespace bellpull::cpu {
namespace {

constexpr SequenceKernels kSequenceKernels = {
    .rope = rope,
    .store_kv = store_kv,
    .copy_group = copy_group,
    .attend = attend,
    .merge = merge,
    .store_index = store_index,
    .score_index = score_index,
    .convolve = convolve,
    .conv1d = conv1d,
    .delta_rule = delta_rule,
};

}  // namespace
}  // namespace bellpull::cpu
