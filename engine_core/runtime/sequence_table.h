#pragma once

#include <array>
#include <future>
#include <unordered_map>
#include <vector>

#include "model/window.h"
#include "runtime/stage.h"

namespace bellpull {

// What one stage remembers of each sequence. Only the windows that the stage receives change it.
//
// The kernels trust a window, so this is also where a window is checked.
class SequenceTable {
 public:
  SequenceTable(const WindowLimits& limits, bool is_last_stage);

  // Removes, adds and edits sequences. A bad change fails the window, but the others are still
  // made, since they are sent only once and may belong to sequences that go on.
  void apply_changes(Window& window);
  // Points the window's spans and outputs at their sequences, and waits for its kSampled tokens.
  // Throws if the window is malformed.
  void bind(Window& window);
  // For the first stage, whether or not the window failed: notes which tokens it is to sample.
  void expect_samples(Window& window);

 private:
  struct PendingSample {
    int position = -1;
    size_t output = 0;
    std::shared_future<SampledTokens> window;
  };

  struct Sequence {
    std::array<std::vector<int>, kPools> tables;
    int pages_before_gap = 0;  // the index of the first -1 among its pages, or their count
    std::vector<AdapterUse> adapters;
    std::vector<Grid> grids;
    PendingSample latest;  // on the first stage
    NewSequence given;     // if the stage keeps histories; its `tokens` grow into one
  };

  Sequence& find(SequenceId id);
  void apply(const TableEdit& edit);
  void bind_tables(Span& span);
  static void bind_scratch_pages(Span& span, std::span<const int>& unused);
  void await_sampled(const Span& span, Window& window);
  void record_tokens(const Span& span, const Window& window);
  void bind_outputs(Window& window);
  [[nodiscard]] int size_of(Pool pool) const;

  WindowLimits limits_;
  bool is_last_stage_;
  bool keeps_histories_;
  std::vector<int> scratch_pages_;  // of an encoder: all of the pool, which every window uses anew
  std::unordered_map<SequenceId, Sequence> sequences_;
};

}  // namespace bellpull
