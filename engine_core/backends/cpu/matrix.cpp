#include "backends/cpu/matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "formats/floats.h"
#include "formats/format.h"
#include "formats/row_reader.h"

namespace bellpull::cpu {
namespace {

using formats::Run;
using formats::to_float;

Layout layout_for(TensorType type) {
  if (type == TensorType::F32) return Layout::F32;
  if (type == TensorType::F16) return Layout::F16;
  if (type == TensorType::BF16) return Layout::BF16;
  const auto* found = std::ranges::find(formats::kQuantSchemes, formats::format_of(type).scheme);
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the schemes have no names there
  return static_cast<Layout>(static_cast<int>(Layout::FirstQuantized) +
                             (found - formats::kQuantSchemes));
}

template <class L>
ptrdiff_t header_offset(int tile) {
  return L::kLevelBytes + (tile / L::kGroupTiles * L::kGroupBytes);
}

template <class L>
ptrdiff_t tile_offset(int tile) {
  return header_offset<L>(tile) + L::kHeaderBytes + (tile % L::kGroupTiles * L::kTileBytes);
}

template <class L>
void put_codes(const Run& run, uint8_t* tile, size_t row) {
  const auto quads = std::bit_cast<std::array<uint32_t, kQuads>>(run.codes);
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
  for (int p = 0; p < L::kBits; ++p)
    std::memcpy(tile + (p * kPlaneBytes) + (4 * row), &planes[p], 4);
}

template <class L>
void put_run(const Run& run, float unit, uint8_t* strip, int tile, size_t row) {
  using Scale = typename L::Scale;
  uint8_t* to = strip + tile_offset<L>(tile);
  put_codes<L>(run, to, row);
  auto* scales = reinterpret_cast<Scale*>(to + L::kCodeBytes) + row;
  for (int part = 0; part < L::kParts; ++part) {
    for (int kind = 0; kind < L::kKinds; ++kind, scales += kTile) {
      std::memcpy(scales, &run.scales[part][kind], sizeof(Scale));
    }
  }
  if constexpr (L::kGrouped) {
    if (tile % L::kGroupTiles != 0) return;
    auto* factors = reinterpret_cast<typename L::Factor*>(strip + header_offset<L>(tile)) + row;
    for (int kind = 0; kind < L::kKinds; ++kind, factors += kTile) {
      if constexpr (L::kLevels) {
        *factors = to_float(run.factors[kind]) * unit;
      } else {
        *factors = run.factors[kind];
      }
    }
  }
}

// A scale (kind 0) or a minimum (kind 1).
template <class L>
float get_term(const uint8_t* strip, int tile, size_t row, int part, int kind) {
  const uint8_t* scales = strip + tile_offset<L>(tile) + L::kCodeBytes;
  const float term = to_float(reinterpret_cast<const typename L::Scale*>(
      scales)[(((part * L::kKinds) + kind) * kTile) + row]);
  if constexpr (L::kGrouped) {
    const uint8_t* factors = strip + header_offset<L>(tile);
    return term *
           to_float(reinterpret_cast<const typename L::Factor*>(factors)[(kind * kTile) + row]);
  }
  return term;
}

template <class L>
unsigned get_code(const uint8_t* tile, size_t row, size_t column) {
  const size_t quad = column / 4;
  auto plane = [&](size_t p) -> unsigned {
    return tile[(p * kPlaneBytes) + (4 * row) + (column % 4)];
  };
  unsigned code = L::kBits == 8 ? plane(quad) : (plane(quad / 2) >> (4 * (quad % 2))) & 0x0FU;
  if constexpr (L::kBits == 5 || L::kBits == 6) {
    const size_t at = quad * (L::kBits - 4);
    code |= ((plane(4 + (at / 8)) >> (at % 8)) << 4U) & ((1U << unsigned{L::kBits}) - 1);
  }
  return code;
}

template <class L>
void get_run(const uint8_t* strip, int tile, size_t row, float* out) {
  const uint8_t* from = strip + tile_offset<L>(tile);
  if constexpr (L::kQuantized) {
    for (int part = 0, column = 0; part < L::kParts; ++part) {
      const float scale = get_term<L>(strip, tile, row, part, 0);
      const float minimum = L::kMinimum ? get_term<L>(strip, tile, row, part, 1) : 0;
      for (; column < (part + 1) * kTile / L::kParts; ++column) {
        const unsigned code = get_code<L>(from, row, column);
        const int value = static_cast<int>(L::kLevels ? strip[code] : code) - L::kScheme.zero;
        out[column] = (static_cast<float>(value) * scale) - minimum;
      }
    }
  } else {
    const auto* elements = reinterpret_cast<const typename L::Element*>(from) + row;
    for (int column = 0; column < kTile; ++column) out[column] = to_float(elements[column * kTile]);
  }
}

template <class L>
void put_strip(const TensorSource& source, const uint8_t* from, size_t row_bytes, size_t rows,
               uint8_t* strip, Run* runs) {
  if constexpr (L::kQuantized) {
    if constexpr (L::kLevels) {
      std::ranges::transform(source.codebook->levels, strip, [](int8_t v) { return v + L::kZero; });
    }
    const float unit = formats::format_of(source.held_as).unit;
    for (size_t row = 0; row < rows; ++row) {
      formats::read_runs(source, from + (row * row_bytes), runs);
      for (int tile = 0; tile < source.columns / kTile; ++tile)
        put_run<L>(runs[tile], unit, strip, tile, row);
    }
  } else {
    constexpr size_t kSize = sizeof(typename L::Element);
    for (size_t column = 0; std::cmp_less(column, source.columns); ++column) {
      for (size_t row = 0; row < rows; ++row) {
        std::memcpy(strip + (((column * kTile) + row) * kSize),
                    from + (row * row_bytes) + (column * kSize), kSize);
      }
    }
  }
}

}  // namespace

size_t TiledMatrix::bytes_of(const TensorSource& source) {
  formats::check(source);
  if (source.columns > kMaxColumns) throw std::invalid_argument("a matrix has over 131072 columns");
  return bytes_of(source.held_as, source.rows, source.columns);
}

size_t TiledMatrix::bytes_of(TensorType type, int64_t rows, int columns) {
  return with_layout(layout_for(type), [&]<class L>(L) {
    return static_cast<size_t>((rows + kTile - 1) / kTile * header_offset<L>(columns / kTile));
  });
}

void TiledMatrix::fill(const Linear& linear, ThreadPool& thread_pool) {
  const TensorSource& source = linear.source;
  bias_ = linear.bias ? *linear.bias : std::vector<float>();
  bias_.resize(round_up<size_t>(bias_.size(), kTile));
  factor_ = source.factor;
  layout_ = layout_for(source.held_as);
  strips_ = (source.rows + kTile - 1) / kTile;
  tiles_ = source.columns / kTile;
  const formats::RowReader reader(source);
  with_layout(layout_, [&]<class L>(L) {
    quantized_ = L::kQuantized;
    strip_bytes_ = header_offset<L>(tiles_);
    std::vector<Scratch<uint8_t>> stored(thread_pool.size());
    std::vector<Scratch<Run>> runs(thread_pool.size());
    thread_pool.run(strips_, [&](int index, int worker) {
      const int first = index * kTile;
      const int end = std::min(first + kTile, source.rows);
      uint8_t* rows = stored[worker].reserve(kTile * reader.row_bytes());
      reader.read(first, end, rows);
      put_strip<L>(source, rows, reader.row_bytes(), end - first, data_ + (index * strip_bytes_),
                   runs[worker].reserve(tiles_));
    });
  });
}

void TiledMatrix::add_adapter(const LowRank& low_rank, Arena& arena) {
  static_assert(kLowRankStrip == kTile);
  auto kept = [&](const std::vector<uint8_t>& codes) {
    return std::ranges::copy(codes, arena.take(codes.size())).out - codes.size();
  };
  adapters_.push_back({low_rank.adapter, low_rank.rank, low_rank.is_int8, kept(low_rank.a),
                       kept(low_rank.b), low_rank.b.size() / strips_, low_rank.units});
}

void TiledMatrix::read_row(int row, float* out) const {
  with_layout(layout_, [&]<class L>(L) {
    for (int tile = 0; tile < tiles_; ++tile, out += kTile) {
      get_run<L>(strip(row / kTile), tile, row % kTile, out);
      for (int i = 0; i < kTile; ++i) out[i] *= factor_;
    }
  });
}

}  // namespace bellpull::cpu
