#pragma once

#include <algorithm>
#include <optional>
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
  const int each = std::clamp(rows / team.size(), 1, 4);
  team.run((rows + each - 1) / each, [&](int task, int) {
    for (int row = task * each; row < std::min(rows, (task + 1) * each); ++row) work(row);
  });
}

// Shares matrix products out over a team, a strip at a time.
class Products {
 public:
  Products(const Kernels& kernels, Team& team) : kernels_(kernels), team_(team) {}

  // Rows [first, first + rows) of the input, into the same rows of `out`.
  struct Job {
    const TiledMatrix* weights;
    const TiledMatrix* up;  // if not null, out = activation(in * weights, in * up)
    HostRows* out;
    int first;
    int rows;
    // If not null, they are added to the products, and padded to whole tiles.
    const float* bias = nullptr;
    const float* up_bias = nullptr;
    Gating gating{};
  };
  // With `picks`, the input's row i is row picks[i] of `in`. A row is quantised once, however often
  // it is picked.
  void run(const HostRows& in, std::span<const Job> jobs, bool add,
           std::span<const int> picks = {});

 private:
  // Some rows of the input, quantised for one layout.
  struct Operand {
    Layout layout;
    int first;
    int rows;
    size_t first_row;  // in `blocks_` and `outliers_`
  };
  // A job's rows that are multiplied together: as many as stay in the second-level cache.
  struct Panel {
    Job job;
    int operands[2];  // for `weights` and `up`; -1 where the input's floats are used
    int first_task;
    int block_rows;
  };

  struct RowUse {
    int source;  // in `in`
    Layout layout;
    int stride;  // of its Blocks
    size_t at;   // in `outliers_`
    size_t first_block;
  };

  void cut(const HostRows& in, const Job& job);
  int operand_for(const TiledMatrix* weights, const Job& job);
  const HostRows& gather(const HostRows& in, std::span<const int> picks);
  void list_uses(int tiles, std::span<const int> picks);
  void quantize(const HostRows& in, std::span<const int> picks);
  [[nodiscard]] int block_rows(int rows) const;
  [[nodiscard]] StripProduct product(const HostRows& in, const Panel& panel, bool of_up,
                                     int strip) const;
  [[nodiscard]] const Panel& panel_of(int task) const;
  [[nodiscard]] const uint8_t* strip_after(int task, int member) const;
  void run_task(const HostRows& in, int task, int member, bool add) const;

  const Kernels& kernels_;
  Team& team_;
  std::vector<Panel> panels_;
  std::vector<Operand> operands_;
  std::vector<RowUse> uses_;
  std::vector<int> first_uses_;  // where each row and layout begins in `uses_`, and then its end
  std::optional<HostRows> gathered_;
  size_t operand_rows_ = 0;
  int tasks_ = 0;
  Scratch<Block> blocks_;
  Scratch<Outliers> outliers_;
};

}  // namespace bellpull::cpu
