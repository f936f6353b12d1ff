#pragma once

#include <cstdint>

namespace bellpull {

// Functions of a gate projection's value g and an up projection's value u.
enum class Activation : uint8_t {
  Silu,         // g sigmoid(g) u
  Gelu,         // g (1 + tanh(sqrt(2 / pi) (g + 0.044715 g^3))) / 2 u
  Sigmoid,      // sigmoid(g) u
  ClampedSilu,  // g sigmoid(slope g) (u + 1), with g <= limit and |u| <= limit
  SoftCap,      // limit tanh(g / limit) u
  GeluErf,      // g (1 + erf(g / sqrt(2))) / 2 u
};

struct Gating {
  Activation activation = Activation::Silu;
  float limit = 0;
  float slope = 1;
};

}  // namespace bellpull
