#include "model/moe.h"

#include <algorithm>
#include <utility>

namespace bellpull {
namespace {

std::span<const int> chosen_by(const Span& span, std::span<const int> chosen, size_t used) {
  return chosen.subspan(span.first_row * used, span.rows * used);
}

}  // namespace

MoELayers::MoELayers(Backend& backend, std::span<const MoESpec> layers, int expert_slots,
                     const std::function<void(const TensorSource&)>& on_loaded)
    : backend_(backend),
      layers_(static_cast<int>(layers.size())),
      experts_(static_cast<int>(layers[0].experts.size())),
      used_(layers[0].used),
      cache_(backend, layers, expert_slots, on_loaded),
      router_(backend.make_router(layers)) {
  for (int layer = 0; layer < layers_ && cache_.holds_all(); ++layer) {
    router_->place(layer, cache_.all_of(layer));
  }
}

void MoELayers::run(int layer, const RowBuffer& in, const RowBuffer& logits, RowBuffer& out,
                    bool add, Window& window) {
  router_->route(layer, in, logits);
  if (cache_.holds_all()) {
    router_->run_experts();
  } else {
    serve(layer, window);
  }
  router_->combine(out, add);
}

void MoELayers::finish(Window& window) {
  for (int layer = 0; layer < layers_ && cache_.holds_all(); ++layer) {
    const std::span<const int> chosen = router_->chosen(layer);
    note_demand(chosen, window);
    count_lookups(chosen, std::vector<int64_t>(experts_), window);
  }
}

void MoELayers::serve(int layer, Window& window) {
  const std::span<const int> chosen = router_->chosen(layer);
  std::vector<int64_t> loaded(experts_);
  auto use = [&](std::span<const ExpertCache::Ready> all) {
    std::vector<const Expert*> placed(experts_);
    for (const ExpertCache::Ready& ready : all) {
      placed[ready.expert] = ready.weights;
      loaded[ready.expert] = ready.loaded_bytes;
    }
    router_->place(layer, placed);
    router_->run_experts();
    backend_.synchronize();  // the next batch may load into these slots
  };
  cache_.serve(layer, note_demand(chosen, window), use, window.timings.back().fetches);
  count_lookups(chosen, loaded, window);
}

Demand MoELayers::note_demand(std::span<const int> chosen, Window& window) const {
  window.expert_demand.resize(window.expert_demand.size() + experts_);
  const std::span<int16_t> demands = std::span(window.expert_demand).last(experts_);
  for (const Span& span : window.spans) {
    for (const int expert : chosen_by(span, chosen, used_)) {
      int16_t& demand = demands[expert];
      if (span.rows == 1) demand = static_cast<int16_t>(std::max<int>(demand, 0) + 1);
      if (demand == 0) demand = kPrefillOnly;
    }
  }
  return demands;
}

// Every row that needed a load has a miss, and the first of them is charged its bytes.
void MoELayers::count_lookups(std::span<const int> chosen, const std::vector<int64_t>& loaded,
                              Window& window) const {
  std::vector<int64_t> uncharged = loaded;
  for (Span& span : window.spans) {
    for (const int expert : chosen_by(span, chosen, used_)) {
      ++(loaded[expert] > 0 ? span.lookups.misses : span.lookups.hits);
      span.lookups.loaded_bytes += std::exchange(uncharged[expert], 0);
    }
  }
}

}  // namespace bellpull
