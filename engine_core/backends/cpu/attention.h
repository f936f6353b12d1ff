#pragma once

#include <vector>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/rows.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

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

  Attention(const RowKernels& kernels, ThreadPool& thread_pool, const KvShape& kv,
            const AttentionSpec& spec);

  [[nodiscard]] bool fits(const KvShape& kv, const AttentionSpec& spec) const;
  void begin(const Window& window);
  void run(const Layer& layer, HostRows* keys, const HostRows* values);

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

  void make_rope_table();
  void plan();
  void rope_and_store(const Layer& layer, HostRows* keys, const HostRows* values);
  [[nodiscard]] std::span<const int> pages(const Span& span) const;
  [[nodiscard]] Positions seen(const Bundle& bundle, int query) const;
  [[nodiscard]] int head(const Bundle& bundle, int query) const;
  [[nodiscard]] float* place(HostRows& rows, const Bundle& bundle, int query) const;
  void attend(const Layer& layer, const Bundle& bundle, int segment, Partial* out) const;
  void merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const;
  void finish(const Layer& layer, const Bundle& bundle, const Partial* merged) const;

  const RowKernels& kernels_;
  ThreadPool& thread_pool_;
  KvShape kv_;
  const AttentionSpec& spec_;  // of the first such layer
  int group_;                  // query heads per KV head
  const Window* window_ = nullptr;
  std::vector<float> rope_table_;
  std::vector<Bundle> bundles_;  // empty until the window is planned
  std::vector<Task> tasks_;      // empty unless segments are shared out
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
