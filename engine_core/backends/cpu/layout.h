// How weights lie in memory once they are repacked.
//
// A matrix is a list of strips of 32 rows, and a strip is a list of tiles of 32 columns. A float
// tile is [column][row]. A quantized tile holds unsigned codes in planes of 128 bytes, with 4
// consecutive columns (a quad) of each row side by side, as an integer dot product wants them:
//
//   8 bits: plane q is quad q
//   fewer:  plane q / 2 has quad q's low 4 bits in nibble q % 2, and after those four planes
//           5 bits: one plane has the high bit at bit q
//           6 bits: plane q / 4 has the two high bits at bit 2 * (q % 4)
//
// A tile's scales follow its codes, as [part][scale, minimum][row]. If they are bytes, their
// factors lie before every 8 tiles, as [scale, minimum][row]. A codebook's levels, plus the
// scheme's zero, lie before the whole strip. formats/quant_scheme.h explains these terms.
//
// The kernels include this file once per instruction set. It has no function that they could
// share by accident, which might then run on a processor without that set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/quant_scheme.h"

namespace bellpull::cpu {

using formats::BF16;
using formats::E8M0;
using formats::Half;

inline constexpr int kTile = formats::kRunColumns;
inline constexpr int kMaxColumns = 1 << 17;
inline constexpr int kQuads = 8;
inline constexpr ptrdiff_t kPlaneBytes = 128;

// S is the type of a scale, and F that of its factor, or void if it has none.
template <int Bits, class S, class F, int Parts, bool Minimum, bool Levels>
struct Tiles {
  using Scale = S;
  using Factor = F;
  static constexpr bool kQuantized = true;
  static constexpr int kBits = Bits;
  static constexpr int kParts = Parts;
  static constexpr bool kMinimum = Minimum;
  static constexpr bool kLevels = Levels;
  static constexpr bool kGrouped = !std::is_void_v<F>;
  static constexpr int kKinds = Minimum ? 2 : 1;
  static constexpr ptrdiff_t kLevelBytes = Levels ? 64 : 0;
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

// Formats with levels may have a unit, which only a float factor takes in without loss.
template <formats::QuantScheme C>
using FactorType = std::conditional_t<C.scale_type != formats::ScaleType::Byte, void,
                                      std::conditional_t<C.levels, float, Half>>;

template <formats::QuantScheme C>
struct Quantized
    : Tiles<C.bits, StoredScale<C.scale_type>, FactorType<C>, C.parts, C.minimum, C.levels> {
  static constexpr formats::QuantScheme kScheme = C;
  // The kernels centre 5-bit codes that have no zero, and make up for it in the minimum.
  static constexpr int kZero = C.bits == 5 ? 16 : C.zero;
  // Whether half of a part's products, with the zero taken off, always sum to 16 bits.
  static constexpr bool kSmall = C.zero < 128;
};

template <class T>
struct Plain {
  using Element = T;
  static constexpr bool kQuantized = false;
  static constexpr ptrdiff_t kLevelBytes = 0;
  static constexpr ptrdiff_t kTileBytes = sizeof(T) * kTile * kTile;
  static constexpr int kGroupTiles = 1;
  static constexpr ptrdiff_t kHeaderBytes = 0;
  static constexpr ptrdiff_t kGroupBytes = kTileBytes;
};

// After the floats come the quantized layouts, in the order of formats::kQuantSchemes.
enum class Layout : uint8_t { F32, F16, BF16, FirstQuantized };

// Calls `use` with a value of the layout's type. Each caller's lambda makes its own instance.
template <size_t Index = 0, class Use>
auto with_layout(Layout layout, const Use& use) {
  if constexpr (Index == 0) {
    if (layout == Layout::F32) return use(Plain<float>{});
    if (layout == Layout::F16) return use(Plain<Half>{});
    if (layout == Layout::BF16) return use(Plain<BF16>{});
  }
  if constexpr (Index + 1 < std::extent_v<decltype(formats::kQuantSchemes)>) {
    if (static_cast<size_t>(layout) != static_cast<size_t>(Layout::FirstQuantized) + Index) {
      return with_layout<Index + 1>(layout, use);
    }
  }
  return use(Quantized<formats::kQuantSchemes[Index]>{});
}

}  // namespace bellpull::cpu
