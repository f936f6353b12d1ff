#include "backends/cpu/attention_plan.h"

#include <algorithm>
#include <utility>

namespace bellpull::cpu {
namespace {

// With fewer tasks for each thread than this, the work would be uneven.
constexpr int kFewTasks = 8;
constexpr size_t kManyPartialBytes = 16U << 20U;

}  // namespace

Positions AttentionPlan::seen(const Bundle& bundle, int query) const {
  const Span& span = *bundle.span;
  const int own = span.position + ((bundle.first + query) / gqa_ratio_);
  const int first = kv_.sliding_window > 0 ? std::max(0, own + 1 - kv_.sliding_window) : 0;
  if (!spec_.causal) return {first, span.position + span.rows};
  return {first, spec_.sees_whole_grids ? end_of_grid(span.grids, own) : own + 1};
}

std::span<const int> AttentionPlan::pages(Visit visit) const {
  const Bundle& bundle = bundles_[visit.bundle];
  const int start = visit.segment * kSegmentTokens;
  const int first = std::max(start, seen(bundle, 0).first) / kPageTokens;
  const int last = std::min(start + kSegmentTokens, seen(bundle, bundle.count - 1).end) - 1;
  return pages(*bundle.span).subspan(first, (last / kPageTokens) + 1 - first);
}

int AttentionPlan::first_page(const Span& span) const {
  return pages(span)[seen({&span, 0, 1}, 0).first / kPageTokens];
}

void AttentionPlan::make_bundles(const Window& window) {
  std::vector<const Span*> spans;
  spans.reserve(window.spans.size());
  for (const Span& span : window.spans) spans.push_back(&span);
  std::ranges::sort(spans, {},
                    [&](const Span* span) { return std::pair(first_page(*span), span); });
  bundles_.clear();
  partials_ = 0;
  for (const Span* span : spans) {
    const int queries = std::clamp(dense_ - span->position, 0, span->rows) * gqa_ratio_;
    for (int first = 0; first < queries; first += kSegmentQueries) {
      Bundle bundle{span, first, std::min(kSegmentQueries, queries - first)};
      bundle.first_segment = seen(bundle, 0).first / kSegmentTokens;
      bundle.end_segment = ((seen(bundle, bundle.count - 1).end - 1) / kSegmentTokens) + 1;
      bundle.first_partial = partials_;
      partials_ += static_cast<size_t>(bundle.end_segment - bundle.first_segment) * bundle.count;
      bundles_.push_back(bundle);
    }
  }
}

// Cohorts are made smaller where that gives `enough` of them, if they are a prompt's or have many
// queries. Splitting their contexts instead would keep a partial result for each in each segment.
std::vector<int> AttentionPlan::cohort_ends(int enough) const {
  const auto count = static_cast<int>(bundles_.size());
  const int small = std::clamp(count * kv_.kv_heads / enough, 1, kCohortBundles);
  const bool has_many = partials_ * kv_.kv_heads * sizeof(Partial) > kManyPartialBytes;
  const int most = has_many ? small : kCohortBundles;
  std::vector<int> ends;
  int first = 0;
  int of_span = 0;
  for (int at = 0; at < count; ++at) {
    const Span* span = bundles_[at].span;
    const Span* next = at + 1 < count ? bundles_[at + 1].span : nullptr;
    of_span = next == span ? of_span + 1 : 0;
    if (next != nullptr && at + 1 - first < most && of_span < small &&
        first_page(*next) == first_page(*span))
      continue;
    ends.push_back(first = at + 1);
    of_span = 0;
  }
  return ends;
}

void AttentionPlan::add_cohort(int first, int end) {
  const auto cohort = std::span(bundles_).subspan(first, end - first);
  const int first_segment = std::ranges::min(cohort, {}, &Bundle::first_segment).first_segment;
  const int end_segment = std::ranges::max(cohort, {}, &Bundle::end_segment).end_segment;
  for (int segment = first_segment; segment < end_segment; ++segment) {
    for (int at = first; at < end; ++at) {
      if (bundles_[at].first_segment <= segment && segment < bundles_[at].end_segment)
        visits_.push_back({at, segment});
    }
    const bool ends_task = splits_contexts_ || segment + 1 == end_segment;
    if (ends_task && visits_.size() > first_visits_.back()) first_visits_.push_back(visits_.size());
  }
}

void AttentionPlan::make(const Window& window, int threads) {
  make_bundles(window);
  const int enough = threads == 1 ? 1 : kFewTasks * threads;
  const std::vector<int> ends = cohort_ends(enough);
  auto is_long = [](const Bundle& bundle) { return bundle.end_segment > bundle.first_segment + 1; };
  splits_contexts_ =
      std::ssize(ends) * kv_.kv_heads < enough && std::ranges::any_of(bundles_, is_long);
  visits_.clear();
  first_visits_.assign(1, 0);
  for (int first = 0; const int end : ends) add_cohort(std::exchange(first, end), end);
}

}  // namespace bellpull::cpu
