#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/rows.h"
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
  struct Layer {
    const HostCache& cache;
    int index;
    const AttentionSpec& spec;
    HostRows& queries;
    HostRows& out;
  };

  Attention(const Kernels& kernels, ThreadPool& thread_pool, const KvShape& kv,
            const AttentionSpec& spec)
      : kernels_(kernels.sequence),
        thread_pool_(thread_pool),
        kv_(kv),
        spec_(spec),
        gqa_ratio_(spec.heads / kv.kv_heads) {}

  [[nodiscard]] bool fits(const KvShape& kv, const AttentionSpec& spec) const {
    return kv.kv_heads == kv_.kv_heads && kv.head_size == kv_.head_size &&
           kv.sliding_window == kv_.sliding_window && spec.heads == spec_.heads &&
           spec.causal == spec_.causal && spec.rope_scale == spec_.rope_scale &&
           spec.rope_frequencies == spec_.rope_frequencies;
  }

  void begin(const Window& window) {
    window_ = &window;
    bundles_.clear();
    tasks_.clear();
  }

  void run(const Layer& layer, HostRows* keys, const HostRows* values) {
    if (bundles_.empty()) plan();
    rope_and_store(layer, keys, values);
    layer.out.resize(layer.queries.count());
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

  void make_rope_table() {
    const ptrdiff_t pairs = std::ssize(spec_.rope_frequencies);
    rope_table_.resize(window_->rows() * pairs * 2);
    for (const Span& span : window_->spans) {
      for (int row = 0; row < span.rows; ++row) {
        float* cos_sin = rope_table_.data() + ((span.first_row + row) * pairs * 2);
        for (int i = 0; i < pairs; ++i) {
          const float angle = static_cast<float>(span.position + row) * spec_.rope_frequencies[i];
          cos_sin[i] = std::cos(angle) * spec_.rope_scale;
          cos_sin[pairs + i] = std::sin(angle) * spec_.rope_scale;
        }
      }
    }
  }

  void plan() {
    make_rope_table();
    bool is_long = false;
    for (int kv_head = 0; kv_head < kv_.kv_heads; ++kv_head) {
      for (const Span& span : window_->spans) {
        for (int first = 0; first < span.rows * gqa_ratio_; first += kSegmentQueries) {
          Bundle bundle{&span, kv_head, first,
                        std::min(kSegmentQueries, (span.rows * gqa_ratio_) - first)};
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

  void rope_and_store(const Layer& layer, HostRows* keys, const HostRows* values) {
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
          if (keys == nullptr) continue;
          float* key = keys->row(row) + (kv_head * size);
          kernels_.rope(key, cos_sin, pairs);
          kernels_.store_kv(key, values->row(row) + (kv_head * size), kv_.head_size,
                            at % kPageTokens, layer.cache.quantized(),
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
    const int end =
        span.position + (spec_.causal ? ((bundle.first + query) / gqa_ratio_) + 1 : span.rows);
    return {kv_.sliding_window > 0 ? std::max(0, end - kv_.sliding_window) : 0, end};
  }

  [[nodiscard]] int head(const Bundle& bundle, int query) const {
    return (bundle.kv_head * gqa_ratio_) + ((bundle.first + query) % gqa_ratio_);
  }

  [[nodiscard]] float* place(HostRows& rows, const Bundle& bundle, int query) const {
    return rows.row(bundle.span->first_row + ((bundle.first + query) / gqa_ratio_)) +
           (ptrdiff_t{head(bundle, query)} * kv_.head_size);
  }

  void attend(const Layer& layer, const Bundle& bundle, int segment, Partial* out) const {
    const int start = segment * kSegmentTokens;
    Segment s{.queries = {},
              .first = {},
              .end = {},
              .count = bundle.count,
              .head = layer.cache.head(0, layer.index, bundle.kv_head),
              .page_stride = layer.cache.page_stride(layer.index),
              .pages = &pages(*bundle.span)[start / kPageTokens],
              .head_size = kv_.head_size,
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
        kernels_.merge(into[query], next[query], kv_.head_size);
      }
    }
  }

  void finish(const Layer& layer, const Bundle& bundle, const Partial* merged) const {
    const std::vector<float>& sinks = layer.spec.sinks;
    for (int query = 0; query < bundle.count; ++query) {
      const Partial& partial = merged[query];
      const float sunk = sinks.empty() ? 0 : std::exp(sinks[head(bundle, query)] - partial.peak);
      std::transform(partial.values, partial.values + kv_.head_size,
                     place(layer.out, bundle, query),
                     [share = 1 / (partial.total + sunk)](float value) { return value * share; });
    }
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  KvShape kv_;
  const AttentionSpec& spec_;  // of the first such layer
  int gqa_ratio_;              // query heads per KV head
  const Window* window_ = nullptr;
  std::vector<float> rope_table_;
  std::vector<Bundle> bundles_;  // empty until the window is planned
  std::vector<Task> tasks_;      // empty unless segments are shared out
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
