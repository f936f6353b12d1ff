#pragma once

#include <vector>

#include "backends/cpu/cache.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/rows.h"
#include "runtime/team.h"

namespace bellpull::cpu {

// Shares a window's attention out over a team.
//
// A context is always cut at multiples of kSegmentTokens and its segments are merged in order,
// whether one thread takes them all or several share them.
class Attention {
 public:
  Attention(const Kernels& kernels, Team& team) : kernels_(kernels), team_(team) {}

  void begin(const Window& window);
  void run(const HostCache& cache, int layer, HostRows& queries, HostRows& keys,
           const HostRows& values, HostRows& out);

 private:
  // Queries of one span that share a KV head, numbered row by row and then head by head.
  struct Bundle {
    const Span* span;
    int kv_head;
    int first;
    int count;
    int segments;
    int first_task;
  };
  struct Task {
    int bundle;
    int segment;
  };
  struct Layer {
    const HostCache& cache;
    int index;
    const HostRows& queries;
    HostRows& out;
  };

  void plan(const AttentionSpec& spec);
  void store(const HostCache& cache, int layer, HostRows& queries, HostRows& keys,
             const HostRows& values);
  [[nodiscard]] int position(const Bundle& bundle, int query) const;
  [[nodiscard]] ptrdiff_t offset(const Bundle& bundle, int query) const;
  void attend(const Layer& layer, const Bundle& bundle, int segment, Partial* out) const;
  void merge(const Bundle& bundle, int segment, const Partial* next, Partial* into) const;
  void finish(const Layer& layer, const Bundle& bundle, const Partial* merged) const;

  const Kernels& kernels_;
  Team& team_;
  const Window* window_ = nullptr;
  AttentionSpec spec_;  // what the plan below was made for
  int group_ = 0;       // query heads per KV head
  std::vector<float> turns_;
  std::vector<Bundle> bundles_;
  std::vector<Task> tasks_;  // empty unless segments are shared out
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
