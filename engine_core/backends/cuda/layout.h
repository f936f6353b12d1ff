// How weights lie in a GPU's memory.
//
// A matrix is a list of strips of 32 rows. A strip has a float factor for each row, then its tiles
// of 32 columns. The factor is a power of two that brings the row into the range of 16-bit floats,
// times the source's own factor.
//
// A warp reads a tile with one 16-byte load per lane and plane. Lane 4g + t gets columns 8t to
// 8t + 7 of rows g, g + 8, g + 16 and g + 24, its four quarters:
//
//   16 bits: plane q has quarter q as halves
//    8 bits: plane q / 2 has quarter q as bytes
//    4 bits: word q of the plane has quarter q; its nibbles i and 4 + i have columns 2i and 2i + 1
//            (with levels, nibble i has column i)
//    5 bits: byte i of that word has the low bits of columns i and, above it, 4 + i; then comes a
//            word per lane, whose byte i has the high bits of those two columns at bit 2q
//    6 bits: the same low bits, and then a plane of 8 bytes per lane, in which byte i of word q / 2
//            has the high bits of those two columns in nibble q % 2
//
// Scales follow the codes, as [g][part][quarter]. Each is a half, and with minimums a pair of them.
//
// A compact type, which has under 4 bits a weight, keeps the encoding of its file. Every 8 tiles
// have planes of one word for each row: the factors of the scales and of any minimums, as floats
// that are divided by the row's factor, and then the words of the block's body.
#pragma once

#include <cstddef>
#include <cstdint>

#include "model/tensor.h"

namespace bellpull::cuda {

inline constexpr int kLanes = 32;
inline constexpr int kTile = 32;
inline constexpr int kQuarters = 4;
inline constexpr int kPlaneBytes = kLanes * 16;
inline constexpr int kFactorBytes = kTile * sizeof(float);

enum class Layout : uint8_t {
  Halves,
  Code8,
  Code6,
  Code5,
  Code5Min,
  Code4,
  Code4Min,
  Level4,
  Compact
};

// A compact tile is read into halves.
constexpr int bits_of(Layout layout) {
  if (layout == Layout::Halves || layout == Layout::Compact) return 16;
  if (layout == Layout::Code8) return 8;
  if (layout == Layout::Code6) return 6;
  return layout == Layout::Code5 || layout == Layout::Code5Min ? 5 : 4;
}

constexpr int code_bytes(Layout layout) { return bits_of(layout) * kTile * kTile / 8; }

constexpr int scale_bytes(Layout layout) {
  if (bits_of(layout) == 16) return 0;
  return layout == Layout::Code5Min || layout == Layout::Code4Min ? 4 : 2;
}

// weight = ((code - zero) * scale + offset) * factor
struct MatrixView {
  const uint8_t* data;
  const float* bias;     // or null
  const uint32_t* grid;  // of a type that has one
  uint32_t levels[4];    // of a type with levels: a byte for each code, which stands in for it
  int rows;
  int tiles;
  int tile_bytes;  // with Compact, an eighth of what 8 tiles take
  Layout layout;
  uint8_t parts;  // 2 where each half of a tile's row has its own scale
  uint8_t zero;
  TensorType type;
};

constexpr size_t strip_bytes(const MatrixView& matrix) {
  return kFactorBytes + (static_cast<size_t>(matrix.tiles) * matrix.tile_bytes);
}

constexpr int strips_of(const MatrixView& matrix) { return (matrix.rows + kTile - 1) / kTile; }

}  // namespace bellpull::cuda
