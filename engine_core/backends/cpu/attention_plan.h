// How a window's attention is cut into tasks. It is the same for each KV head.
//
// A context is always cut into segments at multiples of kSegmentTokens, which are merged in order.
// So the plan decides only who computes what and when, and no bit depends on it.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/sequence_kernels.h"
#include "model/spec.h"
#include "model/window.h"

namespace bellpull::cpu {

class AttentionPlan {
 public:
  // Queries that read the same pages take each segment one after another, while it is in the
  // processor's cache: the rows of a prompt, and replies that share a prefix. This many bundles of
  // them make a cohort.
  static constexpr int kCohortBundles = 8;

  // Queries of one span that share a KV head, numbered row by row and then head by head.
  struct Bundle {
    const Span* span;
    int first;
    int count;
    int first_segment = 0;
    int end_segment = 0;
    size_t first_partial = 0;  // of one KV head's, which are [bundle][segment][query]
  };
  struct Visit {
    int bundle;
    int segment;
  };

  // Rows from position `dense_positions` on are left out.
  AttentionPlan(const KvShape& kv, const AttentionSpec& spec, int dense_positions)
      : kv_(kv), spec_(spec), gqa_ratio_(spec.heads / kv.kv_heads), dense_(dense_positions) {}

  void make(const Window& window, int threads);

  [[nodiscard]] int dense_positions() const { return dense_; }
  [[nodiscard]] std::span<const Bundle> bundles() const { return bundles_; }
  [[nodiscard]] int tasks() const { return static_cast<int>(first_visits_.size()) - 1; }
  [[nodiscard]] std::span<const Visit> visits(int task) const {
    return {visits_.data() + first_visits_[task], visits_.data() + first_visits_[task + 1]};
  }
  // Whether a task is one segment of a cohort, and not all of them.
  [[nodiscard]] bool splits_contexts() const { return splits_contexts_; }
  [[nodiscard]] size_t partials() const { return partials_; }

  [[nodiscard]] std::span<const int> pages(const Span& span) const {
    return kv_.sliding_window > 0 ? span.sliding_pages : span.pages;
  }
  [[nodiscard]] Positions seen(const Bundle& bundle, int query) const;
  // The pages that a visit reads.
  [[nodiscard]] std::span<const int> pages(Visit visit) const;

 private:
  void make_bundles(const Window& window);
  [[nodiscard]] int first_page(const Span& span) const;
  [[nodiscard]] std::vector<int> cohort_ends(int enough) const;
  void add_cohort(int first, int end);

  KvShape kv_;
  const AttentionSpec& spec_;
  int gqa_ratio_;
  int dense_;
  std::vector<Bundle> bundles_;
  std::vector<Visit> visits_;
  std::vector<size_t> first_visits_;  // of each task, and then their end
  size_t partials_ = 0;
  bool splits_contexts_ = false;
};

}  // namespace bellpull::cpu
