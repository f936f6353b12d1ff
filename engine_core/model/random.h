// Random numbers without state, so that a position's token never depends on earlier samples.
//
// A token is picked by a race, which is the Gumbel-max trick: each arrives at -log1p(-uniform(key,
// token)) / weight, and the first wins. That samples in proportion to the weights, with no sorting.
// Two distributions that are alike, such as a draft model's and its target's, mostly agree.
#pragma once

#include <cstdint>

namespace bellpull {

constexpr uint64_t splitmix64(uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// In [0, 1).
constexpr double uniform(uint64_t key, int lane) {
  const uint64_t bits = splitmix64(key + (static_cast<uint64_t>(lane) * 0x9E3779B97F4A7C15ULL));
  return static_cast<double>(static_cast<int64_t>(bits >> 11U)) * 0x1p-53;
}

}  // namespace bellpull
