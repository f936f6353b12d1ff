#pragma once

#include <optional>

#include "backends/cpu/kernels.h"
#include "formats/row_reader.h"

namespace bellpull::cpu {

// Makes a matrix's strips (layout.h) from its file. Several threads may use it at once.
class StripPacker {
 public:
  // Throws if the source cannot be repacked.
  static size_t strip_bytes(const TensorSource& source);
  static size_t strip_bytes(TensorType type, int columns);

  // `mapped` is where the source's file is in memory, or null. Without it, or if the file does not
  // have the matrix as plain rows, they are read by a RowReader. `source` must outlive the packer.
  explicit StripPacker(const TensorSource& source, const uint8_t* mapped = nullptr);

  [[nodiscard]] bool is_compact() const { return is_compact_; }
  // Where a strip's rows are mapped, or null.
  [[nodiscard]] const uint8_t* mapped_rows(int strip) const {
    return rows_ == nullptr ? nullptr : rows_ + (ptrdiff_t{strip} * kTile * row_stride_);
  }
  // For strips that will be read on another device, which has its own copy of the grid.
  void set_grid(const uint32_t* grid) { header_.grid = grid; }
  // See StripPacking for `ahead`, which may be null.
  void pack(const Kernels& kernels, int strip, uint8_t* to, const uint8_t* ahead = nullptr) const;

 private:
  [[nodiscard]] const uint8_t* copy_rows(int strip) const;

  const TensorSource& source_;
  bool is_compact_;
  size_t row_bytes_;  // of the type that it is held as
  ptrdiff_t row_stride_;
  const uint8_t* rows_ = nullptr;
  std::optional<formats::RowReader> reader_;
  StripHeader header_{};
};

}  // namespace bellpull::cpu
