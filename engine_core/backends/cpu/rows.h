#pragma once

#include "backends/cpu/layout.h"
#include "backends/cpu/memory.h"
#include "model/backend.h"

namespace bellpull::cpu {

// Rows are padded to whole tiles, because a matmul writes 32 outputs at a time.
class HostRows final : public RowBuffer {
 public:
  explicit HostRows(int width) : width_(width) {}

  // Forgets the contents, unless the count stays the same.
  void resize(int count) {
    floats_.reserve(count * stride());
    count_ = count;
  }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] ptrdiff_t stride() const { return round_up(width_, kTile); }
  [[nodiscard]] float* row(int index) { return floats_.data() + (index * stride()); }
  [[nodiscard]] const float* row(int index) const { return floats_.data() + (index * stride()); }
  [[nodiscard]] std::span<float> floats(int index) { return {row(index), row(index) + width_}; }
  [[nodiscard]] std::span<const float> floats(int index) const {
    return {row(index), row(index) + width_};
  }

 private:
  int width_;
  int count_ = 0;
  Scratch<float> floats_;
};

// Downcasts. They are safe because a stage only hands back what its own back end made.
inline HostRows& own(RowBuffer& rows) { return static_cast<HostRows&>(rows); }
inline const HostRows& own(const RowBuffer& rows) { return static_cast<const HostRows&>(rows); }

}  // namespace bellpull::cpu
