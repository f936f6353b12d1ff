#pragma once

#include "backends/cpu/cached_router.h"

namespace bellpull::cpu {

class HostExperts final : public ExpertBackend {
 public:
  HostExperts(ThreadPool& thread_pool, MatmulRunner& matmul)
      : thread_pool_(thread_pool), matmul_(matmul) {}

  std::unique_ptr<ResidentRouter> make_router(std::span<const MoESpec> layers) override {
    return std::make_unique<HostResidentRouter>(thread_pool_, matmul_, layers);
  }
  std::unique_ptr<CachedRouter> make_cached_router(std::span<const MoESpec> layers,
                                                   const ExpertFiles& files, int slots) override {
    return std::make_unique<HostCachedRouter>(thread_pool_, matmul_.kernels(), layers, files,
                                              slots);
  }

 private:
  ThreadPool& thread_pool_;
  MatmulRunner& matmul_;
};

}  // namespace bellpull::cpu
