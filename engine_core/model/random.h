#pragma once

#include <cstdint>

namespace bellpull {

// The SplitMix64 output function.
constexpr uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// In [0, 1). It has no state, so a position's token never depends on what was drawn before it.
constexpr double uniform(uint64_t seed, int choice, int position) {
  const uint64_t bits =
      mix(mix(mix(seed) + static_cast<uint64_t>(choice)) + static_cast<uint64_t>(position));
  return static_cast<double>(bits >> 11U) * 0x1p-53;
}

}  // namespace bellpull
