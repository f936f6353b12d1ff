#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bellpull {

// A window's use of a layer's experts: for each, the decode rows that chose it, or kPrefillOnly.
using Demand = std::span<const int16_t>;
inline constexpr int16_t kPrefillOnly = -1;

inline constexpr int kNoSlot = -1;

struct CacheEntry {
  int expert;
  int slot;  // kNoSlot if it is computed in place
};

// Decides which experts are in the cache. It knows nothing of memory or devices.
//
// A miss can be computed in place, so an expert takes a slot from another only if it has lately
// been used clearly more often. Only decode rows count, so a long prefill evicts nothing.
class ExpertPolicy {
 public:
  struct Plan {
    std::vector<CacheEntry> hits;
    // Those with a slot are to be put into it. None of these slots is a hit's.
    std::vector<CacheEntry> misses;
  };

  // A row uses `used` of a layer's `experts`. With `fills_in_prefill`, a free slot goes to any
  // miss, and otherwise only to a decode row's.
  ExpertPolicy(int layers, int experts, int used, int slots, bool fills_in_prefill = false);
  Plan plan(int layer, Demand demand);
  // Forgets what all slots hold.
  void clear();

 private:
  struct Usage {
    float uses = 0;  // in decode windows, of which the older ones count for less
    int slot = kNoSlot;
  };

  [[nodiscard]] std::span<Usage> layer_of(int layer);
  void learn(int layer, Demand demand);
  // Finds the layer's least used expert that has a slot. It passes over those in `needed`.
  void find_coldest(int layer, Demand needed = {});
  int slot_for(const Usage& candidate, int layer, Demand demand);

  int experts_;
  float kept_;  // of `uses`, from one window to the next
  int slots_;
  bool fills_in_prefill_;
  int taken_slots_ = 0;
  std::vector<Usage> usage_;  // by layer, then expert
  std::vector<int> coldest_;  // by layer: an index into `usage_`, or -1
};

struct Replay {
  double hit_rate;    // of decode rows
  double admissions;  // for each window
};

// What a cache of `slots` would have done over these windows, each of [layer][expert] demands. The
// first `skipped` windows only warm it up.
Replay replay(std::span<const int16_t> windows, int layers, int experts, int used, int slots,
              int skipped);

}  // namespace bellpull
