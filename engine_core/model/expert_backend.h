// What a device offers to a stage's mixture-of-experts layers.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "model/backend.h"

namespace bellpull {

using Expert = std::array<std::unique_ptr<Matrix>, kMlpParts>;

// Runs a stage's MoE layers: for each one `route`, `run_experts` once or more, and then `combine`.
class Router : public Resource {
 public:
  // Chooses each row's experts, the lower one first among equals. `in` must stay as it is until
  // `combine`.
  virtual void route(int layer, const RowBuffer& in, const RowBuffer& logits) = 0;
  // The experts chosen in this window, by row and then rank. Waits for the device.
  virtual std::span<const int> chosen(int layer) = 0;
  // Says where each of a layer's experts is, until the next call. One that is not loaded is null.
  virtual void place(int layer, std::span<const Expert* const> experts) = 0;
  // Passes the rows that were routed last through those of their experts that are loaded.
  virtual void run_experts() = 0;
  // Adds up each row's weighted expert outputs, in rank order, whatever order they were run in.
  virtual void combine(RowBuffer& sum, bool add) = 0;
};

class ExpertBackend : public Resource {
 public:
  // A slot of the expert cache, which `fill` can put any matrix of up to `bytes` into, repeatedly.
  virtual std::unique_ptr<Matrix> make_slot(size_t bytes) = 0;
  // Names experts that `fill` will be given, before its first call.
  virtual void expect_fills(std::span<const ExpertSpec> /*experts*/) {}
  // These three are also called from loader threads, while the device computes.
  virtual void fill(Matrix& slot, const Linear& linear) const = 0;
  [[nodiscard]] virtual size_t bytes_of(const Linear& linear) const = 0;
  [[nodiscard]] virtual int loader_threads() const = 0;
  // `layers` must outlive the router.
  virtual std::unique_ptr<Router> make_router(std::span<const MoESpec> layers) = 0;
};

}  // namespace bellpull
