// The choice of one row's experts; see MoESpec.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "model/sizes.h"
#include "model/spec.h"

namespace bellpull::cpu {

inline constexpr float kOutOfTheRanking = -std::numeric_limits<float>::infinity();

// The index of the first of the largest values, which is then taken out of the ranking.
inline int take_best(std::span<float> values) {
  const auto best = std::ranges::max_element(values);
  *best = kOutOfTheRanking;
  return static_cast<int>(best - values.begin());
}

inline void keep_best_groups(const SigmoidRouting& routing, std::span<float> ranks) {
  const size_t size = ranks.size() / routing.groups;
  std::vector<float> sums;
  for (size_t first = 0; first < ranks.size(); first += size) {
    float best = kOutOfTheRanking;
    float second = kOutOfTheRanking;
    for (const float rank : ranks.subspan(first, size)) {
      second = std::max(second, std::min(best, rank));
      best = std::max(best, rank);
    }
    sums.push_back(best + second);
  }
  for (int kept = 0; kept < routing.groups_used; ++kept) take_best(sums);
  for (size_t group = 0; group < sums.size(); ++group) {
    if (sums[group] != kOutOfTheRanking)
      std::ranges::fill(ranks.subspan(group * size, size), kOutOfTheRanking);
  }
}

// Fills `chosen` and `weights`, the best expert first.
inline void route_row(const MoESpec& spec, std::span<const float> row, std::span<int> chosen,
                      std::span<float> weights) {
  std::vector<float> logits(row.begin(), row.end());
  for (float& logit : logits) logit = std::isfinite(logit) ? logit : 0;
  const float peak = std::ranges::max(logits);
  auto score = [&](float logit) {
    return spec.sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - peak);
  };
  std::vector<float> ranks = logits;
  if (const auto& routing = spec.sigmoid) {
    for (size_t at = 0; at < ranks.size(); ++at) ranks[at] = score(logits[at]) + routing->bias[at];
    if (routing->groups_used < routing->groups) keep_best_groups(*routing, ranks);
  }
  float total = spec.sigmoid ? kLeastScoreSum : 0;
  for (size_t rank = 0; rank < chosen.size(); ++rank) {
    chosen[rank] = take_best(ranks);
    total += weights[rank] = score(logits[chosen[rank]]);
  }
  if (!spec.renormalise && spec.sigmoid) total = 1;
  if (!spec.renormalise && !spec.sigmoid) {
    for (const float logit : ranks) total += score(logit);
  }
  for (size_t rank = 0; rank < chosen.size(); ++rank) {
    weights[rank] /= total;
    if (!spec.scales.empty()) weights[rank] *= spec.scales[chosen[rank]];
  }
}

}  // namespace bellpull::cpu
