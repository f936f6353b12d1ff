#include "backends/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/products.h"

namespace bellpull::cpu {
namespace {

// With fewer bundles per thread than this, whole contexts would not share out evenly.
constexpr int kFewBundles = 8;

}  // namespace

void Attention::begin(const Window& window) {
  window_ = &window;
  spec_ = {};
}

void Attention::plan(const AttentionSpec& spec) {
  spec_ = spec;
  group_ = spec.heads / spec.kv_heads;
  const ptrdiff_t half = spec.head_size / 2;
  turns_.resize(window_->rows() * half * 2);
  bundles_.clear();
  tasks_.clear();
  for (const Span& span : window_->spans) {
    for (int row = 0; row < span.rows; ++row) {
      float* turn = &turns_[(span.first_row + row) * half * 2];
      for (int i = 0; i < half; ++i) {
        const float angle = static_cast<float>(span.position + row) * spec.rope_frequencies[i];
        turn[i] = std::cos(angle);
        turn[half + i] = std::sin(angle);
      }
    }
  }
  for (int kv_head = 0; kv_head < spec.kv_heads; ++kv_head) {
    for (const Span& span : window_->spans) {
      for (int first = 0; first < span.rows * group_; first += kSegmentQueries) {
        const int count = std::min(kSegmentQueries, (span.rows * group_) - first);
        Bundle bundle{&span, kv_head, first, count, 0, 0};
        bundle.segments = (position(bundle, count - 1) / kSegmentTokens) + 1;
        bundles_.push_back(bundle);
      }
    }
  }
  const bool is_long = std::any_of(bundles_.begin(), bundles_.end(),
                                   [](const Bundle& bundle) { return bundle.segments > 1; });
  if (!is_long || team_.size() == 1 || std::ssize(bundles_) >= kFewBundles * team_.size()) return;
  for (int index = 0; index < std::ssize(bundles_); ++index) {
    bundles_[index].first_task = static_cast<int>(tasks_.size());
    for (int segment = 0; segment < bundles_[index].segments; ++segment) {
      tasks_.push_back({index, segment});
    }
  }
}

int Attention::position(const Bundle& bundle, int query) const {
  return bundle.span->position + ((bundle.first + query) / group_);
}

// Of a query's head, in the rows of queries and of outputs alike.
ptrdiff_t Attention::offset(const Bundle& bundle, int query) const {
  const ptrdiff_t row = bundle.span->first_row + ((bundle.first + query) / group_);
  const int head = (bundle.kv_head * group_) + ((bundle.first + query) % group_);
  return ((row * spec_.heads) + head) * spec_.head_size;
}

void Attention::store(const HostCache& cache, int layer, HostRows& queries, HostRows& keys,
                      const HostRows& values) {
  const ptrdiff_t size = spec_.head_size;
  // By head and not by row: neighbouring rows' keys share cache lines.
  team_.run(spec_.kv_heads, [&](int kv_head, int) {
    for (const Span& span : window_->spans) {
      for (int index = 0; index < span.rows; ++index) {
        const int row = span.first_row + index;
        const int at = span.position + index;
        const float* turn = &turns_[row * size];
        for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head) {
          kernels_.rotate(queries.row(row) + (head * size), turn, spec_.head_size);
        }
        float* key = keys.row(row) + (kv_head * size);
        kernels_.rotate(key, turn, spec_.head_size);
        kernels_.store(key, values.row(row) + (kv_head * size), spec_.head_size, at % kPageTokens,
                       cache.head(span.pages[at / kPageTokens], layer, kv_head));
      }
    }
  });
}

void Attention::attend(const Layer& layer, const Bundle& bundle, int segment, Partial* out) const {
  const int start = segment * kSegmentTokens;
  Segment s{.queries = {},
            .visible = {},
            .count = bundle.count,
            .head = layer.cache.head(0, layer.index, bundle.kv_head),
            .page_stride = layer.cache.page_stride(),
            .pages = &bundle.span->pages[start / kPageTokens],
            .head_size = spec_.head_size,
            .scale = spec_.scale};
  for (int query = 0; query < bundle.count; ++query) {
    s.queries[query] = layer.queries.row(0) + offset(bundle, query);
    s.visible[query] = std::clamp(position(bundle, query) + 1 - start, 0, kSegmentTokens);
  }
  kernels_.attend(s, out);
}

void Attention::merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const {
  for (int query = 0; query < bundle.count; ++query) {
    if (position(bundle, query) >= segment * kSegmentTokens) {
      kernels_.merge(into[query], next[query], spec_.head_size);
    }
  }
}

void Attention::finish(const Layer& layer, const Bundle& bundle, const Partial* merged) const {
  for (int query = 0; query < bundle.count; ++query) {
    const Partial& partial = merged[query];
    std::transform(partial.values, partial.values + spec_.head_size,
                   layer.out.row(0) + offset(bundle, query),
                   [share = 1 / partial.total](float value) { return value * share; });
  }
}

void Attention::run(const HostCache& cache, int layer, HostRows& queries, HostRows& keys,
                    const HostRows& values, HostRows& out) {
  if (cache.spec(layer) != spec_) plan(cache.spec(layer));
  store(cache, layer, queries, keys, values);
  out.resize(queries.count());
  const Layer context{cache, layer, queries, out};
  if (tasks_.empty()) {
    team_.run(static_cast<int>(bundles_.size()), [&](int index, int) {
      const Bundle& bundle = bundles_[index];
      Partial merged[kSegmentQueries];
      Partial next[kSegmentQueries];
      attend(context, bundle, 0, merged);
      for (int segment = 1; segment < bundle.segments; ++segment) {
        attend(context, bundle, segment, next);
        merge(bundle, segment, next, merged);
      }
      finish(context, bundle, merged);
    });
    return;
  }
  Partial* partials = partials_.reserve(tasks_.size() * kSegmentQueries);
  auto of_task = [&](ptrdiff_t task) { return partials + (task * kSegmentQueries); };
  team_.run(static_cast<int>(tasks_.size()), [&](int task, int) {
    attend(context, bundles_[tasks_[task].bundle], tasks_[task].segment, of_task(task));
  });
  for_rows(team_, static_cast<int>(bundles_.size()), [&](int index) {
    const Bundle& bundle = bundles_[index];
    Partial* merged = of_task(bundle.first_task);
    for (int segment = 1; segment < bundle.segments; ++segment) {
      merge(bundle, segment, of_task(bundle.first_task + segment), merged);
    }
    finish(context, bundle, merged);
  });
}

}  // namespace bellpull::cpu
