#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/matmul.h"

namespace bellpull::cpu {

// The heads' rows are laid one after another, as those of experts are, so that all are one run.
class HostHeadMatrices final : public HeadMatrices {
 public:
  // Every layer uses the same two, which are made for the shape.
  struct Rows {
    Rows(int inputs, int outputs) : in(inputs), out(outputs) {}
    HostRows in, out;
  };

  HostHeadMatrices(ThreadPool& thread_pool, MatmulRunner& matmul,
                   std::span<const Matrix* const> heads, Rows& by_head)
      : thread_pool_(thread_pool),
        matmul_(matmul),
        heads_(heads.begin(), heads.end()),
        by_head_(by_head) {}

  void matmul(const RowBuffer& in, RowBuffer& out) override {
    const int rows = own(in).count();
    const int all = rows * static_cast<int>(heads_.size());
    const ptrdiff_t inputs = by_head_.in.width();
    const ptrdiff_t outputs = by_head_.out.width();
    by_head_.in.resize(all);
    for_rows(thread_pool_, all, [&](int at) {
      std::copy_n(own(in).row(at % rows) + (at / rows * inputs), inputs, by_head_.in.row(at));
    });
    std::vector<MatmulJob> jobs;
    for (int first = 0; first < all; first += rows)
      jobs.push_back({&own(*heads_[first / rows]), &by_head_.out, first, rows});
    matmul_.run(by_head_.in, jobs, false);
    own(out).resize(rows);
    for_rows(thread_pool_, all, [&](int at) {
      std::copy_n(by_head_.out.row(at), outputs, own(out).row(at % rows) + (at / rows * outputs));
    });
  }

 private:
  ThreadPool& thread_pool_;
  MatmulRunner& matmul_;
  std::vector<const Matrix*> heads_;
  Rows& by_head_;
};

}  // namespace bellpull::cpu
