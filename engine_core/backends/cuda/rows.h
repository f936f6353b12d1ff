#pragma once

#include "backends/cuda/queue.h"
#include "model/backend.h"

namespace bellpull::cuda {

class DeviceRows final : public RowBuffer {
 public:
  explicit DeviceRows(int width) : view_{nullptr, nullptr, static_cast<size_t>(width), nullptr} {}

  // Forgets the contents, unless the count stays the same.
  const RowsView& resize(Queue& queue, int count) {
    count_ = count;
    view_.count = queue.stage_count(count);
    view_.floats = queue.reserve<float>(floats_, size());
    // No matmul takes another width.
    if (view_.stride % kTile == 0) view_.halves = queue.reserve<uint16_t>(halves_, size());
    return view_;
  }
  // As `resize`, for a kernel that writes only the forms that will be read.
  RowsView resize_for_readers(Queue& queue, int count) {
    resize(queue, count);
    return {readers.others ? view_.floats : nullptr, readers.matmuls ? view_.halves : nullptr,
            view_.stride, view_.count};
  }
  [[nodiscard]] const RowsView& view() const { return view_; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int width() const { return static_cast<int>(view_.stride); }
  [[nodiscard]] size_t size() const { return count_ * view_.stride; }
  // The same memory, as `parts` times as many rows, for batches.
  [[nodiscard]] DeviceRows cut_into(int parts) const {
    return {{view_.floats, view_.halves, view_.stride / parts, nullptr}, count_ * parts};
  }

 private:
  DeviceRows(const RowsView& view, int count) : view_(view), count_(count) {}

  RowsView view_;
  int count_ = 0;
  Buffer floats_, halves_;
};

// Downcasts. They are safe because a stage only hands back what its own back end made.
inline DeviceRows& own(RowBuffer& rows) { return static_cast<DeviceRows&>(rows); }
inline const DeviceRows& own(const RowBuffer& rows) { return static_cast<const DeviceRows&>(rows); }

inline RowsView view_of(const RowBuffer* rows) {
  return rows == nullptr ? RowsView{} : own(*rows).view();
}

// The grid of a kernel that has a thread for each row and column.
inline dim3 grid_for(int rows, int columns) {
  return {static_cast<unsigned>(padded(rows)), static_cast<unsigned>(ceil_div(columns, kThreads))};
}

// Copies `count` rows of the width of `to`: those that `rows` lists, or if it is null the first.
inline void move_rows(Queue& queue, const float* from, const int* rows, int count, RowsView to) {
  to.count = queue.stage_count(count);
  const auto width = static_cast<int>(to.stride);
  queue.launch(kMove, grid_for(count, width), kThreads,
               {from, to.stride, rows, to, 0, width, width, 0, 1, 0});
}

}  // namespace bellpull::cuda
