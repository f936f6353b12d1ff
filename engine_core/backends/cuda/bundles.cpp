#include "backends/cuda/bundles.h"

#include <algorithm>
#include <functional>

namespace bellpull::cuda {
namespace {

// More than a draft has. Fewer rows would leave most of the GPU idle during a long context.
constexpr int kFewestPromptRows = 40;
constexpr size_t kMaxPartialFloats = 8U << 20U;

void add_bundles(const Spans& spans, const SpanView& span, const AttentionKind& kind, int queries,
                 std::vector<Bundle>& to) {
  auto seen = [&](int query) {
    return seen_by(spans.all_places[query / kind.group], kind.sliding_window, kind.reach);
  };
  const int end = (span.first_row + span.rows) * kind.group;
  for (int first = span.first_row * kind.group; first < end; first += queries) {
    const int count = std::min(queries, end - first);
    const Positions all{seen(first).first, seen(first + count - 1).end};
    to.push_back({span.first_page, first, count, -1, all, all});
  }
}

// Cuts long contexts into parts, of which the GPU takes about all at once.
void share_out(const std::vector<Bundle>& whole, const AttentionKind& kind, int multiprocessors,
               Bundles& made) {
  constexpr int kCostOfMerging = 1;  // in segments
  int segments = 0;
  for (const Bundle& bundle : whole) segments += segments_of(bundle);
  const int share = ceil_div(segments, std::max(1, 2 * multiprocessors / kind.kv_heads));
  const size_t query_floats = size_t{1} * kind.kv_heads * (kind.value_size + 2);
  int partials = 0;
  for (Bundle bundle : whole) {
    const int count = segments_of(bundle);
    const int more = count * bundle.count;
    if (count <= share + kCostOfMerging || (partials + more) * query_floats > kMaxPartialFloats) {
      made.few.push_back(bundle);
      continue;
    }
    bundle.first_partial = std::exchange(partials, partials + more);
    made.merged.push_back(bundle);
    made.most_merged_queries = std::max(made.most_merged_queries, bundle.count);
    for (int part = 0; part < count; part += share) {
      const int start = (first_segment(bundle) + part) * kSegmentTokens;
      bundle.own = {std::max(start, bundle.seen.first),
                    std::min(start + (share * kSegmentTokens), bundle.seen.end)};
      made.few.push_back(bundle);
    }
  }
  made.partial_floats = partials * query_floats;
}

void pad(std::vector<Bundle>& bundles) {
  if (!bundles.empty()) bundles.resize(padded(static_cast<int>(bundles.size())));
}

}  // namespace

Bundles make_bundles(const Spans& spans, const AttentionKind& kind, int multiprocessors) {
  Bundles made;
  std::vector<Bundle> whole;
  for (const SpanView& span : spans.all) {
    if (kind.has_prompt_kernel && span.rows >= kFewestPromptRows) {
      add_bundles(spans, span, kind, kPromptQueries, made.prompts);
    } else {
      add_bundles(spans, span, kind, kBundleQueries, whole);
    }
  }
  std::ranges::sort(made.prompts, std::greater(), segments_of);
  share_out(whole, kind, multiprocessors, made);
  pad(made.few);
  pad(made.merged);
  return made;
}

}  // namespace bellpull::cuda
