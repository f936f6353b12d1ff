#include "runtime/expert_policy.h"

#include <algorithm>
#include <stdexcept>

namespace bellpull {
namespace {

// A token often needs what the last few did, and a text keeps its favourites for longer.
constexpr float kRecentRate = 0.5F;
constexpr float kLastingRate = 0.03F;
constexpr float kRecentShare = 0.3F;
constexpr float kLeastChance = 1e-3F;

}  // namespace

ExpertPolicy::ExpertPolicy(int layers, int experts, int slots, int loads_per_turn)
    : layers_(layers), experts_(experts), loads_per_turn_(loads_per_turn) {
  if (std::min({layers, experts, slots, loads_per_turn}) < 1) {
    throw std::invalid_argument("the expert cache needs room for one expert");
  }
  odds_.assign(static_cast<size_t>(layers) * experts,
               {.passed_over = static_cast<float>(layers) / kLeastChance});
  occupants_.assign(slots, -1);
}

void ExpertPolicy::learn(int layer, Demand demand) {
  if (*std::max_element(demand.begin(), demand.end()) <= 0) return;
  for (int expert = 0; expert < experts_; ++expert) {
    Odds& odds = odds_[(layer * experts_) + expert];
    const float used = demand[expert] > 0 ? 1 : 0;
    odds.recent += kRecentRate * (used - odds.recent);
    odds.lasting += kLastingRate * (used - odds.lasting);
    const float chance = (kRecentShare * odds.recent) + ((1 - kRecentShare) * odds.lasting);
    odds.passed_over = static_cast<float>(layers_) * ((1 / std::max(chance, kLeastChance)) - 1);
  }
}

int ExpertPolicy::victim(int layer, const std::vector<bool>& pinned) const {
  int chosen = -1;
  float latest = -1;
  for (int slot = 0; slot < std::ssize(occupants_); ++slot) {
    const int occupant = occupants_[slot];
    if (occupant < 0) return slot;
    const int ahead = ((occupant / experts_) - layer - 1 + layers_) % layers_;
    const float next_use = static_cast<float>(ahead) + odds_[occupant].passed_over;
    if (!pinned[slot] && next_use > latest) {
      chosen = slot;
      latest = next_use;
    }
  }
  return chosen;
}

ExpertPolicy::Plan ExpertPolicy::plan(int layer, Demand demand) {
  learn(layer, demand);
  Plan plan;
  std::vector<int> missing;
  std::vector<bool> pinned(occupants_.size());
  for (int expert = 0; expert < experts_; ++expert) {
    if (demand[expert] == 0) continue;
    if (const int slot = odds_[(layer * experts_) + expert].slot; slot >= 0) {
      plan.hits.push_back({expert, slot});
      pinned[slot] = true;
    } else {
      missing.push_back(expert);
    }
  }
  // A bound on a turn is also a bound on what one prompt can push out.
  for (auto next = missing.begin(); next != missing.end(); pinned.assign(pinned.size(), false)) {
    std::vector<Held>& turn = plan.turns.emplace_back();
    for (; next != missing.end() && std::ssize(turn) < loads_per_turn_; ++next) {
      const int slot = victim(layer, pinned);
      if (slot < 0) break;
      if (occupants_[slot] >= 0) odds_[occupants_[slot]].slot = -1;
      occupants_[slot] = (layer * experts_) + *next;
      odds_[occupants_[slot]].slot = slot;
      pinned[slot] = true;
      turn.push_back({*next, slot});
    }
  }
  return plan;
}

double replay(std::span<const int16_t> windows, int layers, int experts, int slots,
              int loads_per_turn, int skipped) {
  ExpertPolicy policy(layers, experts, slots, loads_per_turn);
  double hits = 0;
  double lookups = 0;
  for (int step = 0; step < std::ssize(windows) / experts; ++step) {
    const Demand demand = windows.subspan(static_cast<size_t>(step) * experts, experts);
    const ExpertPolicy::Plan plan = policy.plan(step % layers, demand);
    if (step / layers < skipped) continue;
    for (const int16_t rows : demand) lookups += std::max<int>(rows, 0);
    for (const auto& hit : plan.hits) hits += std::max<int>(demand[hit.expert], 0);
  }
  return lookups > 0 ? hits / lookups : 0;
}

}  // namespace bellpull
