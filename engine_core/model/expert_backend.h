// What a device offers to a stage's mixture-of-experts layers.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/expert_policy.h"

namespace bellpull {

class ExpertFiles;

using Expert = std::array<std::unique_ptr<Matrix>, kMlpParts>;

// Runs a stage's MoE layers: for each one `route`, then the experts, and then `combine`.
class Router : public Resource {
 public:
  // Chooses each row's experts, the lower one first among equals. `in` must stay as it is until
  // `combine`.
  virtual void route(int layer, const RowBuffer& in, const RowBuffer& logits) = 0;
  // The experts chosen in this window, by row and then rank. Waits for the device.
  virtual std::span<const int> chosen(int layer) = 0;
  // Adds up each row's weighted expert outputs, in rank order, whatever order they were run in.
  virtual void combine(RowBuffer& sum, bool add) = 0;
};

// For experts that are all loaded.
class ResidentRouter : public Router {
 public:
  // Gives it a layer's experts, which must outlive it.
  virtual void place(int layer, std::span<const Expert> experts) = 0;
  // Passes the rows that were routed last through their experts.
  virtual void run_experts() = 0;
};

// For experts of which some are in the slots of a cache, and the others only in their files. An
// expert gives the same bits from either place. Experts are those of the layer routed last.
class CachedRouter : public Router {
 public:
  // Whether the slots are in a memory that has no other use, as a GPU's is.
  [[nodiscard]] virtual bool has_own_memory() const = 0;
  // Puts each expert into its slot. Returns the bytes that each takes.
  virtual std::vector<size_t> fill(std::span<const CacheEntry> entries) = 0;
  // Passes the rows through those of their experts that are named.
  virtual void run_experts(std::span<const CacheEntry> entries) = 0;
};

// Its arguments must outlive the routers.
class ExpertBackend : public Resource {
 public:
  virtual std::unique_ptr<ResidentRouter> make_router(std::span<const MoESpec> layers) = 0;
  virtual std::unique_ptr<CachedRouter> make_cached_router(std::span<const MoESpec> layers,
                                                           const ExpertFiles& files, int slots) = 0;
};

}  // namespace bellpull
