#pragma once

#include <functional>
#include <future>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "model/expert_backend.h"
#include "runtime/doorbell.h"
#include "runtime/expert_policy.h"
#include "runtime/thread_pool.h"

namespace bellpull {

using OnLoaded = std::function<void(const TensorSource&)>;

// One stage's experts. If they do not all fit in memory, the cache has loader threads of its own,
// so that a miss never holds up another stage.
class ExpertCache {
 public:
  // Takes a layer's experts by number, of which those that are not to be run now are null.
  using Use = std::function<void(std::span<const Expert* const>)>;

  // With `slots` at 0, or at least as many as there are experts, all are loaded now.
  ExpertCache(Backend& backend, std::span<const MoESpec> layers, int slots,
              const OnLoaded& on_loaded);
  ~ExpertCache();

  [[nodiscard]] bool holds_all() const { return !policy_; }
  // Needs `holds_all`.
  [[nodiscard]] std::vector<const Expert*> all_of(int layer) const;
  // Needs `holds_all` to be false. Hands every expert in demand to `use` once: the hits while the
  // first misses load, then the misses in batches. Each batch is noted in `fetches`. Returns the
  // bytes that were loaded for each expert.
  std::vector<int64_t> serve(int layer, Demand demand, const Use& use,
                             std::vector<ExpertFetch>& fetches);

 private:
  using Entries = std::vector<ExpertPolicy::CacheEntry>;
  using LoadTask = std::packaged_task<ExpertFetch(ThreadPool&)>;

  std::future<ExpertFetch> start_loading(int layer, const Entries& loads);

  Backend& backend_;
  std::vector<std::vector<ExpertSpec>> sources_;  // by layer
  std::vector<Expert> slots_;
  std::optional<ExpertPolicy> policy_;  // absent when all are held
  Doorbell<LoadTask> doorbell_;
  std::thread loader_;
};

}  // namespace bellpull
