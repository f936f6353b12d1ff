#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "model/backend.h"

namespace bellpull::cpu {

// Laid out as [page][layer][KV head], so that only the pages in use are ever touched.
class HostCache final : public KvCache {
 public:
  HostCache(std::span<const AttentionSpec> layers, int pages)
      : layers_(layers.begin(), layers.end()) {
    for (const AttentionSpec& layer : layers) {
      if (layer.head_size % 16 != 0 || layer.head_size > kMaxHeadSize) {
        throw std::invalid_argument("the head size must be a multiple of 16, and 256 at most");
      }
      offsets_.push_back(page_stride_);
      page_stride_ += layer.kv_heads * head_stride(layer);
    }
    // An odd multiple of 2 KiB, or one head's pages would all compete for the same cache sets.
    page_stride_ = round_up<ptrdiff_t>(page_stride_, 2048) + 1024;
    memory_ = std::make_unique<Mapping>(pages * page_stride_ * sizeof(Half));
  }

  [[nodiscard]] const AttentionSpec& spec(int layer) const { return layers_[layer]; }
  [[nodiscard]] ptrdiff_t page_stride() const { return page_stride_; }
  [[nodiscard]] Half* head(int page, int layer, int kv_head) const {
    return reinterpret_cast<Half*>(memory_->data()) + (page * page_stride_) + offsets_[layer] +
           (kv_head * head_stride(layers_[layer]));
  }
  void copy(int from, int to) const {
    std::memcpy(head(to, 0, 0), head(from, 0, 0), page_stride_ * sizeof(Half));
  }

 private:
  static ptrdiff_t head_stride(const AttentionSpec& layer) {
    return ptrdiff_t{2} * kPageTokens * layer.head_size;
  }

  std::vector<AttentionSpec> layers_;
  std::vector<ptrdiff_t> offsets_;
  ptrdiff_t page_stride_ = 0;
  std::unique_ptr<Mapping> memory_;
};

}  // namespace bellpull::cpu
