#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "model/backend.h"
#include "runtime/doorbell.h"
#include "runtime/expert_policy.h"

namespace bellpull {

// One stage's experts. If they do not all fit in memory, the cache has loader threads of its own,
// so that a miss never holds up another stage.
class ExpertCache {
 public:
  struct Ready {
    int expert;
    const Expert* weights;
    int64_t loaded_bytes;  // 0 for a hit
  };
  using Use = std::function<void(std::span<const Ready>)>;

  // With `slots` at 0, or at least as many as there are experts, all are loaded now.
  ExpertCache(Backend& backend, std::span<const MoESpec> layers, int slots,
              const std::function<void(const TensorSource&)>& on_loaded);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  [[nodiscard]] bool holds_all() const { return !policy_; }
  // Needs `holds_all`.
  [[nodiscard]] std::vector<const Expert*> all_of(int layer) const;
  // Needs `holds_all` to be false. Hands every expert in demand to `use` once: the hits while the
  // first misses load, then the misses in batches. Each batch is noted in `fetches`.
  void serve(int layer, Demand demand, const Use& use, std::vector<ExpertFetch>& fetches);

 private:
  struct LoadRequest {
    int layer = 0;
    std::vector<ExpertPolicy::CacheEntry> loads;
    ExpertFetch timing;
    std::promise<ExpertFetch> done;
  };

  std::future<ExpertFetch> order(int layer, const std::vector<ExpertPolicy::CacheEntry>& loads);
  [[nodiscard]] std::vector<Ready> ready(int layer,
                                         const std::vector<ExpertPolicy::CacheEntry>& held,
                                         bool were_loaded) const;
  void load_forever();

  Backend& backend_;
  std::vector<std::vector<ExpertSpec>> sources_;  // by layer
  std::vector<Expert> slots_;
  std::optional<ExpertPolicy> policy_;  // absent when all are held
  Doorbell<LoadRequest> doorbell_;
  std::thread loader_;
};

}  // namespace bellpull
