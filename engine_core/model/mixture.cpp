#include "model/mixture.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace bellpull {

Mixture::Mixture(Backend& backend, std::span<const LayerSpec> layers, int expert_slots,
                 const std::function<void(const TensorSource&)>& on_loaded)
    : backend_(backend),
      experts_(static_cast<int>(layers[0].mlps.size())),
      used_(layers[0].experts_used),
      cache_(backend, layers, expert_slots, on_loaded),
      router_logits_(backend.make_rows(experts_)),
      grouped_(backend.make_rows(layers[0].mlps[0][kDown].rows)),
      hidden_(backend.make_rows(layers[0].mlps[0][kDown].columns)),
      results_(backend.make_rows(layers[0].mlps[0][kDown].rows)) {
  for (const LayerSpec& layer : layers) {
    if (layer.router) routers_.push_back(backend.load(*layer.router));
  }
}

// Each row's largest logits, the lower expert first among equals, and a softmax over those.
void Mixture::choose(int rows) {
  chosen_.clear();
  shares_.clear();
  for (int row = 0; row < rows; ++row) {
    const std::span<float> logits =
        std::span(logits_).subspan(size_t{1} * row * experts_, experts_);
    for (float& logit : logits) logit = std::isfinite(logit) ? logit : 0;
    const float peak = *std::max_element(logits.begin(), logits.end());
    float total = 0;
    for (int rank = 0; rank < used_; ++rank) {
      const auto best = std::max_element(logits.begin(), logits.end());
      chosen_.push_back(static_cast<int>(best - logits.begin()));
      shares_.push_back({.row = 0, .weight = std::exp(*best - peak)});
      total += shares_.back().weight;
      *best = -std::numeric_limits<float>::infinity();
    }
    for (Share& share : std::span(shares_).last(used_)) share.weight /= total;
  }
}

void Mixture::group(const Window& window) {
  firsts_.assign(experts_ + 1, 0);
  for (const int expert : chosen_) ++firsts_[expert + 1];
  std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());
  std::vector<int> next = firsts_;
  rows_.resize(chosen_.size());
  spans_.resize(chosen_.size());
  demand_.assign(experts_, 0);
  for (int index = 0; index < std::ssize(window.spans); ++index) {
    const Span& span = window.spans[index];
    for (int at = span.first_row * used_; at < (span.first_row + span.rows) * used_; ++at) {
      const int grouped = shares_[at].row = next[chosen_[at]]++;
      rows_[grouped] = at / used_;
      spans_[grouped] = index;
      int16_t& demand = demand_[chosen_[at]];
      if (span.rows == 1) demand = static_cast<int16_t>(std::max<int>(demand, 0) + 1);
      if (demand == 0) demand = kPromptOnly;
    }
  }
}

// Every row that needed a load has a miss, and the first of them is charged its bytes.
void Mixture::count(Window& window, const ExpertCache::Ready& ready) const {
  const int first = firsts_[ready.expert];
  window.spans[spans_[first]].lookups.loaded_bytes += ready.loaded_bytes;
  for (int grouped = first; grouped < firsts_[ready.expert + 1]; ++grouped) {
    Lookups& lookups = window.spans[spans_[grouped]].lookups;
    ++(ready.loaded_bytes > 0 ? lookups.misses : lookups.hits);
  }
}

void Mixture::add(int layer, const Rows& in, Rows& sum, Window& window) {
  backend_.multiply(in, {{*routers_[layer], *router_logits_}});
  backend_.download(*router_logits_, logits_);
  choose(window.rows());
  group(window);
  window.demands.insert(window.demands.end(), demand_.begin(), demand_.end());
  backend_.select(in, rows_, *grouped_);
  auto use = [&](std::span<const ExpertCache::Ready> all) {
    std::vector<ExpertRows> batches;
    for (const ExpertCache::Ready& ready : all) {
      const int first = firsts_[ready.expert];
      batches.push_back({ready.weights, first, firsts_[ready.expert + 1] - first});
      count(window, ready);
    }
    backend_.multiply_experts(*grouped_, batches, *hidden_, *results_);
  };
  cache_.serve(layer, demand_, use, window.stamps.back().fetches);
  // In rank order, whatever order the cache had them ready in.
  backend_.add_shares(*results_, shares_, sum);
}

}  // namespace bellpull
