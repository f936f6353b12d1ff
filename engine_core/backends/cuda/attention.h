#pragma once

#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

class DeviceCache final : public KvCache {
 public:
  DeviceCache(Queue& queue, std::span<const KvShape> layers, const Pools& pools);

  [[nodiscard]] const CacheView& layer(int index) const { return layers_[index]; }
  void copy(Queue& queue, bool sliding, int from, int to) const;

 private:
  std::vector<CacheView> layers_;
  DeviceMemory memory_;
};

class Attention {
 public:
  Attention(Queue& queue, const Spans& spans) : queue_(queue), spans_(spans) {}

  // Call it when the spans have changed.
  void forget_grids() { grids_.clear(); }
  void run(const CacheView& cache, const AttentionSpec& spec, DeviceRows& queries,
           const RowBuffer* keys, const RowBuffer* values, DeviceRows& out);

 private:
  struct Grid {
    const Bundle* bundles = nullptr;
    int count = 0;
    int max_queries = 0;
    int max_segments = 0;
  };

  const Grid& grid(int group, int sliding_window, bool causal);

  Queue& queue_;
  const Spans& spans_;
  std::map<std::tuple<int, int, bool>, Grid> grids_;
  Buffer partials_;
};

}  // namespace bellpull::cuda
