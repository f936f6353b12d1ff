// How weights lie in memory once they are repacked.
//
// A matrix is a list of strips of 32 rows, and a strip is a list of tiles of 32 columns.
// A float tile is [column][row]. A coded tile holds unsigned codes in planes of 128 bytes, with 4
// consecutive columns (a quad) of each row side by side, as an integer dot product wants them:
//
//   8 bits: plane q is quad q
//   fewer:  plane q / 2 has quad q's low 4 bits in nibble q % 2, and after those four planes
//           5 bits: one plane has the high bit at bit q
//           6 bits: plane q / 4 has the two high bits at bit 2 * (q % 4)
//
// The tile's scales follow its codes. Two-level scales have a header before every 8 tiles.
//
// The kernels include this file once per instruction set. It has no function that they could
// share by accident, which might then run on a processor without that set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bellpull::cpu {

inline constexpr int kTile = 32;
inline constexpr int kMaxColumns = 1 << 17;
inline constexpr int kQuads = 8;
inline constexpr ptrdiff_t kPlaneBytes = 128;

enum class Scales : uint8_t {
  Half,     // f16 per row
  WithMin,  // u8 scale and u8 minimum per row; the header has an f16 factor for each
  Split,    // i8 per row for each 16 columns; the header has an f16 factor
};

// weight = (code - Zero) * scale - minimum
template <int Bits, int Zero, Scales S>
struct Coded {
  static constexpr bool kCoded = true;
  static constexpr int kBits = Bits;
  static constexpr int kZero = Zero;
  static constexpr Scales kScales = S;
  static constexpr ptrdiff_t kCodeBytes = Bits * kPlaneBytes;
  static constexpr ptrdiff_t kTileBytes = kCodeBytes + 64;
  static constexpr int kGroupTiles = S == Scales::Half ? 1 : 8;
  static constexpr ptrdiff_t kHeaderBytes =
      (S == Scales::Half ? 0 : 64) + (S == Scales::WithMin ? 64 : 0);
  static constexpr ptrdiff_t kGroupBytes = kHeaderBytes + (kGroupTiles * kTileBytes);
};

struct Half {
  uint16_t bits;
};
struct Brain {
  uint16_t bits;
};

template <class T>
struct Plain {
  using Element = T;
  static constexpr bool kCoded = false;
  static constexpr ptrdiff_t kTileBytes = sizeof(T) * kTile * kTile;
  static constexpr int kGroupTiles = 1;
  static constexpr ptrdiff_t kHeaderBytes = 0;
  static constexpr ptrdiff_t kGroupBytes = kTileBytes;
};

enum class Layout : uint8_t { F32, F16, BF16, Code8, Code5, Code4, Code4Min, Code6Split };

// Calls `use` with a value of the layout's type. Each caller's lambda makes its own instance.
template <class Use>
auto with_layout(Layout layout, const Use& use) {
  switch (layout) {
    case Layout::F32: return use(Plain<float>{});
    case Layout::F16: return use(Plain<Half>{});
    case Layout::BF16: return use(Plain<Brain>{});
    case Layout::Code8: return use(Coded<8, 128, Scales::Half>{});
    case Layout::Code5: return use(Coded<5, 16, Scales::Half>{});
    case Layout::Code4: return use(Coded<4, 8, Scales::Half>{});
    case Layout::Code4Min: return use(Coded<4, 0, Scales::WithMin>{});
    case Layout::Code6Split: return use(Coded<6, 32, Scales::Split>{});
  }
  __builtin_unreachable();
}

}  // namespace bellpull::cpu
