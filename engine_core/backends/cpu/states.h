#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/row_kernels.h"
#include "backends/cpu/rows.h"
#include "runtime/team.h"

namespace bellpull::cpu {

// What recurrent layers remember, as [state][layer], and the work of advancing it.
class HostStates final : public States {
 public:
  HostStates(const RowKernels& kernels, Team& team, std::span<const RecurrentSpec> layers,
             int count);

  void copy(int from, int to);
  void advance(const Window& window, int layer, HostRows& in, const HostRows& a, const HostRows& b,
               HostRows& out);

 private:
  // The convolution's last rows, and then each value head's matrix.
  [[nodiscard]] float* of(int state, int layer) const;
  void convolve(const Span& span, int layer, int head, HostRows& in) const;

  const RowKernels& kernels_;
  Team& team_;
  std::vector<RecurrentSpec> layers_;
  std::vector<ptrdiff_t> offsets_;  // of each layer, and then of the next state
  std::unique_ptr<Mapping> memory_;
};

}  // namespace bellpull::cpu
