#pragma once

#include <deque>
#include <map>

#include "backends/cpu/router.h"

namespace bellpull::cpu {

// The slots of an expert cache, and the matmuls of experts inside and outside them.
class HostCachedRouter : public HostRouter<CachedRouter> {
 public:
  // With a `device`, the slots are in its memory, and it multiplies them.
  HostCachedRouter(ThreadPool& thread_pool, const Kernels& kernels, std::span<const MoESpec> layers,
                   const ExpertFiles& files, int slots, StripDevice* device = nullptr);

  [[nodiscard]] bool has_own_memory() const override { return device_ != nullptr; }
  std::vector<size_t> fill(std::span<const CacheEntry> entries) override;
  void run_experts(std::span<const CacheEntry> entries) override;

 private:
  [[nodiscard]] const Linear& linear_of(std::span<const CacheEntry> entries, size_t matrix) const;
  // Makes `packers_`: one for each matrix of the entries.
  void make_packers(std::span<const CacheEntry> entries);
  void upload_grids();

  ThreadPool& thread_pool_;
  MatmulRunner matmul_;
  const ExpertFiles& files_;
  StripDevice* device_;
  std::optional<Mapping> memory_;
  std::deque<TiledMatrix> slots_;  // by slot, then part
  std::vector<std::unique_ptr<StripPacker>> packers_;
  std::map<const Codebook*, const uint32_t*> device_grids_;
};

// A router whose cache is on a device, and which has threads of its own for the misses. Its rows
// are HostRows.
std::unique_ptr<CachedRouter> make_router_beside(StripDevice& device, const Kernels& kernels,
                                                 int threads, std::span<const MoESpec> layers,
                                                 const ExpertFiles& files, int slots);

}  // namespace bellpull::cpu
