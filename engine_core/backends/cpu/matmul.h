#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/low_rank.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/strip_device.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// Calls work(row) for each row, in tasks of up to four rows.
template <class Work>
void for_rows(ThreadPool& thread_pool, int rows, const Work& work) {
  const int each = std::clamp(rows / thread_pool.size(), 1, 4);
  thread_pool.run((rows + each - 1) / each, [&](int task, int) {
    for (int row = task * each; row < std::min(rows, (task + 1) * each); ++row) work(row);
  });
}

// Rows [first, first + rows) of the input, into the same rows of `out`.
struct MatmulJob {
  const TiledMatrix* weights;
  HostRows* out;
  int first;
  int rows;
  const TiledMatrix* up = nullptr;  // if not null, out = activation(in * weights, in * up)
  Gating gating{};
};

// Runs matmuls on a thread pool. It quantises the input rows, and then makes a task of each strip
// of 32 weight rows (see layout.h), or of a few, for each panel of input rows.
class MatmulRunner {
 public:
  // `device` multiplies the matrices that it holds, while the threads do the others.
  MatmulRunner(const Kernels& kernels, ThreadPool& thread_pool, StripDevice* device = nullptr)
      : kernels_(kernels), thread_pool_(thread_pool), device_(device), low_rank_(kernels) {}

  [[nodiscard]] const Kernels& kernels() const { return kernels_; }
  void set_adapters(std::span<const AdaptedRow> rows) { low_rank_.set_rows(rows); }

  // With `picks`, the input's row i is row picks[i] of `in`. A row is quantised once, however often
  // it is picked.
  void run(const HostRows& in, std::span<const MatmulJob> jobs, bool add,
           std::span<const int> picks = {});

 private:
  // Some rows of the input, quantised for one type.
  struct Operand {
    TensorType type;
    int first;
    int rows;
    size_t first_row;  // in `blocks_` and `outliers_`
  };
  // A job's rows that are multiplied together: as many as stay in the second-level cache.
  struct Panel {
    MatmulJob job;
    int operands[2];  // for `weights` and `up`; -1 where the input's floats are used
    int first_task;
    int block_rows;
    // With few rows, a task streams several strips, which lie `tasks` apart. Each then follows
    // the one that the task before took.
    bool streams;
    int tasks;
    size_t device_results[2];  // where those of `weights` and `up` begin, as [strip][row][32]
  };

  // One place where a quantised row is needed. MoE layers need a row once for each of its experts.
  struct RowUse {
    int source;  // in `in`
    TensorType type;
    int stride;  // between its ActivationBlocks
    size_t at;   // in `outliers_`
    size_t first_block;
  };

  void cut(const HostRows& in, const MatmulJob& job);
  void share_strips(Panel& panel, int all_strips) const;
  int operand_for(const TiledMatrix* weights, const MatmulJob& job);
  const HostRows& gather(const HostRows& in, std::span<const int> picks);
  void list_uses(int tiles, std::span<const int> picks);
  void quantize_row(const HostRows& in, int index) const;
  void prepare_rows(const HostRows& in, std::span<const int> picks);
  void start_device(const HostRows& in);
  // Adds the bias, and the adapters' share.
  void finish_strip(const StripMatmul& p, const TiledMatrix& weights, int strip,
                    int first_row) const;
  void run_strip(StripMatmul p, const TiledMatrix& weights, int strip, int first_row) const;
  [[nodiscard]] StripMatmul operands(const HostRows& in, const Panel& panel, bool of_up,
                                     int strip) const;
  [[nodiscard]] const Panel& panel_of(int task) const;
  [[nodiscard]] const uint8_t* strip_after(int task, int worker) const;
  void run_streams(const HostRows& in, const Panel& panel, int first_strip, bool add) const;
  void run_task(const HostRows& in, int task, int worker, bool add) const;

  const Kernels& kernels_;
  ThreadPool& thread_pool_;
  StripDevice* device_;
  const float* device_results_ = nullptr;
  LowRankRunner low_rank_;
  std::vector<Panel> panels_;
  std::vector<Operand> operands_;
  std::vector<RowUse> uses_;
  std::vector<int> first_uses_;  // where each row and type begins in `uses_`, and then its end
  std::optional<HostRows> gathered_;
  size_t operand_rows_ = 0;
  int tasks_ = 0;
  int host_tasks_ = 0;  // the first ones
  Scratch<ActivationBlock> blocks_;
  Scratch<Outliers> outliers_;
};

}  // namespace bellpull::cpu
