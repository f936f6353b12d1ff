#include "runtime/expert_policy.h"

#include <algorithm>
#include <utility>

#include "model/require.h"

namespace bellpull {
namespace {

// Old uses fade so that an expert which one row chooses at the average rate has this many.
constexpr float kUsualUses = 8;
// To evict another, an expert needs this many times its uses, and then this many more. Closer
// counts differ mostly by chance, and a copy costs more than a few hits save.
constexpr float kLeadFactor = 1.1F;
constexpr float kLeadUses = 1.5F;

}  // namespace

ExpertPolicy::ExpertPolicy(int layers, int experts, int used, int slots, bool fills_in_prefill)
    : experts_(experts),
      kept_(1 - (static_cast<float>(used) / static_cast<float>(experts) / kUsualUses)),
      slots_(slots),
      fills_in_prefill_(fills_in_prefill) {
  require(std::min({layers, experts, used, slots}) > 0,
          "the expert cache needs room for one expert");
  usage_.resize(static_cast<size_t>(layers) * experts);
  coldest_.assign(layers, -1);
}

void ExpertPolicy::clear() {
  taken_slots_ = 0;
  for (Usage& usage : usage_) usage.slot = kNoSlot;
  std::ranges::fill(coldest_, -1);
}

std::span<ExpertPolicy::Usage> ExpertPolicy::layer_of(int layer) {
  return std::span(usage_).subspan(static_cast<size_t>(layer) * experts_, experts_);
}

void ExpertPolicy::learn(int layer, Demand demand) {
  constexpr float kForgotten = 1e-6F;  // well before a float becomes subnormal, and slow
  if (std::ranges::max(demand) <= 0) return;
  for (int expert = 0; Usage& usage : layer_of(layer)) {
    usage.uses = usage.uses < kForgotten ? 0 : usage.uses * kept_;
    usage.uses += demand[expert++] > 0 ? 1 : 0;
  }
}

void ExpertPolicy::find_coldest(int layer, Demand needed) {
  int& coldest = coldest_[layer] = -1;
  for (int expert = 0, at = layer * experts_; expert < experts_; ++expert, ++at) {
    if (usage_[at].slot == kNoSlot || (!needed.empty() && needed[expert] != 0)) continue;
    if (coldest < 0 || usage_[at].uses < usage_[coldest].uses) coldest = at;
  }
}

int ExpertPolicy::slot_for(const Usage& candidate, int layer, Demand demand) {
  if (taken_slots_ < slots_) return taken_slots_++;
  int victim = -1;
  for (const int at : coldest_) {
    if (at >= 0 && (victim < 0 || usage_[at].uses < usage_[victim].uses)) victim = at;
  }
  if (victim < 0 || candidate.uses < (usage_[victim].uses * kLeadFactor) + kLeadUses)
    return kNoSlot;
  const int slot = std::exchange(usage_[victim].slot, kNoSlot);
  find_coldest(victim / experts_, victim / experts_ == layer ? demand : Demand{});
  return slot;
}

ExpertPolicy::Plan ExpertPolicy::plan(int layer, Demand demand) {
  learn(layer, demand);
  find_coldest(layer, demand);
  const std::span<Usage> usage = layer_of(layer);
  Plan plan;
  for (int expert = 0; expert < experts_; ++expert) {
    if (demand[expert] == 0) continue;
    const int slot = usage[expert].slot;
    (slot == kNoSlot ? plan.misses : plan.hits).push_back({expert, slot});
  }
  for (CacheEntry& miss : plan.misses) {
    if (demand[miss.expert] > 0 || fills_in_prefill_)
      miss.slot = usage[miss.expert].slot = slot_for(usage[miss.expert], layer, demand);
  }
  find_coldest(layer);
  return plan;
}

Replay replay(std::span<const int16_t> windows, int layers, int experts, int used, int slots,
              int skipped) {
  ExpertPolicy policy(layers, experts, used, slots);
  const auto steps = static_cast<int>(std::ssize(windows) / experts);
  double hits = 0;
  double lookups = 0;
  double admissions = 0;
  for (int step = 0; step < steps; ++step) {
    const Demand demand = windows.subspan(static_cast<size_t>(step) * experts, experts);
    const ExpertPolicy::Plan plan = policy.plan(step % layers, demand);
    if (step / layers < skipped) continue;
    for (const int16_t rows : demand) lookups += std::max<int>(rows, 0);
    for (const CacheEntry& hit : plan.hits) hits += std::max<int>(demand[hit.expert], 0);
    for (const CacheEntry& miss : plan.misses) admissions += miss.slot == kNoSlot ? 0 : 1;
  }
  const int counted = std::max(1, (steps / layers) - skipped);
  return {lookups > 0 ? hits / lookups : 0, admissions / counted};
}

}  // namespace bellpull
