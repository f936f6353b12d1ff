#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/row_kernels.h"
#include "backends/cpu/rows.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// The states of the Gated DeltaNet layers, as [state][layer], and the work of advancing them.
class HostStates final : public States {
 public:
  HostStates(const RowKernels& kernels, ThreadPool& thread_pool,
             std::span<const GatedDeltaNetSpec> layers, int count);

  void copy(int from, int to);
  void advance(const Window& window, int layer, HostRows& in, const HostRows& a, const HostRows& b,
               HostRows& out);

 private:
  // A layer's state is the convolution's last input rows, and then each value head's matrix.
  [[nodiscard]] float* of(int state, int layer) const;
  void conv1d(const Span& span, int layer, int head, HostRows& in) const;

  const RowKernels& kernels_;
  ThreadPool& thread_pool_;
  std::vector<GatedDeltaNetSpec> layers_;
  std::vector<ptrdiff_t> offsets_;  // of each layer, and then of the next state
  std::unique_ptr<Mapping> memory_;
};

}  // namespace bellpull::cpu
