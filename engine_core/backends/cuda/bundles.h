// Divides a window's attention among blocks. No choice here changes any bit of the result.
#pragma once

#include <vector>

#include "backends/cuda/spans.h"

namespace bellpull::cuda {

// What the layers that can share their bundles have in common.
struct AttentionKind {
  int group;
  int kv_heads;
  int value_size;
  int sliding_window;
  int reach;
  bool has_prompt_kernel;

  auto operator<=>(const AttentionKind&) const = default;
};

// Lists that end up in graphs are padded with empty bundles, so that their lengths seldom change.
struct Bundles {
  std::vector<Bundle> prompts;  // for a PromptAttention, the longest first
  std::vector<Bundle> few;      // for kAttend
  std::vector<Bundle> merged;   // for kMerge
  int most_merged_queries = 0;
  size_t partial_floats = 0;
};

Bundles make_bundles(const Spans& spans, const AttentionKind& kind, int multiprocessors);

}  // namespace bellpull::cuda
