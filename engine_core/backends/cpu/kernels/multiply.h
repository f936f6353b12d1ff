// Matrix products. Each output is one chain of sums over the columns in order, so how rows are
// blocked together cannot change its bits.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

constexpr int kVectors = 2;  // of outputs, per row
constexpr int kOutputs = kVectors * kLanes;
constexpr int kTileVectors = kTile / kLanes;

template <class L>
void quantize_row(const float* in, int tiles, Block* out) {
  constexpr int kZero = L::kBits == 8 && kCentresBytes ? 0 : L::kZero;
  for (int tile = 0; tile < tiles; ++tile, in += kTile, ++out) {
    Floats peaks{};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      peaks = larger(peaks, magnitude(widen(in + (v * kLanes))));
    // Two trailing zero bits make kMagic * scale exact. The floor keeps 1 / scale finite.
    const auto scale =
        as<float>((as<uint32_t>((largest(peaks) * (1.0F / 127)) + 1e-30F) + 3) & ~3U);
    const float inverse = 1.0F / scale;
    Ints halves[2] = {};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Ints codes = nearest(widen(in + (v * kLanes)) * inverse);
      narrow(out->codes + (v * kLanes), codes);
      // Masked, so that even a NaN cannot overflow the sums.
      halves[2 * v / kTileVectors] += as<Ints>(as<Words>(codes) << 24) >> 24;
    }
    out->scale = scale;
    out->bias = -kMagic * scale;
    if constexpr (L::kScales == Scales::Split) {
      out->start[0] = kMagicBits - (kZero * sum(halves[0]));
      out->start[1] = kMagicBits - (kZero * sum(halves[1]));
    } else {
      const int32_t total = sum(halves[0] + halves[1]);
      out->start[0] = kMagicBits - (kZero * total);
      out->start[1] = as<int32_t>(static_cast<float>(total) * scale);
    }
  }
}

void quantize(Layout layout, const float* in, int tiles, Block* out) {
  with_layout(layout, [&]<class L>(L) {
    if constexpr (L::kCoded) quantize_row<L>(in, tiles, out);
  });
}

template <int Bits>
BELLPULL_INLINE Words codes_of(const uint8_t* planes, int quad) {
  auto plane = [&](int index) { return load<Words>(planes + (index * kPlaneBytes)); };
  if constexpr (Bits == 8) return plane(quad);
  const Words low = (plane(quad / 2) >> (4 * (quad % 2))) & 0x0F0F0F0F;
  if constexpr (Bits == 4) return low;
  constexpr int kHighBits = Bits - 4;
  const int at = quad * kHighBits % 8;
  const Words high = plane(4 + (quad * kHighBits / 8));
  return low |
         ((at <= 4 ? high << (4 - at) : high >> (at - 4)) & (Bits == 5 ? 0x10101010 : 0x30303030));
}

// Walks the next strip while this one is in use, at a pace that ends with the last row block.
struct Prefetcher {
  const uint8_t* at;
  ptrdiff_t step;  // per quad

  template <class L>
  BELLPULL_INLINE void advance() {
    constexpr ptrdiff_t kMostPerQuad = L::kGroupBytes / L::kGroupTiles / kQuads;
    BELLPULL_UNROLL
    for (ptrdiff_t line = 0; line < kMostPerQuad; line += 64) {
      if (line == 0 || line < step) prefetch(at + line);
    }
    at += step;
  }
};

template <int R>
BELLPULL_INLINE void write(const Floats (&totals)[R][kVectors], const StripProduct& p, int row,
                           int output) {
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) {
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* out = p.out + ((row + r) * p.out_stride) + output + (v * kLanes);
      store(out, p.add ? widen(out) + totals[r][v] : totals[r][v]);
    }
  }
}

// Adds one scale's worth of a tile: all of it, or half where scales are split.
template <class L, int R>
BELLPULL_INLINE void add_part(Floats (&totals)[R][kVectors], const uint8_t* header,
                              const uint8_t* tile, int output, int part, const Block* in,
                              ptrdiff_t stride, Prefetcher& ahead) {
  constexpr int kPartQuads = L::kScales == Scales::Split ? kQuads / 2 : kQuads;
  Ints sums[R][kVectors];
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(in[r * stride].start[part]);
  BELLPULL_UNROLL
  for (int step = 0; step < kPartQuads; ++step) {
    const int quad = (part * kPartQuads) + step;
    ahead.advance<L>();
    const Words first = codes_of<L::kBits>(tile + (4 * output), quad);
    const Words second = codes_of<L::kBits>(tile + (4 * (output + kLanes)), quad);
    BELLPULL_UNROLL
    for (int r = 0; r < R; ++r) {
      const Ints activations = splat(load<int32_t>(in[r * stride].codes + (4 * quad)));
      sums[r][0] = dot<L::kBits>(sums[r][0], first, activations);
      sums[r][1] = dot<L::kBits>(sums[r][1], second, activations);
    }
  }
  const auto* factors =
      reinterpret_cast<const Half*>(L::kScales == Scales::Half ? tile + L::kCodeBytes : header);
  const auto* steps = reinterpret_cast<const int8_t*>(tile + L::kCodeBytes);
  Floats scales[kVectors];
  Floats minimums[kVectors] = {};
  BELLPULL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int at = output + (v * kLanes);
    scales[v] = widen(factors + at);
    if constexpr (L::kScales != Scales::Half) scales[v] *= widen(steps + (part * kTile) + at);
    if constexpr (L::kScales == Scales::WithMin) {
      minimums[v] = -widen(factors + kTile + at) * widen(steps + kTile + at);
    }
  }
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) {
    const Block& block = in[r * stride];
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[r][v] = fma(unbias(sums[r][v], block.scale, block.bias), scales[v], totals[r][v]);
      if constexpr (L::kScales == Scales::WithMin) {
        totals[r][v] = fma(minimums[v], splat(as<float>(block.start[1])), totals[r][v]);
      }
    }
  }
}

// R rows from `row` against kOutputs of the strip's rows from `output`.
template <class L, int R>
[[gnu::noinline]] const uint8_t* multiply_block(const StripProduct& p, int row, int output,
                                                Prefetcher ahead) {
  Floats totals[R][kVectors] = {};
  const ptrdiff_t tiles = p.tiles;
  for (ptrdiff_t index = 0; index < tiles; ++index) {
    const uint8_t* header = p.strip + (index / L::kGroupTiles * L::kGroupBytes);
    const uint8_t* tile = header + L::kHeaderBytes + (index % L::kGroupTiles * L::kTileBytes);
    if constexpr (L::kCoded) {
      const Block* in = static_cast<const Block*>(p.in) + (row * tiles) + index;
      add_part<L>(totals, header, tile, output, 0, in, tiles, ahead);
      if constexpr (L::kScales == Scales::Split) {
        add_part<L>(totals, header, tile, output, 1, in, tiles, ahead);
      }
    } else {
      const float* in = static_cast<const float*>(p.in) + (((row * tiles) + index) * kTile);
      const auto* weights = reinterpret_cast<const typename L::Element*>(tile) + output;
      for (int quad = 0; quad < kQuads; ++quad) {
        ahead.advance<L>();
        BELLPULL_UNROLL
        for (int column = 0; column < 4; ++column, weights += kTile, ++in) {
          const Floats first = widen(weights);
          const Floats second = widen(weights + kLanes);
          BELLPULL_UNROLL
          for (int r = 0; r < R; ++r) {
            const Floats activation = splat(in[r * tiles * kTile]);
            totals[r][0] = fma(first, activation, totals[r][0]);
            totals[r][1] = fma(second, activation, totals[r][1]);
          }
        }
      }
    }
  }
  write(totals, p, row, output);
  return ahead.at;
}

template <class L>
void multiply_strip(const StripProduct& p) {
  // As many rows as leave their sums in registers.
  constexpr int kRows = kRegisters == 32 ? 6 : 4;
  const int blocks = (p.rows + kRows - 1) / kRows;
  const ptrdiff_t steps = ptrdiff_t{blocks} * (kTile / kOutputs) * L::kGroupTiles * kQuads;
  Prefetcher ahead{p.next, (L::kGroupBytes + steps - 1) / steps};
  int row = 0;
  for (int block = 0; block < blocks; ++block) {
    const int rows = (p.rows - row) / (blocks - block);
    with_count<kRows>(rows, [&]<int R>(Count<R>) {
      for (int output = 0; output < kTile; output += kOutputs) {
        ahead.at = multiply_block<L, R>(p, row, output, ahead);
      }
    });
    row += rows;
  }
}

void multiply(const StripProduct& product) {
  with_layout(product.layout, [&]<class L>(L) { multiply_strip<L>(product); });
}

}  // namespace
}  // namespace bellpull::cpu
