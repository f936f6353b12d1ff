// How weights lie in memory once they are repacked.
//
// A matrix is a list of strips of 32 rows, and a strip is a list of tiles of 32 columns. A float
// tile is [column][row]. A quantized tile holds unsigned codes in planes of 128 bytes, with 4
// consecutive columns (a quad) of each row side by side, as an integer dot product wants them:
//
//   8 bits: plane q is quad q
//   6 bits: each four quads have three planes. The low 6 bits of these are the first three quads,
//           and the top bits are such that `fourth_quad` gives the last
//   fewer:  plane q / 2 has quad q's low 4 bits in nibble q % 2. With 5 bits, one more plane has
//           the high bit at bit q
//
// A tile's scales follow its codes, as [part][scale, minimum][row]. If they are bytes, their
// factors lie before every 8 tiles, as [scale, minimum][row]. formats/quant_scheme.h explains these
// terms. A type with a codebook has a StripHeader before the whole strip.
//
// A compact type, which has under 4 bits a weight, keeps the encoding of its file. For every 8
// tiles it has the factors as floats, and then a plane for each word of the rows' blocks' bodies.
//
// The kernels include this file once per instruction set. It has no function that they could
// share by accident, which might then run on a processor without that set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/blocks.h"

namespace bellpull::cpu {

using formats::BF16;
using formats::E8M0;
using formats::Half;

inline constexpr int kTile = formats::kRunColumns;
inline constexpr int kMaxColumns = 1 << 17;
inline constexpr int kQuads = 8;
inline constexpr ptrdiff_t kPlaneBytes = 128;
inline constexpr uint32_t kSixBits = 0x3F3F3F3F;

struct StripHeader {
  uint8_t levels[formats::kLevels];  // plus the scheme's zero
  const uint32_t* grid;
};
inline constexpr ptrdiff_t kStripHeaderBytes = 64;

// S is the type of a scale, and F that of its factor, or void if it has none.
template <int Bits, class S, class F, int Parts, bool Minimum, bool Levels>
struct Tiles {
  using Scale = S;
  using Factor = F;
  static constexpr bool kQuantized = true;
  static constexpr bool kCompact = false;
  static constexpr bool kGrid = false;
  static constexpr int kBits = Bits;
  static constexpr int kParts = Parts;
  static constexpr bool kMinimum = Minimum;
  static constexpr bool kLevels = Levels;
  static constexpr bool kGrouped = !std::is_void_v<F>;
  static constexpr int kKinds = Minimum ? 2 : 1;
  static constexpr ptrdiff_t kLevelBytes = Levels ? kStripHeaderBytes : 0;
  static constexpr ptrdiff_t kCodeBytes = Bits * kPlaneBytes;
  static constexpr ptrdiff_t kTileBytes = kCodeBytes + (sizeof(S) * Parts * kKinds * kTile);
  static constexpr int kGroupTiles = kGrouped ? formats::kGroupRuns : 1;
  static constexpr ptrdiff_t kHeaderBytes =
      kGrouped ? sizeof(std::conditional_t<kGrouped, F, char>) * kKinds * kTile : 0;
  static constexpr ptrdiff_t kGroupBytes = kHeaderBytes + (kGroupTiles * kTileBytes);
};

template <formats::ScaleType S>
using StoredScale =
    std::conditional_t<S == formats::ScaleType::Byte, int8_t,
                       std::conditional_t<S == formats::ScaleType::Half, Half, E8M0>>;

template <class B, class Factor, formats::QuantScheme C = B::kFormat.scheme>
struct Coded : Tiles<C.bits, StoredScale<C.scale_type>,
                     std::conditional_t<C.scale_type == formats::ScaleType::Byte, Factor, void>,
                     C.parts, C.minimum, C.levels> {
  using Block = B;
  static constexpr int kSchemeZero = C.zero;
  // The kernels centre 5-bit codes that have no zero, and make up for it in the minimum.
  static constexpr int kZero = C.bits == 5 ? 16 : C.zero;
  static constexpr bool kCentred = kZero != 0;
  // Whether half of a part's products, with the zero taken off, always sum to 16 bits.
  static constexpr bool kSmall = C.zero < 128;
};

template <class B>
struct Compact : Coded<B, float> {
  static constexpr bool kCompact = true;
  static constexpr bool kGrid = B::kFormat.grid_bytes > 0;
  static constexpr ptrdiff_t kTileBytes = 0;  // a group's tiles are mixed together
  static constexpr ptrdiff_t kGroupBytes =
      Coded<B, float>::kHeaderBytes + (B::kFormat.body_words() * kPlaneBytes);
};

template <class B>
using LayoutOf = std::conditional_t<B::kFormat.is_compact(), Compact<B>, Coded<B, Half>>;

template <class T>
struct Plain {
  using Element = T;
  static constexpr bool kQuantized = false;
  static constexpr bool kCompact = false;
  static constexpr ptrdiff_t kLevelBytes = 0;
  static constexpr ptrdiff_t kTileBytes = sizeof(T) * kTile * kTile;
  static constexpr int kGroupTiles = 1;
  static constexpr ptrdiff_t kHeaderBytes = 0;
  static constexpr ptrdiff_t kGroupBytes = kTileBytes;
};

// Calls `use` with a value of the type's layout. Each caller's lambda makes its own instance.
template <class Use>
BELLPULL_SHARED auto with_layout(TensorType type, const Use& use) {
  if (type == TensorType::F32) return use(Plain<float>{});
  if (type == TensorType::F16) return use(Plain<Half>{});
  if (type == TensorType::BF16) return use(Plain<BF16>{});
  return formats::with_block(type, [&]<class B>(B) { return use(LayoutOf<B>{}); });
}

// The low bits of the planes get into the result too, for which the top bits make up. That takes
// fewer instructions than to mask each plane.
template <class Word>
BELLPULL_SHARED Word fourth_quad(Word first, Word second, Word third) {
  return ((first >> 6) ^ (second >> 4) ^ (third >> 2)) & kSixBits;
}

struct Tile {
  const uint8_t* header;  // of its group
  const uint8_t* codes;
  unsigned run;  // its number in the group
};

template <class L>
BELLPULL_SHARED Tile tile_in(const uint8_t* group, unsigned run) {
  return {group, group + L::kHeaderBytes + (run * L::kTileBytes), run};
}

// `tiles` is where the strip's header ends.
template <class L>
BELLPULL_SHARED Tile tile_at(const uint8_t* tiles, size_t index) {
  return tile_in<L>(tiles + (index / L::kGroupTiles * L::kGroupBytes),
                    static_cast<unsigned>(index % L::kGroupTiles));
}

}  // namespace bellpull::cpu
