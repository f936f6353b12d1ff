#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/expert_cache.h"

namespace bellpull {

// The mixture-of-experts MLPs of one stage's layers. Rows are grouped by expert, so that each
// expert is read once for a window.
class Mixture {
 public:
  Mixture(Backend& backend, std::span<const LayerSpec> layers, int expert_slots,
          const std::function<void(const TensorSource&)>& on_loaded);

  // Adds the layer's output to `sum`, and its lookups to the window's counts.
  void add(int layer, const Rows& in, Rows& sum, Window& window);

 private:
  void choose(int rows);
  void group(const Window& window);
  void count(Window& window, const ExpertCache::Ready& ready) const;

  Backend& backend_;
  int experts_;
  int used_;
  std::vector<std::unique_ptr<Matrix>> routers_;
  ExpertCache cache_;
  std::unique_ptr<Rows> router_logits_, grouped_, hidden_, results_;

  std::vector<float> logits_;
  std::vector<int> chosen_;    // by row, then rank: the expert
  std::vector<Share> shares_;  // in the same order
  std::vector<int> firsts_;    // by expert: where its rows begin among the grouped ones
  std::vector<int> rows_;      // by grouped row: the window's row
  std::vector<int> spans_;     // by grouped row: its span
  std::vector<int16_t> demand_;
};

}  // namespace bellpull
