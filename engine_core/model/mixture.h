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
  // `layers` must outlive it.
  Mixture(Backend& backend, std::span<const MixtureSpec> layers, int expert_slots,
          const std::function<void(const TensorSource&)>& on_loaded);

  // Also adds the layer's lookups to the window's counts.
  void run(int layer, const Rows& in, const Rows& logits, Rows& out, bool add, Window& window);

 private:
  void choose(const MixtureSpec& spec, int rows);
  void group(const Window& window);
  void count(Window& window, const ExpertCache::Ready& ready) const;

  Backend& backend_;
  int experts_;
  int used_;
  std::span<const MixtureSpec> layers_;
  ExpertCache cache_;
  std::unique_ptr<Rows> grouped_, hidden_, results_;

  std::vector<float> logits_;
  std::vector<int> chosen_;    // by row, then rank: the expert
  std::vector<Share> shares_;  // in the same order
  std::vector<int> firsts_;    // by expert: where its rows begin among the grouped ones
  std::vector<int> rows_;      // by grouped row: the window's row
  std::vector<int> spans_;     // by grouped row: its span
  std::vector<int16_t> demand_;
};

}  // namespace bellpull
