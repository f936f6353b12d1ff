#include "backends/cpu/sparse_attention.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace bellpull::cpu {
namespace {

constexpr size_t kRowsTogether = 16;  // bounds the scores and the partial results held at once
constexpr int kScoredPages = 256;     // in one task
constexpr int kSegmentPages = kSegmentTokens / kPageTokens;

}  // namespace

void SparseAttention::store(const AttentionLayer& layer, const Indexer& indexer,
                            const Window& window, HostRows& queries, const HostRows& keys) const {
  const auto pairs = static_cast<int>(layer.spec.rope_frequencies.size());
  thread_pool_.run(static_cast<int>(window.spans.size()), [&](int index, int) {
    const Span& span = window.spans[index];
    std::array<float, kMaxHeadSize> cos_sin{};
    for (int at = span.position; at < span.position + span.rows; ++at) {
      const int row = span.first_row + at - span.position;
      rope_angles(layer.spec, span, at, cos_sin.data());
      for (ptrdiff_t head = 0; head < indexer.heads; ++head)
        kernels_.rope(queries.row(row) + (head * kv_.index_size), cos_sin.data(), pairs);
      if ((at + 1) % kv_.index_group == 0)
        rope_angles(layer.spec, span, at + 1 - kv_.index_group, cos_sin.data());
      kernels_.store_index({.key = keys.row(row),
                            .page = layer.cache.index(span.pages[at / kPageTokens], layer.index),
                            .token = at % kPageTokens,
                            .size = kv_.index_size,
                            .group = kv_.index_group,
                            .norm = indexer.key_norm.data(),
                            .epsilon = indexer.epsilon,
                            .cos_sin = cos_sin.data(),
                            .pairs = pairs});
    }
  });
}

void SparseAttention::attend(const AttentionLayer& layer, const Indexer& indexer,
                             const Window& window, const HostRows& queries) {
  std::vector<Row> rows;
  auto flush = [&] {
    if (rows.empty()) return;
    score(layer, indexer, queries, rows);
    thread_pool_.run(static_cast<int>(rows.size()),
                     [&](int at, int) { choose(indexer, rows[at]); });
    attend_rows(layer, indexer, rows);
    rows.clear();
  };
  for (const Span& span : window.spans) {
    for (int at = std::max(0, dense_positions(kv_, indexer) - span.position); at < span.rows;
         ++at) {
      rows.push_back({&span, span.first_row + at, span.position + at + 1});
      if (rows.size() == kRowsTogether) flush();
    }
  }
  flush();
}

void SparseAttention::score(const AttentionLayer& layer, const Indexer& indexer,
                            const HostRows& queries, std::span<Row> rows) const {
  const int page_groups = kPageTokens / kv_.index_group;
  std::vector<std::pair<int, Row*>> tasks;  // a first page, and a row
  for (Row& row : rows) {
    row.scores.resize(row.end / kv_.index_group);
    for (int page = 0; page * page_groups < std::ssize(row.scores); page += kScoredPages)
      tasks.emplace_back(page, &row);
  }
  std::ranges::sort(tasks);  // so that the rows of a prompt find the keys in the caches
  thread_pool_.run(static_cast<int>(tasks.size()), [&](int task, int) {
    const auto [page, row] = tasks[task];
    const int first = page * page_groups;
    kernels_.score_index({.queries = queries.row(row->row),
                          .heads = indexer.heads,
                          .size = kv_.index_size,
                          .group = kv_.index_group,
                          .index = layer.cache.index(0, layer.index),
                          .page_stride = layer.cache.page_stride(layer.index),
                          .pages = &row->span->pages[page],
                          .count = std::min(kScoredPages * page_groups,
                                            static_cast<int>(row->scores.size()) - first),
                          .scores = &row->scores[first]});
  });
}

void SparseAttention::choose(const Indexer& indexer, Row& row) const {
  std::vector<int>& groups = row.groups;
  groups.resize(row.scores.size());
  std::iota(groups.begin(), groups.end(), 0);
  std::ranges::nth_element(groups, groups.begin() + indexer.groups, {},
                           [&](int group) { return std::pair(-row.scores[group], group); });
  groups.resize(indexer.groups);
  std::ranges::sort(groups);
  row.seen = (indexer.groups * kv_.index_group) + (row.end % kv_.index_group);
  if (row.end % kv_.index_group > 0) groups.push_back(row.end / kv_.index_group);
}

void SparseAttention::attend_segment(const AttentionLayer& layer, const Row& row, int kv_head,
                                     int segment, int worker, Partial* out) {
  const bool quantized = layer.cache.quantized();
  const ptrdiff_t page_bytes = head_bytes(kv_.head_size, 0, quantized);
  std::vector<uint8_t>& pages = segments_[worker];
  pages.resize(kSegmentPages * page_bytes);
  const int count = std::min(kSegmentTokens, row.seen - (segment * kSegmentTokens));
  for (int to = 0; to < count; to += kv_.index_group) {
    const int from =
        row.groups[((segment * kSegmentTokens) + to) / kv_.index_group] * kv_.index_group;
    kernels_.copy_group(
        {.from = layer.cache.head(row.span->pages[from / kPageTokens], layer.index, kv_head),
         .from_token = from % kPageTokens,
         .to = &pages[to / kPageTokens * page_bytes],
         .to_token = to % kPageTokens,
         .tokens = kv_.index_group,
         .head_size = kv_.head_size,
         .quantized = quantized});
  }
  std::array<int, kSegmentPages> in_order{};
  std::iota(in_order.begin(), in_order.end(), 0);
  const int heads = layer.spec.heads / kv_.kv_heads;
  for (int first = 0; first < heads; first += kSegmentQueries) {
    Segment s{.queries = {},
              .first = {},
              .end = {},
              .count = std::min(kSegmentQueries, heads - first),
              .head = pages.data(),
              .page_stride = page_bytes,
              .pages = in_order.data(),
              .next = {},
              .head_size = kv_.head_size,
              .latent = 0,
              .scale = layer.spec.scale,
              .quantized = quantized};
    for (int query = 0; query < s.count; ++query) {
      s.queries[query] = layer.queries.row(row.row) +
                         (ptrdiff_t{(kv_head * heads) + first + query} * kv_.head_size);
      s.end[query] = count;
    }
    kernels_.attend(s, out + first);
  }
}

void SparseAttention::attend_rows(const AttentionLayer& layer, const Indexer& indexer,
                                  std::span<const Row> rows) {
  const int heads = layer.spec.heads;
  const int segments = (dense_positions(kv_, indexer) + kSegmentTokens - 1) / kSegmentTokens;
  const auto count = static_cast<int>(rows.size());
  Partial* partials = partials_.reserve(rows.size() * segments * heads);
  auto of = [&](ptrdiff_t row, int segment, int head) {
    return partials + (((row * segments) + segment) * heads) + head;
  };
  thread_pool_.run(count * kv_.kv_heads * segments, [&](int task, int worker) {
    const int row = task % count;
    const int kv_head = task / count % kv_.kv_heads;
    const int segment = task / count / kv_.kv_heads;
    if (segment * kSegmentTokens < rows[row].seen)
      attend_segment(layer, rows[row], kv_head, segment, worker,
                     of(row, segment, kv_head * (heads / kv_.kv_heads)));
  });
  for_rows(thread_pool_, count * heads, [&](int task) {
    const Row& row = rows[task / heads];
    Partial& merged = *of(task / heads, 0, task % heads);
    for (int segment = 1; segment * kSegmentTokens < row.seen; ++segment)
      kernels_.merge(merged, *of(task / heads, segment, task % heads), kv_.head_size);
    std::transform(merged.values, merged.values + kv_.head_size,
                   layer.out.row(row.row) + (ptrdiff_t{task % heads} * kv_.head_size),
                   [share = 1 / merged.total](float value) { return value * share; });
  });
}

}  // namespace bellpull::cpu
