// Launches a matmul of up to kMaxMatmuls matrices that share an input, in the kernel that suits it.
#pragma once

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

class MatmulLaunch {
 public:
  MatmulLaunch(const DeviceRows& in, bool add) {
    args_.in = in.view();
    args_.rows = padded(in.count());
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

  // Each batch then takes its matrices from `experts`, and `push` only gives their shape and
  // their largest tiles.
  void route(const Batch* batches, const int* pairs, const MatrixView* experts, int pairs_per_row) {
    args_.batches = batches;
    args_.pairs = pairs;
    args_.experts = experts;
    args_.pairs_per_row = pairs_per_row;
  }

  void push(const MatrixView& weights, const RowsView& out, const float* addends = nullptr) {
    args_.weights[count_] = weights;
    args_.outs[count_] = out;
    args_.addends[count_++] = addends;
  }

  // `partials` is scratch space.
  void launch(Queue& queue, Buffer& partials);
  // After `route`. `used` is how many of the experts one row has, and `rows` is from `batch_rows`.
  void launch_batches(Queue& queue, int batches, int rows, int used);

 private:
  void cut_into_slices(int used);
  int lay_out_blocks(int block_strips);
  void launch_few(Queue& queue, int row_blocks);
  void launch_tiled(Queue& queue, const TiledMatmul& tiled, int row_blocks, int slices);

  MatmulArgs args_{};
  int count_ = 0;
};

// The size of a batch, where an expert has about this many pairs.
int batch_rows(const Hardware& gpu, int tile_bytes, int pairs);

}  // namespace bellpull::cuda
