#pragma once

#include <span>
#include <vector>

#include "model/sampling.h"

namespace bellpull {

// For each token that would carry on a repetition of n tokens, a penalty of
// multiplier * base ^ (n - allowed_length). By token. The time is linear in the context.
std::vector<Adjustment> dry_penalties(const Dry& dry, std::span<const int> context);

}  // namespace bellpull
