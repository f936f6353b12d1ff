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
    for (size_t head = 0; head < heads.size(); ++head)
      views[head * kExpertParts] = own(*heads[head]);
    views_ = queue.keep(views, table_);
  }

  void matmul(const RowBuffer& in, RowBuffer& out) override {
    const int rows = own(in).count();
    std::vector<Batch> batches;
    std::vector<int> pairs;
    for (int head = 0; head < heads_; ++head) {
      for (int row = 0; row < rows; ++row) {
        if (row % kBlockRows == 0)
          batches.push_back(
              {head, static_cast<int>(pairs.size()), std::min(kBlockRows, rows - row)});
        pairs.push_back((row * heads_) + head);
      }
    }
    own(out).resize(queue_, rows);
    MatmulLaunch all(own(in).cut_into(heads_), false);
    all.route(queue_.stage(batches), queue_.stage(pairs), views_, 1);
    all.push(shape_, own(out).cut_into(heads_).view());
    all.launch(queue_, static_cast<int>(batches.size()));
  }

 private:
  Queue& queue_;
  int heads_;
  MatrixView shape_;
  Buffer table_;
  const MatrixView* views_;
};

}  // namespace bellpull::cuda
