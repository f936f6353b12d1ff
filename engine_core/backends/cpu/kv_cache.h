#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/rows.h"
#include "model/backend.h"

namespace bellpull::cpu {

// Each pool is laid out as [page][layer][KV head], so that only the pages in use are ever touched.
class HostCache final : public KvCache {
 public:
  HostCache(std::span<const KvShape> layers, const Pools& pools)
      : layers_(layers.begin(), layers.end()), quantized_(pools.type == CacheType::Q8_0) {
    for (const KvShape& layer : layers) {
      ptrdiff_t& bytes = pools_[layer.sliding_window > 0 ? 1 : 0].page_bytes;
      offsets_.push_back(bytes);
      bytes += (layer.kv_heads * head_bytes(layer.head_size, layer.latent, quantized_)) +
               index_bytes(layer.index_size, layer.index_group);
    }
    pools_[0].allocate(pools.pages);
    pools_[1].allocate(pools.sliding_pages);
  }

  [[nodiscard]] const KvShape& shape(int layer) const { return layers_[layer]; }
  [[nodiscard]] bool quantized() const { return quantized_; }
  [[nodiscard]] ptrdiff_t page_stride(int layer) const { return pool_of(layer).stride; }
  [[nodiscard]] uint8_t* head(int page, int layer, int kv_head) const {
    return pool_of(layer).page(page) + offsets_[layer] +
           (kv_head * head_bytes(layers_[layer].head_size, layers_[layer].latent, quantized_));
  }
  [[nodiscard]] uint8_t* index(int page, int layer) const {
    return head(page, layer, layers_[layer].kv_heads);
  }
  void copy_page(bool sliding, int from, int to) override {
    const PagePool& pool = pools_[sliding ? 1 : 0];
    std::memcpy(pool.page(to), pool.page(from), pool.page_bytes);
  }
  [[nodiscard]] Extents extents(bool sliding, int page) const override {
    const PagePool& pool = pools_[sliding ? 1 : 0];
    return {std::span(pool.page(page), pool.page_bytes)};
  }

 private:
  struct PagePool {
    ptrdiff_t page_bytes = 0;
    ptrdiff_t stride = 0;
    std::unique_ptr<Mapping> memory;

    void allocate(int pages) {
      // An odd multiple of 2 KiB, or one head's pages would all compete for the same cache sets.
      if (page_bytes > 0) stride = round_up<ptrdiff_t>(page_bytes, 4096) + 2048;
      memory = std::make_unique<Mapping>(pages * stride);
    }
    [[nodiscard]] uint8_t* page(int index) const { return memory->data() + (index * stride); }
  };

  [[nodiscard]] const PagePool& pool_of(int layer) const {
    return pools_[layers_[layer].sliding_window > 0 ? 1 : 0];
  }

  std::vector<KvShape> layers_;
  bool quantized_;
  std::vector<ptrdiff_t> offsets_;
  std::array<PagePool, 2> pools_;  // for full attention, and for sliding-window layers
};

// One layer's attention in the window that is running.
struct AttentionLayer {
  const HostCache& cache;
  int index;
  const AttentionSpec& spec;
  HostRows& queries;
  HostRows& out;
};

}  // namespace bellpull::cpu
