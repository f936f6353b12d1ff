#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/rows.h"
#include "runtime/team.h"

namespace bellpull::cpu {

// Calls work(row) for each row, sharing them out only when that is worth a wake-up.
template <class Work>
void for_rows(Team& team, int rows, const Work& work) {
  constexpr int kRowsPerTask = 4;
  team.run((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int) {
    const int first = task * kRowsPerTask;
    for (int row = first; row < std::min(rows, first + kRowsPerTask); ++row) work(row);
  });
}

// Shares matrix products out over a team, a strip at a time.
class Products {
 public:
  Products(const Kernels& kernels, Team& team) : kernels_(kernels), team_(team) {}

  struct Target {
    const TiledMatrix* weights;
    HostRows* out;
  };
  void multiply(const HostRows& in, std::span<const Target> targets, bool add);
  void multiply_gated(const HostRows& in, const TiledMatrix& gate, const TiledMatrix& up,
                      HostRows& out);

 private:
  // The input in the form that one matrix needs.
  struct Operand {
    const TiledMatrix* weights;
    const uint8_t* in;
    size_t row_bytes;
  };
  // Rows that are multiplied together: as many as stay in the second-level cache.
  struct Panel {
    int first;
    int rows;
  };

  void prepare(const HostRows& in, std::span<const Target> targets);
  [[nodiscard]] StripProduct product(const Operand& operand, int strip, Panel panel) const;
  template <class Work>
  void for_strips(int rows, int strips, const Work& work);

  const Kernels& kernels_;
  Team& team_;
  std::vector<Operand> operands_;
  int row_blocks_ = 0;
  int block_rows_ = 0;
  Scratch<Block> blocks_;
  Scratch<Outliers> outliers_;
};

}  // namespace bellpull::cpu
