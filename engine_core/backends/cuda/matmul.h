// Builds one launch of the matmul kernel, for up to kMaxMatmuls matrices that share an input.
#pragma once

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

class MatmulLaunch {
 public:
  MatmulLaunch(const DeviceRows& in, bool add) {
    args_.in = in.view();
    args_.rows = in.count();
    args_.pairs_per_row = 1;
    args_.add = add ? 1 : 0;
  }

  // Makes the one matrix that is then pushed a gate projection, with `up` beside it.
  void gate(const MatrixView& up, const Gating& gating, const float* addends = nullptr) {
    args_.weights[1] = up;
    args_.addends[1] = addends;
    args_.gated = 1;
    args_.gating = view_of(gating);
  }

  // Each batch then takes its matrices from `experts`, and `push` only gives their shape.
  void route(const Batch* batches, const int* pairs, const MatrixView* experts, int pairs_per_row) {
    args_.batches = batches;
    args_.pairs = pairs;
    args_.experts = experts;
    args_.pairs_per_row = pairs_per_row;
  }

  void push(const MatrixView& weights, const RowsView& out, const float* addends = nullptr) {
    const int matrices = 1 + args_.gated;
    const int slices = slices_for(weights, matrices);
    blocks_ += ceil_div(strips_of(weights), kWarps / (slices * matrices));
    args_.weights[count_] = weights;
    args_.outs[count_] = out;
    args_.addends[count_] = addends;
    args_.slices[count_] = slices;
    args_.ends[count_++] = blocks_;
  }

  void launch(Queue& queue, int row_blocks) const {
    queue.launch(kMatmul, dim3(row_blocks, blocks_), kThreads, args_);
  }

 private:
  // How many warps split a strip's columns. That decides the order of the sums, so it depends on
  // the matrix's shape alone: enough for one row to fill the largest GPUs, each with a few tiles.
  static int slices_for(const MatrixView& weights, int matrices) {
    constexpr int kEnoughWarps = 1024;
    constexpr int kMinTiles = 4;
    int slices = 1;
    while (slices * matrices < kWarps && strips_of(weights) * matrices * slices < kEnoughWarps &&
           weights.tiles >= 2 * slices * kMinTiles) {
      slices *= 2;
    }
    return slices;
  }

  MatmulArgs args_{};
  int count_ = 0;
  int blocks_ = 0;
};

}  // namespace bellpull::cuda
