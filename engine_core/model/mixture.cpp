#include "model/mixture.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace bellpull {

Mixture::Mixture(Backend& backend, std::span<const MixtureSpec> layers, int expert_slots,
                 const std::function<void(const TensorSource&)>& on_loaded)
    : backend_(backend),
      experts_(static_cast<int>(layers[0].experts.size())),
      used_(layers[0].used),
      layers_(layers),
      cache_(backend, layers, expert_slots, on_loaded),
      grouped_(backend.make_rows(layers[0].experts[0][kDown].source.rows)),
      hidden_(backend.make_rows(layers[0].experts[0][kDown].source.columns)),
      results_(backend.make_rows(layers[0].experts[0][kDown].source.rows)) {}

// Each row's largest logits, the lower expert first among equals.
void Mixture::choose(const MixtureSpec& spec, int rows) {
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
    if (!spec.renormalise) {
      for (const float logit : logits) total += std::exp(logit - peak);
    }
    for (size_t at = shares_.size() - used_; at < shares_.size(); ++at) {
      shares_[at].weight /= total;
      if (!spec.scales.empty()) shares_[at].weight *= spec.scales[chosen_[at]];
    }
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

void Mixture::run(int layer, const Rows& in, const Rows& logits, Rows& out, bool add,
                  Window& window) {
  backend_.download(logits, logits_);
  choose(layers_[layer], window.rows());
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
    backend_.multiply_experts(*grouped_, batches, layers_[layer].gating, *hidden_, *results_);
  };
  cache_.serve(layer, demand_, use, window.stamps.back().fetches);
  // In rank order, whatever order the cache had them ready in.
  backend_.add_shares(*results_, shares_, used_, out, add);
}

}  // namespace bellpull
