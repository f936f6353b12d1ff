#pragma once

#include <vector>

namespace bellpull {

// A window's activations between two stages.
struct Handoff {
  std::vector<std::vector<float>> registers;
};

}  // namespace bellpull
