#include "backends/cpu/packer.h"

#include <algorithm>
#include <stdexcept>

#include "backends/cpu/memory.h"

namespace bellpull::cpu {

size_t StripPacker::strip_bytes(const TensorSource& source) {
  formats::check(source);
  if (source.columns > kMaxColumns) throw std::invalid_argument("a matrix has over 131072 columns");
  return strip_bytes(source.held_as, source.columns);
}

size_t StripPacker::strip_bytes(TensorType type, int columns) {
  return with_layout(type, [&]<class L>(L) {
    return static_cast<size_t>(L::kLevelBytes +
                               (columns / kTile / L::kGroupTiles * L::kGroupBytes));
  });
}

StripPacker::StripPacker(const TensorSource& source, const uint8_t* mapped)
    : source_(source),
      is_compact_(formats::format_of(source.held_as).is_compact()),
      row_bytes_(formats::row_bytes(source.held_as, source.columns)),
      row_stride_(static_cast<ptrdiff_t>(row_bytes_) * source.row_step) {
  if (mapped != nullptr && formats::has_plain_rows(source)) {
    rows_ = mapped + source.offset;
  } else {
    reader_.emplace(source);
  }
  if (const Codebook* book = source.codebook.get()) {
    const int zero = formats::format_of(source.held_as).scheme.zero;
    std::ranges::transform(book->levels, header_.levels, [&](int level) { return level + zero; });
    header_.grid = reinterpret_cast<const uint32_t*>(book->grid.data());
  }
}

// End to end, with rows of zeros after the matrix's last.
const uint8_t* StripPacker::copy_rows(int strip) const {
  thread_local Scratch<uint8_t> held;
  thread_local Scratch<uint8_t> floats;
  const int first = strip * kTile;
  const int count = std::min(kTile, source_.rows - first);
  uint8_t* to = held.reserve(kTile * row_bytes_);
  if (!reader_) {
    for (int row = 0; row < count; ++row)
      std::copy_n(mapped_rows(strip) + (row * row_stride_), row_bytes_, to + (row * row_bytes_));
  } else if (source_.type == source_.held_as) {
    reader_->read(first, first + count, to);
  } else {
    uint8_t* from = floats.reserve(kTile * reader_->row_bytes());
    reader_->read(first, first + count, from);
    for (int row = 0; row < count; ++row)
      formats::quantize_row(source_, from + (row * reader_->row_bytes()), to + (row * row_bytes_));
  }
  std::fill(to + (count * row_bytes_), to + (kTile * row_bytes_), 0);
  return to;
}

void StripPacker::pack(const Kernels& kernels, int strip, uint8_t* to, const uint8_t* ahead) const {
  const bool is_mapped = rows_ != nullptr && (strip + 1) * kTile <= source_.rows;
  const uint8_t* rows = is_mapped ? mapped_rows(strip) : copy_rows(strip);
  kernels.pack({.type = source_.held_as,
                .rows = rows,
                .row_stride = is_mapped ? row_stride_ : static_cast<ptrdiff_t>(row_bytes_),
                .tiles = source_.columns / kTile,
                .header = header_,
                .strip = to,
                .ahead = ahead == nullptr ? rows : ahead});
}

}  // namespace bellpull::cpu
