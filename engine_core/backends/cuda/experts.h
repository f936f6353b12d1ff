#pragma once

#include <algorithm>

#include "backends/cuda/library.h"
#include "backends/cuda/router.h"
#include "backends/cuda/weights.h"
#include "model/expert_backend.h"

namespace bellpull::cuda {

class DeviceExperts final : public ExpertBackend {
 public:
  DeviceExperts(Queue& queue, WeightLoader& loader, const ExpertOptions& options)
      : queue_(queue), loader_(loader), experts_in_host_(options.in_host) {}

  std::unique_ptr<Matrix> make_slot(size_t bytes) override { return loader_.make_slot(bytes); }
  void expect_fills(std::span<const ExpertSpec> experts) override {
    if (experts_in_host_) loader_.keep_in_host(experts);
  }
  void fill(Matrix& slot, const Linear& linear) const override {
    ThreadPool alone(1);
    loader_.fill(static_cast<DeviceMatrix&>(slot), linear, alone);
  }
  [[nodiscard]] size_t bytes_of(const Linear& linear) const override {
    return WeightLoader::bytes_of(linear);
  }
  // From pinned memory, a few copies at once fill the PCIe bus. Repacking needs all the threads.
  [[nodiscard]] int loader_threads() const override {
    return experts_in_host_ ? std::min<int>(loader_.threads(), kMlpParts) : loader_.threads();
  }
  std::unique_ptr<Router> make_router(std::span<const MoESpec> layers) override {
    return std::make_unique<DeviceRouter>(queue_, layers);
  }

 private:
  Queue& queue_;
  WeightLoader& loader_;
  bool experts_in_host_;
};

}  // namespace bellpull::cuda
