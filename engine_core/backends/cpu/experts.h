#pragma once

#include "backends/cpu/router.h"
#include "model/expert_backend.h"

namespace bellpull::cpu {

class HostExperts final : public ExpertBackend {
 public:
  HostExperts(ThreadPool& thread_pool, MatmulRunner& matmul, Arena& arena)
      : thread_pool_(thread_pool), matmul_(matmul), arena_(arena) {}

  std::unique_ptr<Matrix> make_slot(size_t bytes) override {
    return std::make_unique<TiledMatrix>(arena_.take(bytes));
  }
  void fill(Matrix& slot, const Linear& linear) const override {
    ThreadPool alone(1);
    static_cast<TiledMatrix&>(slot).fill(linear, matmul_.kernels(), alone);
  }
  [[nodiscard]] size_t bytes_of(const Linear& linear) const override {
    return TiledMatrix::bytes_of(linear.source);
  }
  // Repacking an expert takes longer than its matmul does, so the loader gets as many threads.
  [[nodiscard]] int loader_threads() const override { return thread_pool_.size(); }
  std::unique_ptr<Router> make_router(std::span<const MoESpec> layers) override {
    return std::make_unique<HostRouter>(thread_pool_, matmul_, layers);
  }

 private:
  ThreadPool& thread_pool_;
  MatmulRunner& matmul_;
  Arena& arena_;
};

}  // namespace bellpull::cpu
