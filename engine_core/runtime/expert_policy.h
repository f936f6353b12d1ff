#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bellpull {

// A window's use of a layer's experts: for each, the decode rows that chose it, or kPrefillOnly.
using Demand = std::span<const int16_t>;
inline constexpr int16_t kPrefillOnly = -1;

// Decides which experts are in the cache. It knows nothing of memory or devices.
//
// It evicts the expert whose next use is expected last. Layers run in a cycle, so that time is the
// distance to the expert's layer, plus a whole cycle for each token that is expected to skip the
// expert. Only decode rows count towards that, so a long prefill's experts are evicted first.
class ExpertPolicy {
 public:
  struct CacheEntry {
    int expert;
    int slot;
  };
  struct LoadPlan {
    std::vector<CacheEntry> hits;
    // The misses, in batches that fit in the cache at one time. The first batch evicts none of the
    // hits, so it can load while they are computed.
    std::vector<std::vector<CacheEntry>> batches;
  };

  ExpertPolicy(int layers, int experts, int slots, int loads_per_batch);
  LoadPlan plan(int layer, Demand demand);

 private:
  struct Usage {
    float recent = 0;
    float lasting = 0;
    float skipped_layers = 0;  // layers expected to run in whole cycles that skip this expert
    int slot = -1;
  };

  void learn(int layer, Demand demand);
  [[nodiscard]] int victim(int layer, const std::vector<bool>& pinned) const;

  int layers_;
  int experts_;
  int loads_per_batch_;
  std::vector<Usage> usage_;    // by layer, then expert
  std::vector<int> occupants_;  // by slot: an index into `usage_`, or -1
};

// The decode hit rate that a cache of `slots` would have had over these windows, each of
// [layer][expert] demands. The first `skipped` windows only warm it up.
double replay(std::span<const int16_t> windows, int layers, int experts, int slots,
              int loads_per_batch, int skipped);

}  // namespace bellpull
