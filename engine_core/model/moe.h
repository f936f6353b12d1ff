#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "model/expert_backend.h"
#include "runtime/expert_cache.h"

namespace bellpull {

using OnLoaded = std::function<void(const TensorSource&)>;

// One stage's mixture-of-experts layers, and the counts of their lookups. If all the experts are in
// memory, the host need not wait for a layer's routing until the whole window has run.
class MoELayers {
 public:
  // With `expert_slots` at 0, all experts are loaded now. `layers` must outlive this object.
  MoELayers(Backend& backend, std::span<const MoESpec> layers, int expert_slots,
            const OnLoaded& on_loaded)
      : layers_(static_cast<int>(layers.size())),
        experts_(static_cast<int>(layers[0].experts.size())),
        used_(layers[0].used) {
    if (expert_slots > 0) {
      cache_.emplace(backend.experts(), layers, expert_slots);
    } else {
      resident_router_ = backend.experts().make_router(layers);
    }
    for (int layer = 0; layer < layers_; ++layer) {
      std::vector<Expert>& held = resident_.emplace_back(cache_ ? 0 : experts_);
      for (int expert = 0; expert < experts_; ++expert) {
        for (size_t part = 0; part < kMlpParts; ++part) {
          const Linear& linear = layers[layer].experts[expert][part];
          if (!cache_) held[expert][part] = backend.load(linear);
          on_loaded(linear.source);
        }
      }
      if (!cache_) resident_router_->place(layer, held);
    }
  }

  void run(int layer, const RowBuffer& in, const RowBuffer& logits, RowBuffer& out, bool add,
           Window& window) {
    Router& router = cache_ ? cache_->router() : *resident_router_;
    router.route(layer, in, logits);
    if (cache_) {
      const std::span<const int> chosen = router.chosen(layer);
      const Demand demand = note_demand(chosen, window);
      count_lookups(chosen, cache_->serve(layer, demand, window.timings.back().fetches), window);
    } else {
      resident_router_->run_experts();
    }
    router.combine(out, add);
  }

  // Call it after the last layer. The window then has every layer's demands and lookups.
  void finish(Window& window) {
    for (int layer = 0; layer < layers_ && !cache_; ++layer) {
      const std::span<const int> chosen = resident_router_->chosen(layer);
      note_demand(chosen, window);
      count_lookups(chosen, std::vector<ExpertCache::Outcome>(experts_), window);
    }
  }

 private:
  Demand note_demand(std::span<const int> chosen, Window& window) const {
    window.expert_demand.resize(window.expert_demand.size() + experts_);
    const std::span<int16_t> demands = std::span(window.expert_demand).last(experts_);
    for (const Span& span : window.spans) {
      for (const int expert : chosen_by(span, chosen)) {
        int16_t& demand = demands[expert];
        if (span.rows == 1) demand = static_cast<int16_t>(std::max<int>(demand, 0) + 1);
        if (demand == 0) demand = kPrefillOnly;
      }
    }
    return demands;
  }

  // The first row that needed an expert which was admitted is charged its bytes.
  void count_lookups(std::span<const int> chosen, std::vector<ExpertCache::Outcome> outcomes,
                     Window& window) const {
    for (Span& span : window.spans) {
      for (const int expert : chosen_by(span, chosen)) {
        ++(outcomes[expert].is_miss ? span.lookups.misses : span.lookups.hits);
        span.lookups.loaded_bytes += std::exchange(outcomes[expert].admitted_bytes, 0);
      }
    }
  }

  [[nodiscard]] std::span<const int> chosen_by(const Span& span,
                                               std::span<const int> chosen) const {
    return chosen.subspan(span.first_row * used_, span.rows * used_);
  }

  int layers_;
  int experts_;
  size_t used_;
  std::optional<ExpertCache> cache_;
  std::vector<std::vector<Expert>> resident_;  // by layer; without a cache
  std::unique_ptr<ResidentRouter> resident_router_;
};

}  // namespace bellpull
