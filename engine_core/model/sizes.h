// Sizes on which the checks of a model and every back end's kernels must agree.
#pragma once

namespace bellpull {

inline constexpr int kPageTokens = 16;
inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxKeySize = 576;  // of latent attention, whose values are a part of its keys
inline constexpr int kMaxStateDrafts = 7;  // in one span of a model with recurrent layers
inline constexpr int kMaxExpertGroups = 32;
inline constexpr float kLeastScoreSum = 1e-20F;  // of sigmoid routing, whose scores may all be 0
inline constexpr int kMaxTaps = 8;               // of Gated DeltaNet's convolution
inline constexpr int kQuantizedRun = 32;         // dimensions that share a scale in a Q8_0 KV cache

template <class T>
constexpr T round_up(T value, T unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace bellpull
