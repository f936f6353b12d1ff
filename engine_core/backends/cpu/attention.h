#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/rope.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/sparse_attention.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// With fewer bundles per thread than this, the work would be uneven, so contexts are split too.
inline constexpr int kFewBundles = 8;

// Runs a window's paged attention on a thread pool, for all the layers of one shape.
//
// A context is always cut at multiples of kSegmentTokens and its segments are merged in order,
// whether one thread takes them all or several share them.
class Attention {
 public:
  Attention(const Kernels& kernels, ThreadPool& thread_pool, const KvShape& kv,
            const AttentionSpec& spec)
      : kernels_(kernels.sequence),
        thread_pool_(thread_pool),
        kv_(kv),
        spec_(spec),
        gqa_ratio_(spec.heads / kv.kv_heads),
        dense_positions_(dense_positions_of(kv, spec)),
        sparse_(kernels_, thread_pool, kv) {}

  [[nodiscard]] bool fits(const KvShape& kv, const AttentionSpec& spec) const {
    return kv == kv_ && spec.heads == spec_.heads && spec.causal == spec_.causal &&
           spec.sees_whole_grids == spec_.sees_whole_grids && spec.rope_scale == spec_.rope_scale &&
           spec.rope_frequencies == spec_.rope_frequencies && spec.rope_axes == spec_.rope_axes &&
           dense_positions_of(kv, spec) == dense_positions_;
  }

  void begin(const Window& window) {
    window_ = &window;
    is_planned_ = false;
    bundles_.clear();
    tasks_.clear();
  }

  void run(const AttentionLayer& layer, const AttentionInputs& in) {
    if (!std::exchange(is_planned_, true)) plan();
    rope_and_store(layer, static_cast<HostRows*>(in.keys), static_cast<const HostRows*>(in.values));
    layer.out.resize(layer.queries.count());
    if (const auto& indexer = layer.spec.indexer) {
      sparse_.store(layer, *indexer, *window_, own(*in.index_queries), own(*in.index_keys));
      sparse_.attend(layer, *indexer, *window_, own(*in.index_queries));
    }
    if (bundles_.empty()) return;
    if (tasks_.empty()) {
      thread_pool_.run(static_cast<int>(bundles_.size()), [&](int index, int) {
        const Bundle& bundle = bundles_[index];
        Partial merged[kSegmentQueries];
        Partial next[kSegmentQueries];
        attend(layer, bundle, bundle.first_segment, merged);
        for (int segment = bundle.first_segment + 1; segment < bundle.end_segment; ++segment) {
          attend(layer, bundle, segment, next);
          merge(bundle, segment, next, merged);
        }
        finish(layer, bundle, merged);
      });
      return;
    }
    Partial* partials = partials_.reserve(tasks_.size() * kSegmentQueries);
    auto of_task = [&](ptrdiff_t task) { return partials + (task * kSegmentQueries); };
    thread_pool_.run(static_cast<int>(tasks_.size()), [&](int task, int) {
      attend(layer, bundles_[tasks_[task].bundle], tasks_[task].segment, of_task(task));
    });
    for_rows(thread_pool_, static_cast<int>(bundles_.size()), [&](int index) {
      const Bundle& bundle = bundles_[index];
      Partial* merged = of_task(bundle.first_task);
      for (int segment = bundle.first_segment + 1; segment < bundle.end_segment; ++segment) {
        merge(bundle, segment, of_task(bundle.first_task + segment - bundle.first_segment), merged);
      }
      finish(layer, bundle, merged);
    });
  }

 private:
  // Queries of one span that share a KV head, numbered row by row and then head by head.
  struct Bundle {
    const Span* span;
    int kv_head;
    int first;
    int count;
    int first_segment = 0;
    int end_segment = 0;
    int first_task = 0;
  };
  struct Task {
    int bundle;
    int segment;
  };
  struct Positions {
    int first;
    int end;
  };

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

  void plan() {
    make_rope_table();
    bool is_long = false;
    for (int kv_head = 0; kv_head < kv_.kv_heads; ++kv_head) {
      for (const Span& span : window_->spans) {
        const int queries = std::clamp(dense_positions_ - span.position, 0, span.rows) * gqa_ratio_;
        for (int first = 0; first < queries; first += kSegmentQueries) {
          Bundle bundle{&span, kv_head, first, std::min(kSegmentQueries, queries - first)};
          bundle.first_segment = seen(bundle, 0).first / kSegmentTokens;
          bundle.end_segment = ((seen(bundle, bundle.count - 1).end - 1) / kSegmentTokens) + 1;
          is_long |= bundle.end_segment > bundle.first_segment + 1;
          bundles_.push_back(bundle);
        }
      }
    }
    if (!is_long || thread_pool_.size() == 1 ||
        std::ssize(bundles_) >= kFewBundles * thread_pool_.size())
      return;
    for (int index = 0; index < std::ssize(bundles_); ++index) {
      Bundle& bundle = bundles_[index];
      bundle.first_task = static_cast<int>(tasks_.size());
      for (int segment = bundle.first_segment; segment < bundle.end_segment; ++segment) {
        tasks_.push_back({index, segment});
      }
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
          kernels_.store_kv(key, values == nullptr ? nullptr : values->row(row) + (kv_head * size),
                            kv_.head_size, at % kPageTokens, layer.cache.quantized(),
                            layer.cache.head(pages(span)[at / kPageTokens], layer.index, kv_head));
        }
      }
    });
  }

  [[nodiscard]] std::span<const int> pages(const Span& span) const {
    return kv_.sliding_window > 0 ? span.sliding_pages : span.pages;
  }

  [[nodiscard]] Positions seen(const Bundle& bundle, int query) const {
    const Span& span = *bundle.span;
    const int own = span.position + ((bundle.first + query) / gqa_ratio_);
    const int first = kv_.sliding_window > 0 ? std::max(0, own + 1 - kv_.sliding_window) : 0;
    if (!spec_.causal) return {first, span.position + span.rows};
    return {first, spec_.sees_whole_grids ? end_of_grid(span.grids, own) : own + 1};
  }

  [[nodiscard]] int head(const Bundle& bundle, int query) const {
    return (bundle.kv_head * gqa_ratio_) + ((bundle.first + query) % gqa_ratio_);
  }

  [[nodiscard]] float* place(HostRows& rows, const Bundle& bundle, int query) const {
    return rows.row(bundle.span->first_row + ((bundle.first + query) / gqa_ratio_)) +
           (ptrdiff_t{head(bundle, query)} * (rows.width() / spec_.heads));
  }

  void attend(const AttentionLayer& layer, const Bundle& bundle, int segment, Partial* out) const {
    const int start = segment * kSegmentTokens;
    Segment s{.queries = {},
              .first = {},
              .end = {},
              .count = bundle.count,
              .head = layer.cache.head(0, layer.index, bundle.kv_head),
              .page_stride = layer.cache.page_stride(layer.index),
              .pages = &pages(*bundle.span)[start / kPageTokens],
              .head_size = kv_.head_size,
              .latent = kv_.latent,
              .scale = layer.spec.scale,
              .quantized = layer.cache.quantized()};
    for (int query = 0; query < bundle.count; ++query) {
      const auto [first, end] = seen(bundle, query);
      s.queries[query] = place(layer.queries, bundle, query);
      s.first[query] = std::clamp(first - start, 0, kSegmentTokens);
      s.end[query] = std::clamp(end - start, 0, kSegmentTokens);
    }
    kernels_.attend(s, out);
  }

  void merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const {
    const int start = segment * kSegmentTokens;
    for (int query = 0; query < bundle.count; ++query) {
      const auto [first, end] = seen(bundle, query);
      if (first >= start) {
        into[query] = next[query];
      } else if (end > start) {
        kernels_.merge(into[query], next[query], kv_.value_size());
      }
    }
  }

  void finish(const AttentionLayer& layer, const Bundle& bundle, const Partial* merged) const {
    const std::vector<float>& sinks = layer.spec.sinks;
    for (int query = 0; query < bundle.count; ++query) {
      const Partial& partial = merged[query];
      const float sunk = sinks.empty() ? 0 : std::exp(sinks[head(bundle, query)] - partial.peak);
      std::transform(partial.values, partial.values + kv_.value_size(),
                     place(layer.out, bundle, query),
                     [share = 1 / (partial.total + sunk)](float value) { return value * share; });
    }
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  KvShape kv_;
  const AttentionSpec& spec_;  // of the first such layer
  int gqa_ratio_;              // query heads per KV head
  int dense_positions_;
  SparseAttention sparse_;
  const Window* window_ = nullptr;
  bool is_planned_ = false;
  std::vector<float> rope_table_;
  std::vector<Bundle> bundles_;
  std::vector<Task> tasks_;  // empty unless segments are shared out
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
