#include "backends/cpu/matrix.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "backends/cpu/formats.h"

namespace bellpull::cpu {
namespace {

class File {
 public:
  explicit File(std::string path)
      : path_(std::move(path)), fd_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), path_);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(fd_); }

  void read(uint8_t* to, size_t bytes, int64_t offset) const {
    while (bytes > 0) {
      const ssize_t got = pread(fd_, to, bytes, offset);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) throw std::system_error(errno, std::generic_category(), path_);
      if (got == 0) throw std::runtime_error(path_ + " is cut short");
      to += got;
      offset += got;
      bytes -= got;
    }
  }

 private:
  std::string path_;
  int fd_;
};

template <class L>
ptrdiff_t header_offset(int tile) {
  return tile / L::kGroupTiles * L::kGroupBytes;
}

template <class L>
ptrdiff_t tile_offset(int tile) {
  return header_offset<L>(tile) + L::kHeaderBytes + (tile % L::kGroupTiles * L::kTileBytes);
}

// Where the scales of a tile's rows are: in the tile itself, or in its group's header.
template <class L>
ptrdiff_t factors_offset(int tile) {
  return L::kScales == Scales::Half ? tile_offset<L>(tile) + L::kCodeBytes : header_offset<L>(tile);
}

template <class L>
void put_run(const Run& run, uint8_t* strip, int tile, size_t row) {
  std::array<uint32_t, kQuads> quads{};
  std::memcpy(quads.data(), run.codes.data(), kTile);
  std::array<uint32_t, L::kBits> planes{};
  if constexpr (L::kBits == 8) {
    planes = quads;
  } else {
    constexpr unsigned kHighBits = L::kBits - 4;
    for (unsigned q = 0; q < kQuads; ++q) {
      planes[q / 2] |= (quads[q] & 0x0F0F0F0FU) << (4 * (q % 2));
      if constexpr (kHighBits > 0) {
        planes[4 + (q * kHighBits / 8)] |= ((quads[q] >> 4U) & 0x03030303U) << (q * kHighBits % 8);
      }
    }
  }
  uint8_t* to = strip + tile_offset<L>(tile);
  for (int p = 0; p < L::kBits; ++p) std::memcpy(to + (p * kPlaneBytes) + (4 * row), &planes[p], 4);
  auto* factors = reinterpret_cast<Half*>(strip + factors_offset<L>(tile));
  factors[row] = run.factors[0];
  if constexpr (L::kScales == Scales::WithMin) factors[kTile + row] = run.factors[1];
  if constexpr (L::kScales != Scales::Half) {
    to[L::kCodeBytes + row] = run.steps[0];
    to[L::kCodeBytes + kTile + row] = run.steps[1];
  }
}

template <class L>
float get_weight(const uint8_t* strip, int tile, size_t row, size_t column) {
  const uint8_t* from = strip + tile_offset<L>(tile);
  if constexpr (L::kCoded) {
    const size_t quad = column / 4;
    auto plane = [&](size_t p) -> unsigned {
      return from[(p * kPlaneBytes) + (4 * row) + (column % 4)];
    };
    unsigned code = L::kBits == 8 ? plane(quad) : (plane(quad / 2) >> (4 * (quad % 2))) & 0x0FU;
    if constexpr (L::kBits == 5 || L::kBits == 6) {
      const size_t at = quad * (L::kBits - 4);
      code |= ((plane(4 + (at / 8)) >> (at % 8)) << 4U) & ((1U << unsigned{L::kBits}) - 1);
    }
    const auto* factors = reinterpret_cast<const Half*>(strip + factors_offset<L>(tile)) + row;
    const auto* steps = reinterpret_cast<const int8_t*>(from + L::kCodeBytes) + row;
    auto step = [&](size_t which) { return static_cast<float>(steps[which * kTile]); };
    float scale = to_float(factors[0]);
    float minimum = 0;
    if constexpr (L::kScales == Scales::Split) scale *= step(column < 16 ? 0 : 1);
    if constexpr (L::kScales == Scales::WithMin) {
      scale *= step(0);
      minimum = to_float(factors[kTile]) * step(1);
    }
    return (static_cast<float>(static_cast<int>(code) - L::kZero) * scale) - minimum;
  } else {
    return to_float(reinterpret_cast<const typename L::Element*>(from)[(column * kTile) + row]);
  }
}

template <class L>
void put_row(const TensorSource& source, const uint8_t* from, uint8_t* strip, size_t row,
             Run* runs) {
  if constexpr (L::kCoded) {
    read_runs(source, from, runs);
    for (int tile = 0; tile < source.columns / kTile; ++tile)
      put_run<L>(runs[tile], strip, tile, row);
  } else {
    constexpr size_t kSize = sizeof(typename L::Element);
    for (size_t column = 0; std::cmp_less(column, source.columns); ++column) {
      std::memcpy(strip + (((column * kTile) + row) * kSize), from + (column * kSize), kSize);
    }
  }
}

// The row of the file that becomes `row`.
int stored_row(const TensorSource& source, int row) {
  const int run = source.paired_rows;
  if (run == 0) return row;
  const int within = row % run;
  return row - within + (2 * (within % (run / 2))) + (within / (run / 2));
}

void check(const TensorSource& source) {
  const bool from_floats = source.type == TensorType::F32 || source.type == TensorType::F16 ||
                           source.type == TensorType::BF16;
  const bool to_simple = source.held_as == TensorType::Q8_0 || source.held_as == TensorType::Q4_0;
  if (source.type != source.held_as && !(from_floats && to_simple)) {
    throw std::invalid_argument("only floats can be quantised at load, and only to Q8_0 or Q4_0");
  }
  if (source.columns > kMaxColumns) throw std::invalid_argument("a matrix has over 131072 columns");
  const int run = source.paired_rows;
  if (source.rows <= 0 || run < 0 || (run > 0 && (run % 2 != 0 || source.rows % run != 0))) {
    throw std::invalid_argument("a matrix has the wrong number of rows");
  }
}

}  // namespace

size_t TiledMatrix::bytes_of(const TensorSource& source) {
  check(source);
  row_bytes(source.type, source.columns);
  return with_layout(layout_for(source.held_as), [&]<class L>(L) {
    return static_cast<size_t>(round_up(source.rows, kTile) / kTile *
                               header_offset<L>(source.columns / kTile));
  });
}

void TiledMatrix::fill(const TensorSource& source, Team& team) {
  layout_ = layout_for(source.held_as);
  strips_ = (source.rows + kTile - 1) / kTile;
  tiles_ = source.columns / kTile;
  const size_t stored_bytes = row_bytes(source.type, source.columns);
  const File file(source.path);
  with_layout(layout_, [&]<class L>(L) {
    coded_ = L::kCoded;
    strip_bytes_ = header_offset<L>(tiles_);
    std::vector<Scratch<uint8_t>> stored(team.size());
    std::vector<Scratch<Run>> runs(team.size());
    team.run(strips_, [&](int index, int member) {
      const int first = index * kTile;
      const int end = std::min(first + kTile, source.rows);
      const int unit = std::max(source.paired_rows, 1);
      const int first_read = first / unit * unit;
      const size_t bytes = (round_up(end, unit) - first_read) * stored_bytes;
      uint8_t* rows = stored[member].reserve(bytes);
      file.read(rows, bytes, source.offset + static_cast<int64_t>(first_read * stored_bytes));
      for (int row = first; row < end; ++row) {
        put_row<L>(source, rows + ((stored_row(source, row) - first_read) * stored_bytes),
                   data_ + (index * strip_bytes_), row - first, runs[member].reserve(tiles_));
      }
    });
  });
}

void TiledMatrix::read_row(int row, float* out) const {
  with_layout(layout_, [&]<class L>(L) {
    for (int tile = 0; tile < tiles_; ++tile) {
      for (size_t column = 0; column < kTile; ++column) {
        *out++ = get_weight<L>(strip(row / kTile), tile, row % kTile, column);
      }
    }
  });
}

}  // namespace bellpull::cpu
