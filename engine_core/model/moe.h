#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "model/expert_backend.h"
#include "runtime/expert_cache.h"

namespace bellpull {

// One stage's mixture-of-experts layers, and the counts of their lookups. If all the experts are in
// memory, the host need not wait for a layer's routing until the whole window has run.
class MoELayers {
 public:
  // `layers` must outlive this object.
  MoELayers(Backend& backend, std::span<const MoESpec> layers, int expert_slots,
            const OnLoaded& on_loaded)
      : backend_(backend),
        layers_(static_cast<int>(layers.size())),
        experts_(static_cast<int>(layers[0].experts.size())),
        used_(layers[0].used),
        cache_(backend, layers, expert_slots, on_loaded),
        router_(backend.experts().make_router(layers)) {
    for (int layer = 0; layer < layers_ && cache_.holds_all(); ++layer) {
      router_->place(layer, cache_.all_of(layer));
    }
  }

  void run(int layer, const RowBuffer& in, const RowBuffer& logits, RowBuffer& out, bool add,
           Window& window) {
    router_->route(layer, in, logits);
    if (cache_.holds_all()) {
      router_->run_experts();
    } else {
      serve(layer, window);
    }
    router_->combine(out, add);
  }

  // Call it after the last layer. The window then has every layer's demands and lookups.
  void finish(Window& window) {
    for (int layer = 0; layer < layers_ && cache_.holds_all(); ++layer) {
      const std::span<const int> chosen = router_->chosen(layer);
      note_demand(chosen, window);
      count_lookups(chosen, std::vector<int64_t>(experts_), window);
    }
  }

 private:
  void serve(int layer, Window& window) {
    const std::span<const int> chosen = router_->chosen(layer);
    auto use = [&](std::span<const Expert* const> placed) {
      router_->place(layer, placed);
      router_->run_experts();
      backend_.synchronize();  // the next batch may load into these slots
    };
    const std::vector<int64_t> loaded =
        cache_.serve(layer, note_demand(chosen, window), use, window.timings.back().fetches);
    count_lookups(chosen, loaded, window);
  }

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

  // Every row that needed a load has a miss, and the first of them is charged its bytes.
  void count_lookups(std::span<const int> chosen, const std::vector<int64_t>& loaded,
                     Window& window) const {
    std::vector<int64_t> uncharged = loaded;
    for (Span& span : window.spans) {
      for (const int expert : chosen_by(span, chosen)) {
        ++(loaded[expert] > 0 ? span.lookups.misses : span.lookups.hits);
        span.lookups.loaded_bytes += std::exchange(uncharged[expert], 0);
      }
    }
  }

  [[nodiscard]] std::span<const int> chosen_by(const Span& span,
                                               std::span<const int> chosen) const {
    return chosen.subspan(span.first_row * used_, span.rows * used_);
  }

  Backend& backend_;
  int layers_;
  int experts_;
  size_t used_;
  ExpertCache cache_;
  std::unique_ptr<Router> router_;
};

}  // namespace bellpull
