#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/expert_backend.h"
#include "runtime/expert_files.h"
#include "runtime/expert_policy.h"

namespace bellpull {

// One stage's experts, when only some are held. The others are computed from their mapped files.
class ExpertCache {
 public:
  // What a layer's step did with an expert.
  struct Outcome {
    bool is_miss = false;
    int64_t admitted_bytes = 0;
  };

  // `layers` must outlive the cache.
  ExpertCache(ExpertBackend& backend, std::span<const MoESpec> layers, int slots);

  [[nodiscard]] Router& router() { return *router_; }
  // Runs every expert in demand once, for the layer that was routed last. Each round of the loader
  // is noted in `fetches`. Returns the outcomes by expert.
  std::vector<Outcome> serve(int layer, Demand demand, std::vector<ExpertFetch>& fetches);

 private:
  using Entries = std::span<const CacheEntry>;

  void watch_disk();
  [[nodiscard]] std::vector<const ExpertSpec*> specs_of(int layer, Entries entries) const;
  // Invalid if the experts are likely to be in memory.
  std::future<ExpertFetch> start_reading(int layer, Entries misses);
  void run(int layer, ExpertPolicy::Plan plan, std::vector<Outcome>& outcomes,
           std::vector<ExpertFetch>& fetches);

  std::span<const MoESpec> layers_;
  ExpertFiles files_;
  std::unique_ptr<CachedRouter> router_;
  ExpertPolicy policy_;
  std::vector<std::vector<bool>> was_read_;  // by layer, then expert
  int64_t disk_reads_ = 0;                   // of the process, so far
  int wary_windows_ = 0;                     // for which every miss is taken to be on the disk
};

}  // namespace bellpull
