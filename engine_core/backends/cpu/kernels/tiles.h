// Reads the quantized tiles of layout.h into vectors.
#pragma once

#include "backends/cpu/kernels/dot.h"
#include "backends/cpu/kernels/words.h"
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

// A StripHeader in registers.
struct Levels {
  Words table;
  const uint32_t* grid;
};

template <class L>
BELLPULL_INLINE Levels levels_of(const uint8_t* strip) {
  if constexpr (L::kLevels) {
    return {load_table(strip), reinterpret_cast<const StripHeader*>(strip)->grid};
  }
  return {Words{}, nullptr};
}

// A compact type's blocks, for a vector of weight rows.
struct PlaneBlocks : VectorWords {
  const uint8_t* planes;

  [[nodiscard]] BELLPULL_INLINE Words word(size_t index) const {
    return load<Words>(planes + (index * kPlaneBytes));
  }
};

BELLPULL_INLINE PlaneBlocks blocks_of(Tile tile, int output) {
  return {{}, tile.codes + (4 * output)};
}

// The indices of a tile's points in its grid, for a vector of weight rows.
//
// They are stored, and loaded one by one. A load that closely follows its store is slow, so all of
// a tile's are stored before any is used.
using PointIndices = uint32_t[8][kLanes];

template <class L>
BELLPULL_INLINE void store_indices(Tile tile, int output, PointIndices& indices) {
  if constexpr (L::kGrid) {
    constexpr int kPoints = formats::kRunPoints<typename L::Block>;
    Words all[kPoints];
    BELLPULL_UNROLL
    for (int k = 0; k < kPoints; ++k)
      all[k] = L::Block::index(blocks_of(tile, output), tile.run, k);
    BELLPULL_UNROLL
    for (int k = 0; k < kPoints; ++k) store(indices[k], all[k]);
    asm("" : "+m"(indices));  // or GCC takes them out of the registers, which is slower still
  }
}

// The codes of one quad of columns, for a vector of weight rows from `output`.
template <class L>
BELLPULL_INLINE Words plane_codes(Tile tile, int output, int quad, Words levels) {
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

// Reads a tile's codes, for a vector of weight rows.
template <class L>
class CodeReader {
 public:
  BELLPULL_INLINE CodeReader(Tile tile, int output, Levels levels, const PointIndices& indices)
      : levels_(levels), indices_(indices), tile_(tile), output_(output) {}

  // With `follows`, the quad before it was read last. Two quads share the points of a grid.
  BELLPULL_INLINE Words quad(int index, bool follows) {
    if constexpr (L::kGrid) {
      if (!follows || index % 2 == 0) {
        auto point = [&](unsigned k) __attribute__((always_inline)) {
          return gather(levels_.grid, indices_[k]);
        };
        points_ = formats::grid_codes<typename L::Block>(blocks_of(tile_, output_), tile_.run,
                                                         index / 2, point);
      }
      return look_up(levels_.table, formats::bits_of_bytes(points_, 4 * (index % 2), 4));
    } else if constexpr (L::kCompact) {
      return L::Block::quad(blocks_of(tile_, output_), tile_.run, index);
    } else {
      return plane_codes<L>(tile_, output_, index, levels_.table);
    }
  }

 private:
  Words points_{};
  Levels levels_;
  const PointIndices& indices_;
  Tile tile_;
  int output_;
};

template <class L>
BELLPULL_INLINE Floats term_of(Tile tile, int part, int kind, int output) {
  Floats term;
  if constexpr (L::kCompact) {
    term = to_floats(as<Ints>(L::Block::scale(blocks_of(tile, output), tile.run, part, kind)));
  } else {
    const auto* scales = reinterpret_cast<const typename L::Scale*>(tile.codes + L::kCodeBytes);
    term = widen(scales + (((part * L::kKinds) + kind) * kTile) + output);
  }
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
BELLPULL_OUTLINE void unpack_tiles(const uint8_t* strip, size_t first, size_t count,
                                   uint8_t* __restrict to, const uint8_t* ahead, ptrdiff_t step) {
  using O = UnpackedOf<L>;
  const Levels levels = levels_of<L>(strip);
  for (size_t index = first; index < first + count; ++index, to += O::kTileBytes, ahead += step) {
    const Tile tile = tile_at<L>(strip + L::kLevelBytes, index);
    for (ptrdiff_t line = 0; line < step; line += 64) prefetch(ahead + line);
    PointIndices indices[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) store_indices<L>(tile, v * kLanes, indices[v]);
    for (int output = 0; output < kTile; output += kLanes) {
      CodeReader<L> codes(tile, output, levels, indices[output / kLanes]);
      BELLPULL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(to + (quad * kPlaneBytes) + (4 * output), codes.quad(quad, true));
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
