#include "runtime/expert_policy.h"

#include <algorithm>

#include "model/require.h"

namespace bellpull {
namespace {

// An expert's chance of use blends two moving averages, since a token often needs what the last few
// did, and a text keeps its favourites for longer.
constexpr float kRecentRate = 0.5F;
constexpr float kLastingRate = 0.03F;
constexpr float kRecentShare = 0.3F;
constexpr float kMinChance = 1e-3F;

}  // namespace

ExpertPolicy::ExpertPolicy(int layers, int experts, int slots, int loads_per_batch)
    : layers_(layers), experts_(experts), loads_per_batch_(loads_per_batch) {
  require(std::min({layers, experts, slots, loads_per_batch}) > 0,
          "the expert cache needs room for one expert");
  usage_.assign(static_cast<size_t>(layers) * experts,
                {.skipped_layers = static_cast<float>(layers) / kMinChance});
  occupants_.assign(slots, -1);
}

void ExpertPolicy::learn(int layer, Demand demand) {
  if (*std::max_element(demand.begin(), demand.end()) <= 0) return;
  for (int expert = 0; expert < experts_; ++expert) {
    Usage& usage = usage_[(layer * experts_) + expert];
    const float used = demand[expert] > 0 ? 1 : 0;
    usage.recent += kRecentRate * (used - usage.recent);
    usage.lasting += kLastingRate * (used - usage.lasting);
    const float chance = (kRecentShare * usage.recent) + ((1 - kRecentShare) * usage.lasting);
    usage.skipped_layers = static_cast<float>(layers_) * ((1 / std::max(chance, kMinChance)) - 1);
  }
}

int ExpertPolicy::victim(int layer, const std::vector<bool>& pinned) const {
  int chosen = -1;
  float latest = -1;
  for (int slot = 0; slot < std::ssize(occupants_); ++slot) {
    const int occupant = occupants_[slot];
    if (occupant < 0) return slot;
    const int ahead = ((occupant / experts_) - layer - 1 + layers_) % layers_;
    const float next_use = static_cast<float>(ahead) + usage_[occupant].skipped_layers;
    if (!pinned[slot] && next_use > latest) {
      chosen = slot;
      latest = next_use;
    }
  }
  return chosen;
}

ExpertPolicy::LoadPlan ExpertPolicy::plan(int layer, Demand demand) {
  learn(layer, demand);
  LoadPlan plan;
  std::vector<int> missing;
  std::vector<bool> pinned(occupants_.size());
  for (int expert = 0; expert < experts_; ++expert) {
    if (demand[expert] == 0) continue;
    if (const int slot = usage_[(layer * experts_) + expert].slot; slot >= 0) {
      plan.hits.push_back({expert, slot});
      pinned[slot] = true;
    } else {
      missing.push_back(expert);
    }
  }
  // Each batch may evict the one before, so its size also bounds what one prefill can evict.
  for (auto next = missing.begin(); next != missing.end(); pinned.assign(pinned.size(), false)) {
    std::vector<CacheEntry>& batch = plan.batches.emplace_back();
    for (; next != missing.end() && std::ssize(batch) < loads_per_batch_; ++next) {
      const int slot = victim(layer, pinned);
      if (slot < 0) break;
      if (occupants_[slot] >= 0) usage_[occupants_[slot]].slot = -1;
      occupants_[slot] = (layer * experts_) + *next;
      usage_[occupants_[slot]].slot = slot;
      pinned[slot] = true;
      batch.push_back({*next, slot});
    }
  }
  return plan;
}

double replay(std::span<const int16_t> windows, int layers, int experts, int slots,
              int loads_per_batch, int skipped) {
  ExpertPolicy policy(layers, experts, slots, loads_per_batch);
  double hits = 0;
  double lookups = 0;
  for (int step = 0; step < std::ssize(windows) / experts; ++step) {
    const Demand demand = windows.subspan(static_cast<size_t>(step) * experts, experts);
    const ExpertPolicy::LoadPlan plan = policy.plan(step % layers, demand);
    if (step / layers < skipped) continue;
    for (const int16_t rows : demand) lookups += std::max<int>(rows, 0);
    for (const auto& hit : plan.hits) hits += std::max<int>(demand[hit.expert], 0);
  }
  return lookups > 0 ? hits / lookups : 0;
}

}  // namespace bellpull
