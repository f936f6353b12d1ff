#include "runtime/expert_cache.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "runtime/clock.h"
#include "runtime/thread_pool.h"

namespace bellpull {

ExpertCache::ExpertCache(Backend& backend, std::span<const MoESpec> layers, int slots,
                         const std::function<void(const TensorSource&)>& on_loaded)
    : backend_(backend) {
  const auto experts = static_cast<int>(layers[0].experts.size());
  const bool holds_all = slots == 0 || slots >= experts * std::ssize(layers);
  std::array<size_t, kMlpParts> max_bytes{};  // layers may differ in type
  for (const MoESpec& layer : layers) {
    sources_.push_back(layer.experts);
    if (!holds_all) backend.expect_fills(layer.experts);
    for (const ExpertSpec& expert : layer.experts) {
      if (holds_all) slots_.emplace_back();
      for (size_t part = 0; part < kMlpParts; ++part) {
        max_bytes[part] = std::max(max_bytes[part], backend.bytes_of(expert[part]));
        if (holds_all) slots_.back()[part] = backend.load(expert[part]);
        on_loaded(expert[part].source);
      }
    }
  }
  if (holds_all) return;
  policy_.emplace(static_cast<int>(layers.size()), experts, slots, layers[0].used);
  slots_.resize(slots);
  for (Expert& slot : slots_) {
    for (size_t part = 0; part < kMlpParts; ++part) slot[part] = backend.make_slot(max_bytes[part]);
  }
  loader_ = std::thread([this, progress = Progress::of_this_thread()] {
    Progress::of_this_thread() = progress;
    load_forever();
  });
}

ExpertCache::~ExpertCache() {
  doorbell_.close();
  if (loader_.joinable()) loader_.join();
}

void ExpertCache::load_forever() {
  ThreadPool thread_pool(backend_.loader_threads());
  while (const std::shared_ptr<LoadRequest> order = doorbell_.answer()) {
    order->timing.answered = now_ns();
    try {
      thread_pool.run(static_cast<int>(order->loads.size() * kMlpParts), [&](int task, int) {
        const auto [expert, slot] = order->loads[task / kMlpParts];
        const size_t part = task % kMlpParts;
        backend_.fill(*slots_[slot][part], sources_[order->layer][expert][part]);
      });
      order->timing.finished = now_ns();
      order->done.set_value(order->timing);
    } catch (...) {
      order->done.set_exception(std::current_exception());
    }
  }
}

std::future<ExpertFetch> ExpertCache::order(int layer,
                                            const std::vector<ExpertPolicy::CacheEntry>& loads) {
  auto order = std::make_shared<LoadRequest>();
  order->layer = layer;
  order->loads = loads;
  order->timing = {.experts = static_cast<int>(loads.size()), .rung = now_ns()};
  std::future<ExpertFetch> done = order->done.get_future();
  doorbell_.ring(std::move(order));
  return done;
}

std::vector<ExpertCache::Ready> ExpertCache::ready(
    int layer, const std::vector<ExpertPolicy::CacheEntry>& held, bool were_loaded) const {
  std::vector<Ready> all;
  for (const auto [expert, slot] : held) {
    size_t bytes = 0;
    for (const Linear& part : sources_[layer][expert]) {
      bytes += were_loaded ? backend_.bytes_of(part) : 0;
    }
    all.push_back({expert, &slots_[slot], static_cast<int64_t>(bytes)});
  }
  return all;
}

std::vector<const Expert*> ExpertCache::all_of(int layer) const {
  const size_t experts = sources_[layer].size();
  std::vector<const Expert*> all;
  for (const Expert& slot : std::span(slots_).subspan(layer * experts, experts))
    all.push_back(&slot);
  return all;
}

void ExpertCache::serve(int layer, Demand demand, const Use& use,
                        std::vector<ExpertFetch>& fetches) {
  if (!policy_) throw std::logic_error("a cache that holds all has nothing to serve");
  ExpertPolicy::LoadPlan plan = policy_->plan(layer, demand);
  auto use_hits = [&] {
    if (!plan.hits.empty()) use(ready(layer, plan.hits, false));
    plan.hits.clear();
  };
  for (const auto& batch : plan.batches) {
    if (batch.empty()) {  // the hits fill the cache
      use_hits();
      continue;
    }
    std::future<ExpertFetch> loaded = order(layer, batch);
    use_hits();
    fetches.push_back(loaded.get());
    use(ready(layer, batch, true));
  }
  use_hits();
}

}  // namespace bellpull
