#include "backends/cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/matmul.h"

namespace bellpull::cpu {
namespace {

// With fewer bundles per thread than this, the work would be uneven, so contexts are split too.
constexpr int kFewBundles = 8;

}  // namespace

Attention::Attention(const RowKernels& kernels, ThreadPool& thread_pool, const KvShape& kv,
                     const AttentionSpec& spec)
    : kernels_(kernels),
      thread_pool_(thread_pool),
      kv_(kv),
      spec_(spec),
      group_(spec.heads / kv.kv_heads) {}

bool Attention::fits(const KvShape& kv, const AttentionSpec& spec) const {
  return kv.kv_heads == kv_.kv_heads && kv.head_size == kv_.head_size &&
         kv.sliding_window == kv_.sliding_window && spec.heads == spec_.heads &&
         spec.causal == spec_.causal && spec.rope_scale == spec_.rope_scale &&
         spec.rope_frequencies == spec_.rope_frequencies;
}

void Attention::begin(const Window& window) {
  window_ = &window;
  bundles_.clear();
  tasks_.clear();
}

void Attention::make_rope_table() {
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

void Attention::plan() {
  make_rope_table();
  bool is_long = false;
  for (int kv_head = 0; kv_head < kv_.kv_heads; ++kv_head) {
    for (const Span& span : window_->spans) {
      for (int first = 0; first < span.rows * group_; first += kSegmentQueries) {
        Bundle bundle{&span, kv_head, first,
                      std::min(kSegmentQueries, (span.rows * group_) - first)};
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

std::span<const int> Attention::pages(const Span& span) const {
  return kv_.sliding_window > 0 ? span.sliding_pages : span.pages;
}

Attention::Positions Attention::seen(const Bundle& bundle, int query) const {
  const Span& span = *bundle.span;
  const int end =
      span.position + (spec_.causal ? ((bundle.first + query) / group_) + 1 : span.rows);
  return {kv_.sliding_window > 0 ? std::max(0, end - kv_.sliding_window) : 0, end};
}

int Attention::head(const Bundle& bundle, int query) const {
  return (bundle.kv_head * group_) + ((bundle.first + query) % group_);
}

float* Attention::place(HostRows& rows, const Bundle& bundle, int query) const {
  return rows.row(bundle.span->first_row + ((bundle.first + query) / group_)) +
         (ptrdiff_t{head(bundle, query)} * kv_.head_size);
}

void Attention::rope_and_store(const Layer& layer, HostRows* keys, const HostRows* values) {
  const ptrdiff_t size = kv_.head_size;
  const auto pairs = static_cast<int>(spec_.rope_frequencies.size());
  // By head and not by row: neighbouring rows' keys share cache lines.
  thread_pool_.run(kv_.kv_heads, [&](int kv_head, int) {
    for (const Span& span : window_->spans) {
      for (int index = 0; index < span.rows; ++index) {
        const int row = span.first_row + index;
        const int at = span.position + index;
        const float* cos_sin = rope_table_.data() + (ptrdiff_t{row} * pairs * 2);
        for (int own = kv_head * group_; own < (kv_head + 1) * group_; ++own) {
          kernels_.rope(layer.queries.row(row) + (own * size), cos_sin, pairs);
        }
        if (keys == nullptr) continue;
        float* key = keys->row(row) + (kv_head * size);
        kernels_.rope(key, cos_sin, pairs);
        kernels_.store_kv(key, values->row(row) + (kv_head * size), kv_.head_size, at % kPageTokens,
                          layer.cache.quantized(),
                          layer.cache.head(pages(span)[at / kPageTokens], layer.index, kv_head));
      }
    }
  });
}

void Attention::attend(const Layer& layer, const Bundle& bundle, int segment, Partial* out) const {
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

void Attention::merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const {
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

void Attention::finish(const Layer& layer, const Bundle& bundle, const Partial* merged) const {
  const std::vector<float>& sinks = layer.spec.sinks;
  for (int query = 0; query < bundle.count; ++query) {
    const Partial& partial = merged[query];
    const float sunk = sinks.empty() ? 0 : std::exp(sinks[head(bundle, query)] - partial.peak);
    std::transform(partial.values, partial.values + kv_.head_size, place(layer.out, bundle, query),
                   [share = 1 / (partial.total + sunk)](float value) { return value * share; });
  }
}

void Attention::run(const Layer& layer, HostRows* keys, const HostRows* values) {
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

}  // namespace bellpull::cpu
