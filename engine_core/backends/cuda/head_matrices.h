#pragma once

#include <algorithm>
#include <vector>

#include "backends/cuda/matmul.h"
#include "backends/cuda/weights.h"

namespace bellpull::cuda {

// To the matmul kernel each head is an expert that every row has chosen. Nothing is copied, since a
// row's heads lie as its pairs do.
class DeviceHeadMatrices final : public HeadMatrices {
 public:
  DeviceHeadMatrices(Queue& queue, std::span<const Matrix* const> heads)
      : queue_(queue), heads_(static_cast<int>(heads.size())), shape_(own(*heads[0])) {
    std::vector<MatrixView> views(heads.size() * kExpertParts);
    for (size_t head = 0; head < heads.size(); ++head) {
      views[head * kExpertParts] = own(*heads[head]);
      shape_.tile_bytes = std::max(shape_.tile_bytes, own(*heads[head]).tile_bytes);
    }
    views_ = queue.keep(views, table_);
  }

  void matmul(const RowBuffer& in, RowBuffer& out) override {
    const int rows = own(in).count();
    const int size = batch_rows(queue_.hardware(), shape_.tile_bytes, padded(rows));
    std::vector<Batch> batches;
    std::vector<int> pairs;
    for (int head = 0; head < heads_; ++head) {
      for (int row = 0; row < rows; ++row) {
        if (row % size == 0)
          batches.push_back({head, static_cast<int>(pairs.size()), std::min(size, rows - row)});
        pairs.push_back((row * heads_) + head);
      }
    }
    batches.resize(size_t{1} * heads_ * ceil_div(padded(rows), size));
    pairs.resize(size_t{1} * heads_ * padded(rows));
    own(out).resize(queue_, rows);
    MatmulLaunch all(own(in).cut_into(heads_), false);
    all.route(queue_.stage(batches), queue_.stage(pairs), views_, 1);
    all.push(shape_, own(out).cut_into(heads_).view());
    all.launch_batches(queue_, static_cast<int>(batches.size()), size, heads_);
  }

 private:
  Queue& queue_;
  int heads_;
  MatrixView shape_;
  Buffer table_;
  const MatrixView* views_;
};

}  // namespace bellpull::cuda
