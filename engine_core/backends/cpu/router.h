#pragma once

#include <algorithm>
#include <numeric>

#include "backends/cpu/matmul.h"
#include "backends/cpu/routing.h"
#include "model/expert_backend.h"

namespace bellpull::cpu {

// Rows are grouped by expert, so that each expert is read once for a window.
class HostRouter final : public Router {
 public:
  HostRouter(ThreadPool& thread_pool, MatmulRunner& matmul, std::span<const MoESpec> layers)
      : thread_pool_(thread_pool),
        matmul_(matmul),
        layers_(layers),
        used_(layers[0].used),
        chosen_(layers.size()),
        placed_(layers.size()),
        hidden_(layers[0].experts[0][kDown].source.columns),
        results_(layers[0].experts[0][kDown].source.rows) {}

  void route(int layer, const RowBuffer& in, const RowBuffer& logits) override {
    layer_ = layer;
    const size_t pairs = own(logits).count() * used_;
    chosen_[layer].resize(pairs);
    weights_.resize(pairs);
    for_rows(thread_pool_, own(logits).count(), [&](int row) {
      route_row(layers_[layer], {own(logits).row(row), layers_[layer].experts.size()},
                std::span(chosen_[layer]).subspan(row * used_, used_),
                std::span(weights_).subspan(row * used_, used_));
    });
    in_ = &own(in);
    group();
  }

  std::span<const int> chosen(int layer) override { return chosen_[layer]; }

  void place(int layer, std::span<const Expert* const> experts) override {
    placed_[layer].assign(experts.begin(), experts.end());
  }

  void run_experts() override {
    std::vector<MatmulJob> ups;
    std::vector<MatmulJob> downs;
    for (size_t index = 0; index < placed_[layer_].size(); ++index) {
      const int first = firsts_[index];
      const int rows = firsts_[index + 1] - first;
      if (rows == 0 || placed_[layer_][index] == nullptr) continue;
      const Expert& expert = *placed_[layer_][index];
      ups.push_back({&own(*expert[kGate]), &hidden_, first, rows, &own(*expert[kUp]),
                     layers_[layer_].gating});
      downs.push_back({&own(*expert[kDown]), &results_, first, rows});
    }
    matmul_.run(*in_, ups, false, picks_);
    matmul_.run(hidden_, downs, false);
  }

  void combine(RowBuffer& sum, bool add) override {
    own(sum).resize(static_cast<int>(places_.size() / used_));
    const int width = own(sum).width();
    for_rows(thread_pool_, own(sum).count(), [&](int row) {
      float* to = own(sum).row(row);
      if (!add) std::fill_n(to, width, 0.0F);
      for (size_t at = row * used_; at < (row + 1) * used_; ++at) {
        const float weight = weights_[at];
        const float* from = results_.row(places_[at]);
        // The rows are scattered over more memory than the caches hold.
        const float* next = results_.row(places_[std::min(at + 1, places_.size() - 1)]);
        for (int line = 0; line < width; line += kLineFloats) {
          __builtin_prefetch(next + line);
          add_line(from + line, weight, to + line);
        }
      }
    });
  }

 private:
  static constexpr int kLineFloats = 16;  // of a cache line

  static void add_line(const float* __restrict from, float weight, float* __restrict to) {
    for (int i = 0; i < kLineFloats; ++i) to[i] += weight * from[i];
  }

  void group() {
    const std::vector<int>& chosen = chosen_[layer_];
    firsts_.assign(layers_[layer_].experts.size() + 1, 0);
    for (const int expert : chosen) ++firsts_[expert + 1];
    std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());
    std::vector<int> next = firsts_;
    picks_.resize(chosen.size());
    places_.resize(chosen.size());
    for (size_t at = 0; at < chosen.size(); ++at) {
      places_[at] = next[chosen[at]]++;
      picks_[places_[at]] = static_cast<int>(at / used_);
    }
  }

  ThreadPool& thread_pool_;
  MatmulRunner& matmul_;
  std::span<const MoESpec> layers_;
  size_t used_;
  std::vector<std::vector<int>> chosen_;            // by layer
  std::vector<std::vector<const Expert*>> placed_;  // by layer
  HostRows hidden_, results_;

  int layer_ = 0;               // the one routed last
  std::vector<float> weights_;  // by row, then rank
  std::vector<int> places_;     // likewise: where it is among the grouped rows
  const HostRows* in_ = nullptr;
  std::vector<int> picks_;   // for each grouped row, its row in `in_`
  std::vector<int> firsts_;  // by expert: where its rows begin among the grouped ones
};

}  // namespace bellpull::cpu
