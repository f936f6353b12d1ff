#include "runtime/expert_cache.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "runtime/clock.h"

namespace bellpull {

ExpertCache::ExpertCache(Backend& backend, std::span<const MoESpec> layers, int slots,
                         const OnLoaded& on_loaded)
    : backend_(backend) {
  const auto experts = static_cast<int>(layers[0].experts.size());
  const bool holds_all = slots == 0 || slots >= experts * std::ssize(layers);
  std::array<size_t, kMlpParts> max_bytes{};  // layers may differ in type
  for (const MoESpec& layer : layers) {
    sources_.push_back(layer.experts);
    if (!holds_all) backend.experts().expect_fills(layer.experts);
    for (const ExpertSpec& expert : layer.experts) {
      if (holds_all) slots_.emplace_back();
      for (size_t part = 0; part < kMlpParts; ++part) {
        max_bytes[part] = std::max(max_bytes[part], backend.experts().bytes_of(expert[part]));
        if (holds_all) slots_.back()[part] = backend.load(expert[part]);
        on_loaded(expert[part].source);
      }
    }
  }
  if (holds_all) return;
  policy_.emplace(static_cast<int>(layers.size()), experts, slots, layers[0].used);
  slots_.resize(slots);
  for (Expert& slot : slots_) {
    for (size_t part = 0; part < kMlpParts; ++part)
      slot[part] = backend.experts().make_slot(max_bytes[part]);
  }
  loader_ = std::thread([this, progress = Progress::of_this_thread()] {
    Progress::of_this_thread() = progress;
    ThreadPool thread_pool(backend_.experts().loader_threads());
    while (const std::shared_ptr<LoadTask> task = doorbell_.answer()) (*task)(thread_pool);
  });
}

ExpertCache::~ExpertCache() {
  doorbell_.close();
  if (loader_.joinable()) loader_.join();
}

std::future<ExpertFetch> ExpertCache::start_loading(int layer, const Entries& loads) {
  auto task = std::make_shared<LoadTask>([this, layer, loads, rung = now_ns()](ThreadPool& pool) {
    const int64_t answered = now_ns();
    pool.run(static_cast<int>(loads.size() * kMlpParts), [&](int matrix, int) {
      const auto [expert, slot] = loads[matrix / kMlpParts];
      const size_t part = matrix % kMlpParts;
      backend_.experts().fill(*slots_[slot][part], sources_[layer][expert][part]);
    });
    return ExpertFetch{static_cast<int>(loads.size()), rung, answered, now_ns()};
  });
  std::future<ExpertFetch> done = task->get_future();
  doorbell_.ring(std::move(task));
  return done;
}

std::vector<const Expert*> ExpertCache::all_of(int layer) const {
  const size_t experts = sources_[layer].size();
  std::vector<const Expert*> all;
  for (const Expert& slot : std::span(slots_).subspan(layer * experts, experts))
    all.push_back(&slot);
  return all;
}

std::vector<int64_t> ExpertCache::serve(int layer, Demand demand, const Use& use,
                                        std::vector<ExpertFetch>& fetches) {
  if (!policy_) throw std::logic_error("a cache that holds all has nothing to serve");
  auto run = [&](const Entries& entries) {
    if (entries.empty()) return;
    std::vector<const Expert*> placed(demand.size());
    for (const auto [expert, slot] : entries) placed[expert] = &slots_[slot];
    use(placed);
  };
  ExpertPolicy::LoadPlan plan = policy_->plan(layer, demand);
  std::vector<int64_t> loaded_bytes(demand.size());
  for (const Entries& batch : plan.batches) {
    // The first batch is empty if the hits fill the cache.
    auto loading = batch.empty() ? std::future<ExpertFetch>() : start_loading(layer, batch);
    run(std::exchange(plan.hits, {}));
    if (loading.valid()) fetches.push_back(loading.get());
    run(batch);
    for (const auto [expert, slot] : batch) {
      for (const Linear& part : sources_[layer][expert])
        loaded_bytes[expert] += static_cast<int64_t>(backend_.experts().bytes_of(part));
    }
  }
  run(plan.hits);
  return loaded_bytes;
}

}  // namespace bellpull
