#pragma once

#include <span>
#include <vector>

#include "model/sampling.h"

namespace bellpull {

// For each token that would carry on a repetition of n tokens, a penalty of
// dry_multiplier * dry_base ^ (n - dry_allowed_length). Sorted by token. It takes linear time.
std::vector<Adjustment> dry_penalties(const Sampling& s, std::span<const int> context);

}  // namespace bellpull
