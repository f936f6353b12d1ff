#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/rows.h"

namespace bellpull::cpu {

// Adds LoRA adapters' terms to matmuls. It has no jobs of its own: A x is worked out while the rows
// are being quantised, and each strip's share of B follows that strip's matmul.
class LowRankRunner {
 public:
  explicit LowRankRunner(const Kernels& kernels) : kernels_(kernels) {}

  void set_rows(std::span<const AdaptedRow> rows) { rows_.assign(rows.begin(), rows.end()); }

  // For each matmul: `begin`, `add` for each matrix, `shrink` for each task, and then the strips.
  void begin();
  void add(const TiledMatrix& weights);
  [[nodiscard]] int tasks() const { return static_cast<int>(tasks_.size()); }
  void shrink(const HostRows& in, int task);
  void prefetch(const TiledMatrix& weights, int strip) const;
  // The strip's results in `p` are those of the input's rows from `first_row` on.
  void expand(const TiledMatrix& weights, int strip, int first_row, const StripMatmul& p) const;

 private:
  // One adapter of one matrix, and the rows that have it.
  struct Term {
    const TiledMatrix* weights;
    const HostLowRank* low_rank;
    std::span<const AdaptedRow> rows;
    size_t first_product;
  };
  struct Task {
    size_t term;
    size_t first;  // among the term's rows
  };

  const Kernels& kernels_;
  std::vector<AdaptedRow> rows_;
  std::vector<Term> terms_;
  std::vector<Task> tasks_;
  size_t product_count_ = 0;
  Scratch<float> products_;  // A x, as [term][row][rank]
};

}  // namespace bellpull::cpu
