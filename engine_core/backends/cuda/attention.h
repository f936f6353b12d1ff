#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

// Contexts are split over blocks only while the GPU has fewer than this, and the partial results
// fit. Neither limit changes any bit of the result.
inline constexpr int kEnoughBlocks = 512;
inline constexpr size_t kMaxPartialFloats = 8U << 20U;

inline size_t page_bytes(const CacheView& layer) {
  return size_t{1} * layer.kv_heads * head_bytes(layer);
}

// A stage's KV cache, as [layer][page]. CacheView in kernels.h describes a page.
class DeviceCache final : public KvCache {
 public:
  DeviceCache(Queue& queue, std::span<const KvShape> layers, const Pools& pools) : queue_(queue) {
    std::vector<size_t> offsets{0};
    for (const KvShape& kv : layers) {
      const int quantized = pools.type == CacheType::Q8_0 ? 1 : 0;
      layers_.push_back({nullptr, kv.kv_heads, kv.head_size, quantized, kv.sliding_window});
      const int pages = kv.sliding_window > 0 ? pools.sliding_pages : pools.pages;
      offsets.push_back(offsets.back() + (pages * page_bytes(layers_.back())));
    }
    // Attention reads whole pages, and needs the unused part to be finite.
    if (offsets.back() > 0) memory_ = queue.zeroed(offsets.back());
    for (size_t index = 0; index < layers_.size(); ++index) {
      layers_[index].data = memory_.get() + offsets[index];
    }
  }

  [[nodiscard]] const CacheView& layer(int index) const { return layers_[index]; }

  void copy_page(bool sliding, int from, int to) override {
    for (const CacheView& layer : layers_) {
      if ((layer.sliding_window > 0) != sliding) continue;
      const size_t bytes = page_bytes(layer);
      queue_.copy(layer.data + (from * bytes), layer.data + (to * bytes), bytes);
    }
  }

  [[nodiscard]] Extents extents(bool sliding, int page) const override {
    Extents all;
    for (const CacheView& layer : layers_) {
      if ((layer.sliding_window > 0) != sliding) continue;
      all.emplace_back(layer.data + (page * page_bytes(layer)), page_bytes(layer));
    }
    return all;
  }

 private:
  Queue& queue_;
  std::vector<CacheView> layers_;
  DeviceMemory memory_;
};

// Launches RoPE and paged attention for the spans of the window that is running.
class Attention {
 public:
  Attention(Queue& queue, const Spans& spans) : queue_(queue), spans_(spans) {}

  // Call it when the spans have changed.
  void forget_grids() { grids_.clear(); }

  void run(const CacheView& cache, const AttentionSpec& spec, DeviceRows& queries,
           const RowBuffer* keys, const RowBuffer* values, DeviceRows& out) {
    const int* pages = cache.sliding_window > 0 ? spans_.sliding_pages : spans_.pages;
    const int heads = spec.heads + (keys == nullptr ? 0 : 2 * cache.kv_heads);
    queue_.launch(kRopeAndStore, dim3(spans_.rows, ceil_div(heads, kWarps)), kThreads,
                  {cache, queries.view(), view_of(keys), view_of(values), spans_.staged,
                   spans_.row_spans, pages, queue_.stage(spec.rope_frequencies),
                   static_cast<int>(spec.rope_frequencies.size()), spec.rope_scale});

    const int group = spec.heads / cache.kv_heads;
    const Grid& g = grid(group, cache.sliding_window, spec.causal);
    const size_t floats =
        size_t{1} * spans_.rows * spec.heads * g.max_segments * (cache.head_size + 2);
    const bool is_split = g.max_segments > 1 && g.count * cache.kv_heads < kEnoughBlocks &&
                          floats <= kMaxPartialFloats;
    const AttendArgs args{cache,
                          queries.view(),
                          out.resize(queue_, spans_.rows),
                          g.bundles,
                          pages,
                          spec.sinks.empty() ? nullptr : queue_.stage(spec.sinks),
                          is_split ? queue_.reserve<float>(partials_, floats) : nullptr,
                          is_split ? g.max_segments : 1,
                          group,
                          spec.causal ? 1 : 0,
                          spec.scale};
    queue_.launch(kAttend, dim3(g.count, cache.kv_heads, args.segments), kThreads, args);
    if (!is_split) return;
    queue_.launch(kMerge, dim3(g.count, cache.kv_heads, g.max_queries),
                  round_up(cache.head_size, kLanes), args);
  }

 private:
  struct Grid {
    const Bundle* bundles = nullptr;
    int count = 0;
    int max_queries = 0;
    int max_segments = 0;
  };

  const Grid& grid(int group, int sliding_window, bool causal) {
    const auto [found, is_new] = grids_.try_emplace({group, sliding_window, causal});
    Grid& made = found->second;
    if (!is_new) return made;
    std::vector<Bundle> bundles;
    for (const SpanView& span : spans_.all) {
      for (int first = 0; first < span.rows * group; first += kBundleQueries) {
        const Bundle bundle{span, first, std::min(kBundleQueries, (span.rows * group) - first)};
        const Positions seen = seen_by(bundle, group, sliding_window, causal);
        const unsigned segments =
            ceil_div(seen.end, kSegmentTokens) - (seen.first / kSegmentTokens);
        // Rounded up, so that a growing context seldom needs a new graph.
        made.max_segments = std::max(made.max_segments, static_cast<int>(std::bit_ceil(segments)));
        made.max_queries = std::max(made.max_queries, bundle.count);
        bundles.push_back(bundle);
      }
    }
    made.bundles = queue_.stage(bundles);
    made.count = static_cast<int>(bundles.size());
    return made;
  }

  Queue& queue_;
  const Spans& spans_;
  std::map<std::tuple<int, int, bool>, Grid> grids_;
  Buffer partials_;
};

}  // namespace bellpull::cuda
