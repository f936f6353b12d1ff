#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bellpull {

// How one window uses one layer's experts: for each, the decode rows that chose it, or kPromptOnly.
using Demand = std::span<const int16_t>;
inline constexpr int16_t kPromptOnly = -1;

// Decides which experts are held. It knows nothing of memory or devices.
//
// It evicts the expert whose next use is expected last. Layers come round in order, so that is the
// way to its layer plus a whole round for each time that it is likely to be passed over. Only
// decode rows teach it those odds, so a long prompt's experts are the first to go again.
class ExpertPolicy {
 public:
  struct Held {
    int expert;
    int slot;
  };
  struct Plan {
    std::vector<Held> hits;
    // Loads that fit at the same time. The first turn leaves the hits alone, so it can overlap
    // them.
    std::vector<std::vector<Held>> turns;
  };

  ExpertPolicy(int layers, int experts, int slots, int loads_per_turn);
  Plan plan(int layer, Demand demand);

 private:
  struct Odds {
    float recent = 0;
    float lasting = 0;
    float passed_over = 0;  // the layers that are expected to go by in rounds without it
    int slot = -1;
  };

  void learn(int layer, Demand demand);
  [[nodiscard]] int victim(int layer, const std::vector<bool>& pinned) const;

  int layers_;
  int experts_;
  int loads_per_turn_;
  std::vector<Odds> odds_;      // by layer, then expert
  std::vector<int> occupants_;  // by slot: an index into `odds_`, or -1
};

// The decode hit rate that a cache of `slots` would have had over these windows, each of
// [layer][expert] demands. The first `skipped` windows only warm it up.
double replay(std::span<const int16_t> windows, int layers, int experts, int slots,
              int loads_per_turn, int skipped);

}  // namespace bellpull
