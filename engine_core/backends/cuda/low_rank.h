#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/weights.h"

namespace bellpull::cuda {

// Works out what LoRA adapters add to a matrix's results, for the matmul kernel to add.
class LowRankRunner {
 public:
  explicit LowRankRunner(Queue& queue) : queue_(queue) {}

  void set_rows(std::span<const AdaptedRow> rows) {
    uses_.assign(rows.begin(), rows.end());
    std::ranges::sort(uses_, {},
                      [](const AdaptedRow& use) { return std::pair(use.row, use.adapter); });
    staged_uses_ = nullptr;
  }

  // Null if nothing is added. `place` is the matrix's place in its launch.
  const float* addends(const DeviceRows& in, const Matrix& weights, int place) {
    const auto& matrix = static_cast<const DeviceMatrix&>(weights);
    if (uses_.empty() || matrix.adapter_count == 0) return nullptr;
    if (staged_uses_ == nullptr) stage(in.count());
    const int outputs = matrix.view.rows;
    const LowRankArgs args{
        matrix.adapters,
        staged_uses_,
        staged_first_uses_,
        in.view(),
        queue_.reserve<float>(products_, uses_.size() * matrix.most_rank),
        queue_.reserve<float>(addends_.at(place), static_cast<size_t>(in.count()) * outputs),
        matrix.adapter_count,
        matrix.most_rank,
        outputs,
        0};
    queue_.launch(kShrink, dim3(padded_uses(), ceil_div(matrix.most_rank, kWarps)), kThreads, args);
    queue_.launch(kExpand, grid_for(in.count(), outputs), kThreads, args);
    return args.addends;
  }

 private:
  [[nodiscard]] int padded_uses() const { return padded(static_cast<int>(uses_.size())); }

  void stage(int rows) {
    std::vector<int> first_uses(padded(rows) + 1);
    for (const AdaptedRow& use : uses_) ++first_uses[use.row + 1];
    std::partial_sum(first_uses.begin(), first_uses.end(), first_uses.begin());
    std::vector<AdaptedRow> all = uses_;
    all.resize(padded_uses(), {std::numeric_limits<int>::max(), 0, 0});  // which no matrix has
    staged_uses_ = queue_.stage(all);
    staged_first_uses_ = queue_.stage(first_uses);
  }

  Queue& queue_;
  std::vector<AdaptedRow> uses_;  // by row, and then by adapter
  const AdaptedRow* staged_uses_ = nullptr;
  const int* staged_first_uses_ = nullptr;
  Buffer products_;
  std::array<Buffer, kMaxMatmuls> addends_;
};

}  // namespace bellpull::cuda
