// From one query's scores to its weights, over whole tiles of a segment's positions.
#pragma once

#include "backends/cpu/kernels/kv_page.h"

namespace bellpull::cpu {
namespace {

// Turns scores into exp((score - peak) * factor), to within 3 parts in a million, and returns their
// sum. A tile's vectors take each step together, because one alone would wait for its last result.
BELLPULL_OUTLINE float exponentiate_scores(float* scores, Positions tiles, float peak,
                                           float factor) {
  constexpr int kVectors = 4 * kLanes <= kTile ? 4 : 2;
  constexpr float kSeries[] = {0.00957010165F, 0.0559178621F, 0.240247448F, 0.693121815F,
                               0.999999261F};
  const Floats to_power = splat(factor * 1.44269504F);  // of 2
  Floats totals{};
  for (float* at = scores + tiles.first; at < scores + tiles.end; at += kVectors * kLanes) {
    Floats shifted[kVectors];
    Floats rest[kVectors];
    Floats series[kVectors];
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) rest[v] = widen(at + (v * kLanes)) - peak;
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) shifted[v] = fma(rest[v], to_power, splat(kMagic));
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      rest[v] = fma(rest[v], to_power, kMagic - shifted[v]);
      series[v] = splat(kSeries[0]);
    }
    BELLPULL_UNROLL
    for (int i = kVectors; i < 5 * kVectors; ++i) {
      Floats& own = series[i % kVectors];
      own = fma(own, rest[i % kVectors], splat(kSeries[i / kVectors]));
    }
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto power = as<Floats>(as<Words>(series[v]) + (as<Words>(shifted[v]) << 23));
      series[v] = shifted[v] > kMagic - 64 ? power : Floats{};
      store(at + (v * kLanes), series[v]);
    }
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; v += 2) totals += series[v] + series[v + 1];
  }
  return sum(totals);
}

// Rounds weights times scales to codes, and returns the codes' own scale.
template <class Code>
BELLPULL_OUTLINE float round_weights(const float* weights, const float* scales, Positions tiles,
                                     int16_t* codes) {
  Floats peaks[2] = {};
  Floats totals[2] = {};
  for (int token = tiles.first; token < tiles.end; token += 2 * kLanes) {
    BELLPULL_UNROLL
    for (int v = 0; v < 2; ++v) {
      const int at = token + (v * kLanes);
      const Floats weight = widen(weights + at) * widen(scales + at);
      peaks[v] = larger(weight, peaks[v]);
      totals[v] += weight;
    }
  }
  float scale = (largest(larger(peaks[0], peaks[1])) + 1e-30F) * (1 / kLargestShort);
  if constexpr (sizeof(Code) == 2) {  // a whole segment of 8-bit values cannot overflow
    const float least = sum(totals[0] + totals[1]) * (1 / kLargestWeightSum);
    scale = least > scale ? least : scale;
  }
  const float inverse = 1 / scale;
#pragma GCC unroll 2
  for (int token = tiles.first; token < tiles.end; token += kLanes)
    narrow(codes + token, nearest(widen(weights + token) * widen(scales + token) * inverse));
  return scale;
}

}  // namespace
}  // namespace bellpull::cpu
