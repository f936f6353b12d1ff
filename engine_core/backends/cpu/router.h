#pragma once

#include <algorithm>
#include <numeric>

#include "backends/cpu/matmul.h"
#include "backends/cpu/routing.h"
#include "model/expert_backend.h"

namespace bellpull::cpu {

// Rows are grouped by expert, so that each expert is read once for a window.
template <class Interface>
class HostRouter : public Interface {
 public:
  HostRouter(ThreadPool& thread_pool, std::span<const MoESpec> layers)
      : thread_pool_(thread_pool),
        layers_(layers),
        used_(layers[0].used),
        chosen_(layers.size()),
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

 protected:
  struct PlacedExpert {
    int expert;
    const TiledMatrix *gate, *up, *down;
  };

  [[nodiscard]] std::span<const MoESpec> layers() const { return layers_; }
  [[nodiscard]] int routed_layer() const { return layer_; }
  [[nodiscard]] const MoESpec& routed() const { return layers_[layer_]; }
  [[nodiscard]] int rows_of(int expert) const { return firsts_[expert + 1] - firsts_[expert]; }

  // Each of the experts must have rows.
  void run_placed(MatmulRunner& matmul, std::span<const PlacedExpert> placed) {
    std::vector<MatmulJob> ups;
    std::vector<MatmulJob> downs;
    for (const auto& [expert, gate, up, down] : placed) {
      ups.push_back({gate, &hidden_, firsts_[expert], rows_of(expert), up, routed().gating});
      downs.push_back({down, &results_, firsts_[expert], rows_of(expert)});
    }
    matmul.run(*in_, ups, false, picks_);
    matmul.run(hidden_, downs, false);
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
  std::span<const MoESpec> layers_;
  size_t used_;
  std::vector<std::vector<int>> chosen_;  // by layer
  HostRows hidden_, results_;

  int layer_ = 0;               // the one routed last
  std::vector<float> weights_;  // by row, then rank
  std::vector<int> places_;     // likewise: where it is among the grouped rows
  const HostRows* in_ = nullptr;
  std::vector<int> picks_;   // for each grouped row, its row in `in_`
  std::vector<int> firsts_;  // by expert: where its rows begin among the grouped ones
};

class HostResidentRouter final : public HostRouter<ResidentRouter> {
 public:
  HostResidentRouter(ThreadPool& thread_pool, MatmulRunner& matmul, std::span<const MoESpec> specs)
      : HostRouter(thread_pool, specs), matmul_(matmul), experts_(specs.size()) {}

  void place(int layer, std::span<const Expert> experts) override { experts_[layer] = experts; }

  void run_experts() override {
    std::vector<PlacedExpert> placed;
    for (int index = 0; const Expert& parts : experts_[routed_layer()]) {
      if (rows_of(index) > 0)
        placed.push_back({index, &own(*parts[kGate]), &own(*parts[kUp]), &own(*parts[kDown])});
      ++index;
    }
    run_placed(matmul_, placed);
  }

 private:
  MatmulRunner& matmul_;
  std::vector<std::span<const Expert>> experts_;  // by layer
};

}  // namespace bellpull::cpu
