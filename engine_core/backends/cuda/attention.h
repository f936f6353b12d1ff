#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <span>
#include <vector>

#include "backends/cuda/bundles.h"
#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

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
  void forget_spans() {
    bundles_.clear();
    group_places_.clear();
  }

  void run(const CacheView& cache, const AttentionSpec& spec, const AttentionInputs& in,
           DeviceRows& out) {
    const DeviceRows& queries = own(in.queries);
    const int* pages = cache.sliding_window > 0 ? spans_.sliding_pages : spans_.pages;
    const RopeView rope{queue_.stage(spec.rope_frequencies),
                        spec.rope_axes.empty() ? nullptr : queue_.stage(spec.rope_axes),
                        static_cast<int>(spec.rope_frequencies.size()), spec.rope_scale};
    const NewRows rows{view_of(in.keys), view_of(in.values), rope, spec.query_growth,
                       spec.growth_period};
    const int group = spec.heads / cache.kv_heads;
    const bool stores =
        spans_.has_lone_rows && group <= kBundleQueries && !spec.indexer && !spec.sees_whole_grids;
    if (!stores) rope_and_store(cache, queries, rows, pages);
    const IndexArgs index = spec.indexer ? choose(cache, *spec.indexer, rope, in) : IndexArgs{};

    const Reach causal = spec.sees_whole_grids ? Reach::Grid : Reach::Own;
    const PromptAttention* prompt = spec.indexer ? nullptr : prompt_kernel(cache);
    const AttentionKind kind{group,
                             cache.kv_heads,
                             cache.value_size,
                             cache.sliding_window,
                             static_cast<int>(spec.causal ? causal : Reach::Span),
                             prompt != nullptr};
    const auto& [all, prompts, few, merged] = bundles(kind);
    AttendArgs args{cache,
                    queries.view(),
                    out.resize_for_readers(queue_, spans_.rows),
                    prompts,
                    pages,
                    spec.sinks.empty() ? nullptr : queue_.stage(spec.sinks),
                    queue_.reserve<float>(partials_, all.partial_floats),
                    spans_.places,
                    index.seen,
                    index.words,
                    kind.group,
                    kind.reach,
                    spec.scale,
                    rows,
                    stores ? 1 : 0,
                    0};
    if (prompt != nullptr && !all.prompts.empty()) {
      queue_.launch(prompt->kernel, dim3(cache.kv_heads, all.prompts.size(), prompt->parts),
                    kThreads, args, prompt->shared_bytes);
    }
    if (all.few.empty()) return;
    args.bundles = few;
    queue_.launch(kAttend[cache.quantized], dim3(all.few.size(), cache.kv_heads), kThreads, args,
                  attend_shared_bytes(cache));
    if (all.merged.empty()) return;
    args.bundles = merged;
    queue_.launch(kMerge, dim3(all.merged.size(), cache.kv_heads, all.most_merged_queries),
                  round_up(cache.value_size, kLanes), args);
  }

 private:
  static constexpr int kRopeBlocks = 4;  // that keep a multiprocessor busy

  struct StagedBundles {
    Bundles all;
    const Bundle *prompts, *few, *merged;
  };

  void rope_and_store(const CacheView& cache, const DeviceRows& queries, const NewRows& rows,
                      const int* pages) {
    const int heads = (queries.width() / cache.head_size) + (parts_of(cache) * cache.kv_heads);
    // A row's angles are worked out by each of its blocks.
    const int count = padded(spans_.rows);
    const int blocks = ceil_div(kRopeBlocks * queue_.hardware().multiprocessors, count);
    queue_.launch(
        kRopeAndStore, dim3(count, std::min(blocks, ceil_div(heads, kWarps))), kThreads,
        {cache, queries.view(), rows, spans_.staged, spans_.row_spans, pages, spans_.places});
  }

  [[nodiscard]] const PromptAttention* prompt_kernel(const CacheView& cache) const {
    for (const PromptAttention& each : kPromptAttentions) {
      if (each.head_size == cache.head_size && parts_of(cache) == 2 &&
          each.shared_bytes <= queue_.hardware().shared_bytes) {
        return &each;
      }
    }
    return nullptr;
  }

  IndexArgs choose(const CacheView& cache, const Indexer& indexer, const RopeView& rope,
                   const AttentionInputs& in) {
    const unsigned most = std::ranges::max(spans_.all_places, {}, &RowPlace::position).position + 1;
    const size_t words = std::bit_ceil((most / cache.index_group / kLanes) + 1);
    const int rows = padded(spans_.rows);
    const int blocks = std::min(rows, kChoosingBlocks);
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
                         indexer.groups,
                         0};
    queue_.launch(kStoreTokenKeys, rows, round_up(cache.index_size, kLanes), args);
    queue_.launch(kStoreGroupKeys, rows, round_up(cache.index_size, kLanes), args);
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

  const StagedBundles& bundles(const AttentionKind& kind) {
    const auto [found, is_new] = bundles_.try_emplace(kind);
    auto& [all, prompts, few, merged] = found->second;
    if (is_new) {
      all = make_bundles(spans_, kind, queue_.hardware().multiprocessors);
      prompts = queue_.stage(all.prompts);
      few = queue_.stage(all.few);
      merged = queue_.stage(all.merged);
    }
    return found->second;
  }

  Queue& queue_;
  const Spans& spans_;
  std::map<AttentionKind, StagedBundles> bundles_;
  std::map<int, const RowPlace*> group_places_;
  Buffer partials_, scores_, seen_;
};

}  // namespace bellpull::cuda
