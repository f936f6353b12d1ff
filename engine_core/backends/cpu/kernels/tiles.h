// Reads the quantized tiles of layout.h into vectors.
#pragma once

#include "backends/cpu/kernels/dot.h"
#include "backends/cpu/layout.h"

namespace bellpull::cpu {
namespace {

constexpr int kTileVectors = kTile / kLanes;

template <class L>
constexpr bool kShort = kSumsIn16Bits && L::kSmall;

// The layout that prefill unpacks weights into: a byte for each code, and a float for each scale
// and negated minimum. Many rows share the work of unpacking, and all layouts share a few kernels.
template <int Parts, bool Minimum, bool Small>
struct Unpacked : Tiles<8, float, void, Parts, Minimum, false> {
  static constexpr bool kSmall = Small;
};
template <class L>
using UnpackedOf = Unpacked<L::kParts, L::kMinimum, L::kSmall && (kSumsIn16Bits || kCentresBytes)>;
template <class L>
constexpr bool kIsUnpacked = std::is_same_v<typename L::Scale, float>;

struct Tile {
  const uint8_t* header;
  const uint8_t* codes;
};

// `tiles` is where the strip's levels end.
template <class L>
BELLPULL_INLINE Tile tile_at(const uint8_t* tiles, size_t index) {
  const uint8_t* header = tiles + (index / L::kGroupTiles * L::kGroupBytes);
  return {header, header + L::kHeaderBytes + (index % L::kGroupTiles * L::kTileBytes)};
}

template <class L>
BELLPULL_INLINE Words levels_of(const uint8_t* strip) {
  if constexpr (L::kLevels) return load_table(strip);
  return Words{};
}

// The codes of one quad of columns, for a vector of weight rows from `output`.
template <class L>
BELLPULL_INLINE Words codes_of(Tile tile, int output, int quad, Words levels) {
  auto plane = [&](int index) {
    return load<Words>(tile.codes + (index * kPlaneBytes) + (4 * output));
  };
  if constexpr (L::kBits == 8) return plane(quad);
  const Words low = (plane(quad / 2) >> (4 * (quad % 2))) & 0x0F0F0F0F;
  if constexpr (L::kLevels) return look_up(levels, low);
  if constexpr (L::kBits == 4) return low;
  constexpr int kHighBits = L::kBits - 4;
  constexpr uint32_t kHigh = L::kBits == 5 ? 0x10101010 : 0x30303030;
  const int at = quad * kHighBits % 8;
  const Words high = plane(4 + (quad * kHighBits / 8));
  return low | ((at <= 4 ? high << (4 - at) : high >> (at - 4)) & kHigh);
}

template <class L>
BELLPULL_INLINE Floats term_of(Tile tile, int part, int kind, int output) {
  const auto* scales = reinterpret_cast<const typename L::Scale*>(tile.codes + L::kCodeBytes);
  const Floats term = widen(scales + (((part * L::kKinds) + kind) * kTile) + output);
  if constexpr (L::kGrouped) {
    const auto* factors = reinterpret_cast<const typename L::Factor*>(tile.header);
    return widen(factors + (kind * kTile) + output) * term;
  }
  return term;
}

// weight = (code - kZero) * scale + offset
struct Terms {
  Floats scale;
  Floats offset;
};

template <class L>
BELLPULL_INLINE Terms terms_of(Tile tile, int part, int output) {
  const Floats scale = term_of<L>(tile, part, 0, output);
  if constexpr (!L::kMinimum) {
    return {scale, Floats{}};
  } else if constexpr (kIsUnpacked<L>) {
    return {scale, term_of<L>(tile, part, 1, output)};
  } else if constexpr (L::kZero == 0) {
    return {scale, -term_of<L>(tile, part, 1, output)};
  } else {
    return {scale, fma(scale, splat(float{L::kZero}), -term_of<L>(tile, part, 1, output))};
  }
}

// Writes `count` tiles from `first` as UnpackedOf<L>, and prefetches `step` bytes with each.
template <class L>
void unpack_tiles(const uint8_t* strip, size_t first, size_t count, uint8_t* __restrict to,
                  const uint8_t* ahead, ptrdiff_t step) {
  using O = UnpackedOf<L>;
  const Words levels = levels_of<L>(strip);
  for (size_t index = first; index < first + count; ++index, to += O::kTileBytes, ahead += step) {
    const Tile tile = tile_at<L>(strip + L::kLevelBytes, index);
    for (ptrdiff_t line = 0; line < step; line += 64) prefetch(ahead + line);
    for (int output = 0; output < kTile; output += kLanes) {
      BELLPULL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(to + (quad * kPlaneBytes) + (4 * output), codes_of<L>(tile, output, quad, levels));
      }
      BELLPULL_UNROLL
      for (int part = 0; part < L::kParts; ++part) {
        float* scales = reinterpret_cast<float*>(to + O::kCodeBytes) + (part * O::kKinds * kTile);
        const Terms terms = terms_of<L>(tile, part, output);
        store(scales + output, terms.scale);
        if constexpr (L::kMinimum) store(scales + kTile + output, terms.offset);
      }
    }
  }
}

}  // namespace
}  // namespace bellpull::cpu
