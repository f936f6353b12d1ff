// One row's part of the steps for hyper-connections; see spec.h.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

namespace bellpull::cpu {

inline void mean_of_streams(std::span<const float> in, std::span<float> out) {
  const float share = static_cast<float>(out.size()) / static_cast<float>(in.size());
  std::ranges::fill(out, 0.0F);
  for (size_t first = 0; first < in.size(); first += out.size()) {
    for (size_t i = 0; i < out.size(); ++i) out[i] += in[first + i] * share;
  }
}

inline void spread_to_streams(std::span<const float> in, std::span<const float> weights,
                              float scale, float* out, bool add) {
  if (!add) std::fill_n(out, in.size() * weights.size(), 0.0F);
  for (const float weight : weights) {
    for (size_t i = 0; i < in.size(); ++i) out[i] += in[i] * (weight * scale);
    out += in.size();
  }
}

inline void match_streams(const float* a, const float* b, size_t width, std::span<float> out) {
  for (float& match : out) {
    std::array<float, 16> sums{};  // apart, so that the compiler may use vectors
    for (size_t at = 0; at < width; at += sums.size(), a += sums.size(), b += sums.size()) {
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += a[i] * b[i];
    }
    const float x =
        std::accumulate(sums.begin(), sums.end(), 0.0F) / std::sqrt(static_cast<float>(width));
    match = x == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(x), 1e-6F)), x);
  }
}

}  // namespace bellpull::cpu
