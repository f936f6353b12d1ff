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

// A stage's KV cache, as [layer][page]. CacheView describes a page.
class DeviceCache final : public KvCache {
 public:
  DeviceCache(Queue& queue, std::span<const KvShape> layers, const Pools& pools) : queue_(queue) {
    std::vector<size_t> offsets{0};
    for (const KvShape& kv : layers) {
      const int quantized = pools.type == CacheType::Q8_0 ? 1 : 0;
      layers_.push_back({nullptr, kv.kv_heads, kv.head_size, quantized, kv.sliding_window,
                         kv.value_size(), kv.index_size, kv.index_group, 0});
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
  void forget_grids() {
    grids_.clear();
    group_places_.clear();
  }

  void run(const CacheView& cache, const AttentionSpec& spec, const AttentionInputs& in,
           DeviceRows& out) {
    const DeviceRows& queries = own(in.queries);
    const int* pages = cache.sliding_window > 0 ? spans_.sliding_pages : spans_.pages;
    const int heads = spec.heads + (in.keys == nullptr ? 0 : parts_of(cache) * cache.kv_heads);
    const RopeView rope{queue_.stage(spec.rope_frequencies),
                        spec.rope_axes.empty() ? nullptr : queue_.stage(spec.rope_axes),
                        static_cast<int>(spec.rope_frequencies.size()), spec.rope_scale};
    queue_.launch(
        kRopeAndStore, dim3(spans_.rows, ceil_div(heads, kWarps)), kThreads,
        {cache, queries.view(), view_of(in.keys), view_of(in.values), spans_.staged,
         spans_.row_spans, pages, spans_.places, rope, spec.query_growth, spec.growth_period});
    const IndexArgs index = spec.indexer ? choose(cache, *spec.indexer, rope, in) : IndexArgs{};

    const int group = spec.heads / cache.kv_heads;
    const Reach causal = spec.sees_whole_grids ? Reach::Grid : Reach::Own;
    const auto reach = static_cast<int>(spec.causal ? causal : Reach::Span);
    const LaunchGrid& g = grid(group, cache.sliding_window, reach);
    const size_t floats =
        size_t{1} * spans_.rows * spec.heads * g.max_segments * (cache.value_size + 2);
    const bool is_split = g.max_segments > 1 && g.count * cache.kv_heads < kEnoughBlocks &&
                          floats <= kMaxPartialFloats;
    const AttendArgs args{cache,
                          queries.view(),
                          out.resize(queue_, spans_.rows),
                          g.bundles,
                          pages,
                          spec.sinks.empty() ? nullptr : queue_.stage(spec.sinks),
                          is_split ? queue_.reserve<float>(partials_, floats) : nullptr,
                          spans_.places,
                          index.seen,
                          index.words,
                          is_split ? g.max_segments : 1,
                          group,
                          reach,
                          spec.scale,
                          0};
    queue_.launch(parts_of(cache) == 1 ? kAttendLatent : kAttend,
                  dim3(g.count, cache.kv_heads, args.segments), kThreads, args);
    if (!is_split) return;
    queue_.launch(kMerge, dim3(g.count, cache.kv_heads, g.max_queries),
                  round_up(cache.value_size, kLanes), args);
  }

 private:
  struct LaunchGrid {
    const Bundle* bundles = nullptr;
    int count = 0;
    int max_queries = 0;
    int max_segments = 0;
  };

  IndexArgs choose(const CacheView& cache, const Indexer& indexer, const RopeView& rope,
                   const AttentionInputs& in) {
    const unsigned most = std::ranges::max(spans_.all_places, {}, &RowPlace::position).position + 1;
    const size_t words = std::bit_ceil((most / cache.index_group / kLanes) + 1);
    const int blocks = std::min(spans_.rows, kChoosingBlocks);
    const IndexArgs args{cache,
                         view_of(in.index_queries),
                         view_of(in.index_keys),
                         spans_.staged,
                         spans_.row_spans,
                         spans_.pages,
                         spans_.places,
                         group_places(cache.index_group),
                         rope,
                         queue_.stage(indexer.key_norm),
                         queue_.reserve<float>(scores_, blocks * words * kLanes),
                         queue_.reserve<uint32_t>(seen_, spans_.rows * words),
                         indexer.epsilon,
                         static_cast<int>(words),
                         spans_.rows,
                         indexer.groups};
    queue_.launch(kStoreTokenKeys, spans_.rows, round_up(cache.index_size, kLanes), args);
    queue_.launch(kStoreGroupKeys, spans_.rows, round_up(cache.index_size, kLanes), args);
    queue_.launch(kChooseGroups, blocks, kThreads, args);
    return args;
  }

  const RowPlace* group_places(int group) {
    const RowPlace*& staged = group_places_[group];
    if (staged != nullptr) return staged;
    std::vector<RowPlace> places;
    for (const Span& span : spans_.window->spans) {
      for (int at = span.position; at < span.position + span.rows; ++at)
        places.push_back(place_of(span, at / group * group));
    }
    return staged = queue_.stage(places);
  }

  const LaunchGrid& grid(int group, int sliding_window, int reach) {
    const auto [found, is_new] = grids_.try_emplace({group, sliding_window, reach});
    LaunchGrid& made = found->second;
    if (!is_new) return made;
    std::vector<Bundle> bundles;
    for (const SpanView& span : spans_.all) {
      for (int first = 0; first < span.rows * group; first += kBundleQueries) {
        const Bundle bundle{span, first, std::min(kBundleQueries, (span.rows * group) - first)};
        const Positions seen =
            seen_by(bundle, spans_.all_places.data(), group, sliding_window, reach);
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
  std::map<std::tuple<int, int, int>, LaunchGrid> grids_;
  std::map<int, const RowPlace*> group_places_;
  Buffer partials_, scores_, seen_;
};

}  // namespace bellpull::cuda
