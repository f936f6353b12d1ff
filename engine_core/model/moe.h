#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/expert_cache.h"

namespace bellpull {

// One stage's mixture-of-experts layers, and the counts of their lookups. If all the experts are in
// memory, the host need not wait for a layer's routing until the whole window has run.
class MoELayers {
 public:
  // `layers` must outlive this object.
  MoELayers(Backend& backend, std::span<const MoESpec> layers, int expert_slots,
            const std::function<void(const TensorSource&)>& on_loaded);

  void run(int layer, const RowBuffer& in, const RowBuffer& logits, RowBuffer& out, bool add,
           Window& window);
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
