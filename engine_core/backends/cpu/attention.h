#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "backends/cpu/attention_plan.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/rope.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/sparse_attention.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// Runs a window's paged attention on a thread pool, for all the layers of one shape.
class Attention {
 public:
  Attention(const Kernels& kernels, ThreadPool& thread_pool, const KvShape& kv,
            const AttentionSpec& spec)
      : kernels_(kernels.sequence),
        thread_pool_(thread_pool),
        kv_(kv),
        spec_(spec),
        gqa_ratio_(spec.heads / kv.kv_heads),
        plan_(kv, spec, dense_positions_of(kv, spec)),
        sparse_(kernels_, thread_pool, kv) {}

  [[nodiscard]] bool fits(const KvShape& kv, const AttentionSpec& spec) const {
    return kv == kv_ && spec.heads == spec_.heads && spec.causal == spec_.causal &&
           spec.sees_whole_grids == spec_.sees_whole_grids && spec.rope_scale == spec_.rope_scale &&
           spec.rope_frequencies == spec_.rope_frequencies && spec.rope_axes == spec_.rope_axes &&
           dense_positions_of(kv, spec) == plan_.dense_positions();
  }

  void begin(const Window& window) {
    window_ = &window;
    is_planned_ = false;
  }

  void run(const AttentionLayer& layer, const AttentionInputs& in) {
    if (!std::exchange(is_planned_, true)) {
      make_rope_table();
      plan_.make(*window_, thread_pool_.size());
    }
    rope_and_store(layer, static_cast<HostRows*>(in.keys), static_cast<const HostRows*>(in.values));
    layer.out.resize(layer.queries.count());
    if (const auto& indexer = layer.spec.indexer) {
      sparse_.store(layer, *indexer, *window_, own(*in.index_queries), own(*in.index_keys));
      sparse_.attend(layer, *indexer, *window_, own(*in.index_queries));
    }
    if (plan_.splits_contexts()) partials_.reserve(kv_.kv_heads * plan_.partials());
    thread_pool_.run(kv_.kv_heads * plan_.tasks(),
                     [&](int task, int worker) { run_task(layer, task, worker); });
    if (!plan_.splits_contexts()) return;
    const auto bundles = static_cast<int>(plan_.bundles().size());
    for_rows(thread_pool_, kv_.kv_heads * bundles, [&](int index) {
      const int kv_head = index / bundles;
      const Bundle& bundle = plan_.bundles()[index % bundles];
      Partial* merged = partials_of(kv_head, bundle, bundle.first_segment);
      for (int segment = bundle.first_segment + 1; segment < bundle.end_segment; ++segment)
        merge(bundle, segment, partials_of(kv_head, bundle, segment), merged);
      finish(layer, kv_head, bundle, merged);
    });
  }

 private:
  using Bundle = AttentionPlan::Bundle;
  using Visit = AttentionPlan::Visit;

  static int dense_positions_of(const KvShape& kv, const AttentionSpec& spec) {
    return spec.indexer ? dense_positions(kv, *spec.indexer) : std::numeric_limits<int>::max();
  }

  void make_rope_table() {
    const ptrdiff_t floats = 2 * std::ssize(spec_.rope_frequencies);
    rope_table_.resize(window_->rows() * floats);
    for (const Span& span : window_->spans) {
      for (int row = 0; row < span.rows; ++row)
        rope_angles(spec_, span, span.position + row,
                    rope_table_.data() + ((span.first_row + row) * floats));
    }
  }

  void rope_and_store(const AttentionLayer& layer, HostRows* keys, const HostRows* values) {
    const ptrdiff_t size = kv_.head_size;
    const auto pairs = static_cast<int>(spec_.rope_frequencies.size());
    // By head and not by row: neighbouring rows' keys share cache lines.
    thread_pool_.run(kv_.kv_heads, [&](int kv_head, int) {
      for (const Span& span : window_->spans) {
        for (int index = 0; index < span.rows; ++index) {
          const int row = span.first_row + index;
          const int at = span.position + index;
          const float* cos_sin = rope_table_.data() + (ptrdiff_t{row} * pairs * 2);
          for (int own = kv_head * gqa_ratio_; own < (kv_head + 1) * gqa_ratio_; ++own) {
            kernels_.rope(layer.queries.row(row) + (own * size), cos_sin, pairs);
          }
          grow_queries(
              layer.spec, at,
              layer.queries.floats(row).subspan(kv_head * size * gqa_ratio_, gqa_ratio_ * size));
          if (keys == nullptr) continue;
          float* key = keys->row(row) + (kv_head * size);
          kernels_.rope(key, cos_sin, pairs);
          kernels_.store_kv(
              key, values == nullptr ? nullptr : values->row(row) + (kv_head * size), kv_.head_size,
              at % kPageTokens, layer.cache.quantized(),
              layer.cache.head(plan_.pages(span)[at / kPageTokens], layer.index, kv_head));
        }
      }
    });
  }

  [[nodiscard]] Partial* partials_of(int kv_head, const Bundle& bundle, int segment) const {
    return partials_.data() + (kv_head * plan_.partials()) + bundle.first_partial +
           (ptrdiff_t{segment - bundle.first_segment} * bundle.count);
  }

  [[nodiscard]] Pages pages_of(const AttentionLayer& layer, int kv_head, Visit visit) const {
    const std::span<const int> pages = plan_.pages(visit);
    return {layer.cache.head(0, layer.index, kv_head), pages.data(),
            static_cast<int>(pages.size())};
  }

  // Pages are shared only from the start of a context.
  static Pages not_in(Pages some, Pages others) {
    if (some.head != others.head) return some;
    const int* end = some.pages + some.count;
    const int* first =
        std::mismatch(some.pages, end, others.pages, others.pages + others.count).first;
    return {some.head, first, static_cast<int>(end - first)};
  }

  // What a worker reads first after this task.
  [[nodiscard]] Pages pages_after(const AttentionLayer& layer, int task, int worker) const {
    const int next = thread_pool_.next_task(task, worker);
    if (next < 0 || next >= kv_.kv_heads * plan_.tasks()) return {};
    return pages_of(layer, next / plan_.tasks(), plan_.visits(next % plan_.tasks())[0]);
  }

  void run_task(const AttentionLayer& layer, int task, int worker) const {
    const int kv_head = task / plan_.tasks();
    const std::span<const Visit> visits = plan_.visits(task % plan_.tasks());
    Partial cohort[AttentionPlan::kCohortBundles][kSegmentQueries];
    Partial later[kSegmentQueries];
    for (size_t at = 0; at < visits.size(); ++at) {
      const auto [index, segment] = visits[at];
      const Bundle& bundle = plan_.bundles()[index];
      Segment s = segment_of(layer, kv_head, bundle, segment);
      const Pages next = at + 1 < visits.size() ? pages_of(layer, kv_head, visits[at + 1])
                                                : pages_after(layer, task, worker);
      s.next = not_in(next, pages_of(layer, kv_head, visits[at]));
      if (plan_.splits_contexts()) {
        kernels_.attend(s, partials_of(kv_head, bundle, segment));
        continue;
      }
      Partial* merged = cohort[index % AttentionPlan::kCohortBundles];
      kernels_.attend(s, segment == bundle.first_segment ? merged : later);
      if (segment > bundle.first_segment) merge(bundle, segment, later, merged);
      if (segment + 1 == bundle.end_segment) finish(layer, kv_head, bundle, merged);
    }
  }

  [[nodiscard]] int head(int kv_head, const Bundle& bundle, int query) const {
    return (kv_head * gqa_ratio_) + ((bundle.first + query) % gqa_ratio_);
  }

  [[nodiscard]] float* place(HostRows& rows, int kv_head, const Bundle& bundle, int query) const {
    return rows.row(bundle.span->first_row + ((bundle.first + query) / gqa_ratio_)) +
           (ptrdiff_t{head(kv_head, bundle, query)} * (rows.width() / spec_.heads));
  }

  [[nodiscard]] Segment segment_of(const AttentionLayer& layer, int kv_head, const Bundle& bundle,
                                   int segment) const {
    const int start = segment * kSegmentTokens;
    Segment s{.queries = {},
              .first = {},
              .end = {},
              .count = bundle.count,
              .head = layer.cache.head(0, layer.index, kv_head),
              .page_stride = layer.cache.page_stride(layer.index),
              .pages = &plan_.pages(*bundle.span)[start / kPageTokens],
              .next = {},
              .head_size = kv_.head_size,
              .latent = kv_.latent,
              .scale = layer.spec.scale,
              .quantized = layer.cache.quantized()};
    for (int query = 0; query < bundle.count; ++query) {
      const auto [first, end] = plan_.seen(bundle, query);
      s.queries[query] = place(layer.queries, kv_head, bundle, query);
      s.first[query] = std::clamp(first - start, 0, kSegmentTokens);
      s.end[query] = std::clamp(end - start, 0, kSegmentTokens);
    }
    return s;
  }

  void merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const {
    const int start = segment * kSegmentTokens;
    for (int query = 0; query < bundle.count; ++query) {
      const auto [first, end] = plan_.seen(bundle, query);
      if (first >= start) {
        into[query] = next[query];
      } else if (end > start) {
        kernels_.merge(into[query], next[query], kv_.value_size());
      }
    }
  }

  void finish(const AttentionLayer& layer, int kv_head, const Bundle& bundle,
              const Partial* merged) const {
    const std::vector<float>& sinks = layer.spec.sinks;
    for (int query = 0; query < bundle.count; ++query) {
      const Partial& partial = merged[query];
      const float sunk =
          sinks.empty() ? 0 : std::exp(sinks[head(kv_head, bundle, query)] - partial.peak);
      std::transform(partial.values, partial.values + kv_.value_size(),
                     place(layer.out, kv_head, bundle, query),
                     [share = 1 / (partial.total + sunk)](float value) { return value * share; });
    }
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  KvShape kv_;
  const AttentionSpec& spec_;  // of the first such layer
  int gqa_ratio_;              // query heads per KV head
  AttentionPlan plan_;
  SparseAttention sparse_;
  const Window* window_ = nullptr;
  bool is_planned_ = false;
  std::vector<float> rope_table_;
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
