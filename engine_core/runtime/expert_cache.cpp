#include "runtime/expert_cache.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

namespace bellpull {
namespace {

// Misses are read and computed in rounds, each read while the last is computed. That also bounds
// the memory of sources which must be read whole.
constexpr size_t kRoundExperts = 32;
constexpr int kWaryWindows = 8;

int slots_for(std::span<const MoESpec> layers, int slots) {
  return static_cast<int>(std::min<size_t>(slots, layers.size() * layers[0].experts.size()));
}

}  // namespace

ExpertCache::ExpertCache(ExpertBackend& backend, std::span<const MoESpec> layers, int slots)
    : layers_(layers),
      files_(layers),
      router_(backend.make_cached_router(layers, files_, slots_for(layers, slots))),
      // On the host, a slot that stays empty leaves its memory to the page cache. That serves
      // decoding better than the first layers' every expert, which is what a prompt would put
      // there.
      policy_(static_cast<int>(layers.size()), static_cast<int>(layers[0].experts.size()),
              layers[0].used, slots_for(layers, slots), router_->has_own_memory()),
      was_read_(layers.size(), std::vector<bool>(layers[0].experts.size())) {}

// Asking whether an expert's pages are in memory takes a tenth as long as computing it. So the
// loader is only used for an expert's first miss, and while the process keeps reading from a disk.
void ExpertCache::watch_disk() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const int64_t reads = usage.ru_inblock + usage.ru_majflt;
  const bool has_read = std::exchange(disk_reads_, reads) != reads;
  wary_windows_ = has_read ? kWaryWindows : std::max(0, wary_windows_ - 1);
}

std::vector<const ExpertSpec*> ExpertCache::specs_of(int layer, Entries entries) const {
  std::vector<const ExpertSpec*> specs;
  for (const CacheEntry& entry : entries) specs.push_back(&layers_[layer].experts[entry.expert]);
  return specs;
}

std::future<ExpertFetch> ExpertCache::start_reading(int layer, Entries misses) {
  std::vector<CacheEntry> doubtful;
  for (const CacheEntry& miss : misses) {
    if (wary_windows_ > 0 || !was_read_[layer][miss.expert]) doubtful.push_back(miss);
    was_read_[layer][miss.expert] = true;
  }
  if (doubtful.empty()) return {};
  return files_.start_reading(specs_of(layer, doubtful));
}

void ExpertCache::run(int layer, ExpertPolicy::Plan plan, std::vector<Outcome>& outcomes,
                      std::vector<ExpertFetch>& fetches) {
  auto round_at = [&](size_t first) {
    const Entries rest = Entries(plan.misses).subspan(std::min(first, plan.misses.size()));
    return rest.first(std::min(kRoundExperts, rest.size()));
  };
  std::vector<CacheEntry> ready = std::move(plan.hits);
  std::future<ExpertFetch> reading = start_reading(layer, round_at(0));
  if (!ready.empty() && (reading.valid() || plan.misses.empty()))
    router_->run_experts(std::exchange(ready, {}));
  for (size_t first = 0; first < plan.misses.size(); first += kRoundExperts) {
    std::future<ExpertFetch> next = start_reading(layer, round_at(first + kRoundExperts));
    if (reading.valid()) fetches.push_back(reading.get());
    reading = std::move(next);
    std::vector<CacheEntry> admitted;
    for (const CacheEntry& miss : round_at(first)) {
      outcomes[miss.expert].is_miss = true;
      ready.push_back(miss);
      if (miss.slot != kNoSlot) admitted.push_back(miss);
    }
    const std::vector<size_t> bytes = router_->fill(admitted);
    if (wary_windows_ > 0) files_.let_go(specs_of(layer, admitted));
    for (size_t at = 0; at < admitted.size(); ++at)
      outcomes[admitted[at].expert].admitted_bytes = static_cast<int64_t>(bytes[at]);
    router_->run_experts(std::exchange(ready, {}));
  }
  files_.check(specs_of(layer, plan.misses));
}

std::vector<ExpertCache::Outcome> ExpertCache::serve(int layer, Demand demand,
                                                     std::vector<ExpertFetch>& fetches) {
  if (layer == 0) watch_disk();
  std::vector<Outcome> outcomes(demand.size());
  try {
    run(layer, policy_.plan(layer, demand), outcomes, fetches);
  } catch (...) {
    policy_.clear();  // a slot may hold part of an expert, or what was written over it in the file
    throw;
  }
  return outcomes;
}

}  // namespace bellpull
