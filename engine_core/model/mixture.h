#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/expert_cache.h"

namespace bellpull {

// The mixture-of-experts MLPs of one stage's layers, and their counts. If all the experts are held,
// the host does not need a layer's choices until the window has run.
class Mixture {
 public:
  // `layers` must outlive it.
  Mixture(Backend& backend, std::span<const MixtureSpec> layers, int expert_slots,
          const std::function<void(const TensorSource&)>& on_loaded);

  void run(int layer, const Rows& in, const Rows& logits, Rows& out, bool add, Window& window);
  // Call it after the last layer. The window then has every layer's demands and lookups.
  void finish(Window& window);

 private:
  void serve(int layer, Window& window);
  Demand note_demand(std::span<const int> chosen, Window& window) const;
  void count_lookups(std::span<const int> chosen, const std::vector<int64_t>& loaded,
                     Window& window) const;

  Backend& backend_;
  int layers_;
  int experts_;
  int used_;
  ExpertCache cache_;
  std::unique_ptr<Router> router_;
};

}  // namespace bellpull
