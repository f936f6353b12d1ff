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

// Whether a group's tiles are summed in units of its factor. Their scales are then small integers,
// which `dot_pairs` applies for nothing as it joins a lane's two sums.
template <class L>
constexpr bool kSumsGroups = kShort<L> && L::kGrouped;

// The layout that prefill unpacks weights into: a byte for each code, and each tile's Terms, or its
// GroupTerms. Many rows share the work of unpacking, and all layouts share a few kernels.
template <int Parts, bool Minimum, bool Small, bool SumsGroups, bool Centred>
struct Unpacked
    : Tiles<8, float, std::conditional_t<SumsGroups, float, void>, Parts, Minimum, false> {
  static constexpr bool kSmall = Small;
  static constexpr bool kCentred = Centred;
};
template <class L>
using UnpackedOf = Unpacked<L::kParts, L::kMinimum, L::kSmall && (kSumsIn16Bits || kCentresBytes),
                            kSumsGroups<L>, L::kCentred || !kShort<L>>;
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
  if constexpr (L::kBits == 6) {
    const int first = quad / 4 * 3;
    if (quad % 4 < 3) return plane(first + (quad % 4)) & kSixBits;
    return fourth_quad(plane(first), plane(first + 1), plane(first + 2));
  }
  const Words low = (plane(quad / 2) >> (4 * (quad % 2))) & 0x0F0F0F0F;
  if constexpr (L::kLevels) return look_up(levels, low);
  if constexpr (L::kBits == 4) return low;
  return low | ((quad <= 4 ? plane(4) << (4 - quad) : plane(4) >> (quad - 4)) & 0x10101010);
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

// A scale (kind 0) or a minimum (kind 1), as the layout has it.
template <class L>
BELLPULL_INLINE const auto* stored_term(Tile tile, int part, int kind, int output) {
  const auto* scales = reinterpret_cast<const typename L::Scale*>(tile.codes + L::kCodeBytes);
  return scales + (((part * L::kKinds) + kind) * kTile) + output;
}

// In units of its group's factor.
template <class L>
BELLPULL_INLINE Ints integer_term(Tile tile, int part, int kind, int output) {
  if constexpr (L::kCompact) {
    return as<Ints>(L::Block::scale(blocks_of(tile, output), tile.run, part, kind));
  } else {
    return widen_bytes(stored_term<L>(tile, part, kind, output));
  }
}

template <class L>
BELLPULL_INLINE Floats factor_of(Tile tile, int kind, int output) {
  return widen(reinterpret_cast<const typename L::Factor*>(tile.header) + (kind * kTile) + output);
}

template <class L>
BELLPULL_INLINE Floats term_of(Tile tile, int part, int kind, int output) {
  if constexpr (L::kGrouped) {
    return factor_of<L>(tile, kind, output) * to_floats(integer_term<L>(tile, part, kind, output));
  } else {
    return widen(stored_term<L>(tile, part, kind, output));
  }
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

// weight = ((code - kZero) * scale + offset) * Group::factor
struct GroupTerms {
  Ints scale;  // in both halves of each lane
  Floats offset;
};

struct Group {
  Floats factor;
  Floats minimum_unit;  // negated, in units of `factor`
};

template <class L>
BELLPULL_INLINE Group group_of(Tile tile, int output) {
  if constexpr (!kSumsGroups<L>) {
    return {Floats{}, Floats{}};
  } else if constexpr (!L::kMinimum || kIsUnpacked<L>) {
    return {factor_of<L>(tile, 0, output), Floats{}};
  } else {
    const Floats factor = factor_of<L>(tile, 0, output) + kLeastFactor;
    return {factor, -factor_of<L>(tile, 1, output) / factor};
  }
}

template <class L>
BELLPULL_INLINE GroupTerms group_terms_of(Tile tile, const Group& group, int part, int output) {
  if constexpr (kIsUnpacked<L>) {
    return {load<Ints>(stored_term<L>(tile, part, 0, output)),
            L::kMinimum ? widen(stored_term<L>(tile, part, 1, output)) : Floats{}};
  } else {
    const Ints scale = integer_term<L>(tile, part, 0, output);
    Floats offset{};
    if constexpr (L::kMinimum) {
      offset = to_floats(integer_term<L>(tile, part, 1, output)) * group.minimum_unit;
      if constexpr (L::kZero != 0) offset += to_floats(scale * L::kZero);
    }
    return {in_both_halves(scale), offset};
  }
}

template <class L>
BELLPULL_INLINE void unpack_terms(Tile tile, const Group& group, int output, float* to) {
  BELLPULL_UNROLL
  for (int part = 0; part < L::kParts; ++part, to += L::kKinds * kTile) {
    const auto terms = [&]() __attribute__((always_inline)) {
      if constexpr (kSumsGroups<L>) {
        return group_terms_of<L>(tile, group, part, output);
      } else {
        return terms_of<L>(tile, part, output);
      }
    }();
    store(to + output, terms.scale);
    if constexpr (L::kMinimum) store(to + kTile + output, terms.offset);
  }
}

// Writes `count` tiles from `first` as UnpackedOf<L>, and prefetches `step` bytes with each.
template <class L>
BELLPULL_OUTLINE void unpack_tiles(const uint8_t* strip, size_t first, size_t count,
                                   uint8_t* __restrict to, const uint8_t* ahead, ptrdiff_t step) {
  using O = UnpackedOf<L>;
  const Levels levels = levels_of<L>(strip);
  Group groups[kTileVectors] = {};
  for (size_t index = first; index < first + count; ++index, to += O::kTileBytes, ahead += step) {
    const Tile tile = tile_at<L>(strip + L::kLevelBytes, index);
    for (ptrdiff_t line = 0; line < step; line += 64) prefetch(ahead + line);
    if (O::kGrouped && tile.run == 0) {
      for (int v = 0; v < kTileVectors; ++v) {
        groups[v] = group_of<L>(tile, v * kLanes);
        store(to + (v * sizeof(Floats)), groups[v].factor);
      }
      to += O::kHeaderBytes;
    }
    PointIndices indices[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) store_indices<L>(tile, v * kLanes, indices[v]);
    for (int output = 0; output < kTile; output += kLanes) {
      CodeReader<L> codes(tile, output, levels, indices[output / kLanes]);
      BELLPULL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(to + (quad * kPlaneBytes) + (4 * output), codes.quad(quad, true));
      }
      unpack_terms<L>(tile, groups[output / kLanes], output,
                      reinterpret_cast<float*>(to + O::kCodeBytes));
    }
  }
}

}  // namespace
}  // namespace bellpull::cpu
