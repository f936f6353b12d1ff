#include "backends/cuda/attention.h"

#include <algorithm>
#include <bit>

namespace bellpull::cuda {
namespace {

// With this many blocks a GPU is busy enough without one for each segment. Neither limit changes
// any bit of the result.
constexpr int kEnoughBlocks = 512;
constexpr size_t kMostPartialFloats = 8U << 20U;

size_t page_bytes(const CacheView& layer) { return size_t{1} * layer.kv_heads * head_bytes(layer); }

}  // namespace

DeviceCache::DeviceCache(Queue& queue, std::span<const KvShape> layers, const Pools& pools) {
  std::vector<size_t> offsets{0};
  for (const KvShape& kv : layers) {
    const int coded = pools.type == CacheType::Q8_0 ? 1 : 0;
    layers_.push_back({nullptr, kv.kv_heads, kv.head_size, coded, kv.window});
    const int pages = kv.window > 0 ? pools.sliding_pages : pools.pages;
    offsets.push_back(offsets.back() + (pages * page_bytes(layers_.back())));
  }
  // Attention reads whole pages, and needs the unused part to be finite.
  if (offsets.back() > 0) memory_ = queue.zeroed(offsets.back());
  for (size_t index = 0; index < layers_.size(); ++index) {
    layers_[index].data = memory_.get() + offsets[index];
  }
}

void DeviceCache::copy(Queue& queue, bool sliding, int from, int to) const {
  for (const CacheView& layer : layers_) {
    if ((layer.window > 0) != sliding) continue;
    const size_t bytes = page_bytes(layer);
    queue.copy(layer.data + (from * bytes), layer.data + (to * bytes), bytes);
  }
}

const Attention::Plan& Attention::plan(int group, int window, bool causal) {
  const auto [found, is_new] = plans_.try_emplace({group, window, causal});
  Plan& made = found->second;
  if (!is_new) return made;
  std::vector<Bundle> bundles;
  for (const SpanView& span : spans_.all) {
    for (int first = 0; first < span.rows * group; first += kBundleQueries) {
      const Bundle bundle{span, first, std::min(kBundleQueries, (span.rows * group) - first)};
      const Positions seen = seen_by(bundle, group, window, causal);
      const unsigned segments = units_for(seen.end, kSegmentTokens) - (seen.first / kSegmentTokens);
      // Rounded up, so that a growing context seldom needs a new graph.
      made.most_segments = std::max(made.most_segments, static_cast<int>(std::bit_ceil(segments)));
      made.most_queries = std::max(made.most_queries, bundle.count);
      bundles.push_back(bundle);
    }
  }
  made.bundles = queue_.stage(bundles);
  made.count = static_cast<int>(bundles.size());
  return made;
}

void Attention::run(const CacheView& cache, const AttentionSpec& spec, DeviceRows& queries,
                    const Rows* keys, const Rows* values, DeviceRows& out) {
  const int* pages = cache.window > 0 ? spans_.sliding_pages : spans_.pages;
  const int heads = spec.heads + (keys == nullptr ? 0 : 2 * cache.kv_heads);
  queue_.launch(kStore, dim3(spans_.rows, units_for(heads, kWarps)), kThreads,
                {cache, queries.view(), view_of(keys), view_of(values), spans_.staged,
                 spans_.row_spans, pages, queue_.stage(spec.rope_frequencies),
                 static_cast<int>(spec.rope_frequencies.size()), spec.rope_scale});

  const int group = spec.heads / cache.kv_heads;
  const Plan& p = plan(group, cache.window, spec.causal);
  const size_t floats =
      size_t{1} * spans_.rows * spec.heads * p.most_segments * (cache.head_size + 2);
  const bool is_split = p.most_segments > 1 && p.count * cache.kv_heads < kEnoughBlocks &&
                        floats <= kMostPartialFloats;
  const AttendArgs args{cache,
                        queries.view(),
                        out.resize(queue_, spans_.rows),
                        p.bundles,
                        pages,
                        spec.sinks.empty() ? nullptr : queue_.stage(spec.sinks),
                        is_split ? queue_.reserve<float>(partials_, floats) : nullptr,
                        is_split ? p.most_segments : 1,
                        group,
                        spec.causal ? 1 : 0,
                        spec.scale};
  queue_.launch(kAttend, dim3(p.count, cache.kv_heads, args.segments), kThreads, args);
  if (!is_split) return;
  queue_.launch(kMerge, dim3(p.count, cache.kv_heads, p.most_queries),
                round_up(cache.head_size, kLanes), args);
}

}  // namespace bellpull::cuda
