#pragma once

#include <utility>

#include "backends/cuda/cached_router.h"
#include "backends/cuda/router.h"

namespace bellpull::cuda {

class DeviceExperts final : public ExpertBackend {
 public:
  DeviceExperts(Queue& queue, ExpertOptions options)
      : queue_(queue), options_(std::move(options)) {}

  std::unique_ptr<ResidentRouter> make_router(std::span<const MoESpec> layers) override {
    return std::make_unique<DeviceRouter>(queue_, layers);
  }
  std::unique_ptr<CachedRouter> make_cached_router(std::span<const MoESpec> layers,
                                                   const ExpertFiles& files, int slots) override {
    return std::make_unique<DeviceCachedRouter>(queue_, options_, busy_ns_, layers, files, slots);
  }
  // The time for which cached experts have been computed, which the queue does not see.
  [[nodiscard]] int64_t busy_ns() const { return busy_ns_; }

 private:
  Queue& queue_;
  ExpertOptions options_;
  int64_t busy_ns_ = 0;
};

}  // namespace bellpull::cuda
