// Matrix products. Each output is one chain of sums over the columns in order, so how rows are
// blocked together cannot change its bits.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

constexpr int kVectors = 2;  // of outputs, per row
constexpr int kOutputs = kVectors * kLanes;
// As many rows as leave their sums in registers.
constexpr int kBlockRows = kRegisters == 32 ? 6 : 4;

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

struct Tile {
  const uint8_t* header;
  const uint8_t* codes;
};

template <class L>
BELLPULL_INLINE Tile tile_at(const uint8_t* strip, size_t index) {
  const uint8_t* header = strip + (index / L::kGroupTiles * L::kGroupBytes);
  return {header, header + L::kHeaderBytes + (index % L::kGroupTiles * L::kTileBytes)};
}

template <class L>
BELLPULL_INLINE Floats scales_of(Tile tile, int part, int output) {
  const uint8_t* own = tile.codes + L::kCodeBytes;
  if constexpr (L::kScales == Scales::Half)
    return widen(reinterpret_cast<const Half*>(own) + output);
  return widen(reinterpret_cast<const Half*>(tile.header) + output) *
         widen(reinterpret_cast<const int8_t*>(own) + (part * kTile) + output);
}

// Negated.
template <class L>
BELLPULL_INLINE Floats minimums_of(Tile tile, int output) {
  return -widen(reinterpret_cast<const Half*>(tile.header) + kTile + output) *
         widen(reinterpret_cast<const int8_t*>(tile.codes + L::kCodeBytes) + kTile + output);
}

// Fetches this quad's share of Lines cache lines. A burst would stall the loads behind it.
template <int Lines>
BELLPULL_INLINE void fetch_ahead(const uint8_t* from, int quad) {
  BELLPULL_UNROLL
  for (int line = quad * Lines / kQuads; line < (quad + 1) * Lines / kQuads; ++line) {
    prefetch(from + (64 * line));
  }
}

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
template <class L, int R, int Lines>
BELLPULL_INLINE void add_part(Floats (&totals)[R][kVectors], Tile tile, int output, int part,
                              const Block* in, const uint8_t* ahead) {
  constexpr int kPartQuads = L::kScales == Scales::Split ? kQuads / 2 : kQuads;
  Ints sums[R][kVectors];
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(in[r].start[part]);
  BELLPULL_UNROLL
  for (int step = 0; step < kPartQuads; ++step) {
    const int quad = (part * kPartQuads) + step;
    fetch_ahead<Lines>(ahead, quad);
    const Words first = codes_of<L::kBits>(tile.codes + (4 * output), quad);
    const Words second = codes_of<L::kBits>(tile.codes + (4 * (output + kLanes)), quad);
    BELLPULL_UNROLL
    for (int r = 0; r < R; ++r) {
      const Ints activations = splat(load<int32_t>(in[r].codes + (4 * quad)));
      sums[r][0] = dot<L::kBits>(sums[r][0], first, activations);
      sums[r][1] = dot<L::kBits>(sums[r][1], second, activations);
    }
  }
  Floats scales[kVectors];
  Floats minimums[kVectors] = {};
  BELLPULL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int at = output + (v * kLanes);
    scales[v] = scales_of<L>(tile, part, at);
    if constexpr (L::kScales == Scales::WithMin) minimums[v] = minimums_of<L>(tile, at);
  }
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) {
    const Block& block = in[r];
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[r][v] = fma(unbias(sums[r][v], block.scale, block.bias), scales[v], totals[r][v]);
      if constexpr (L::kScales == Scales::WithMin) {
        totals[r][v] = fma(minimums[v], splat(as<float>(block.start[1])), totals[r][v]);
      }
    }
  }
}

// R rows from `row` against kOutputs of the strip's rows from `output`. Meanwhile it prefetches
// from `ahead` on, `step` bytes for each tile.
template <class L, int R, int Lines>
[[gnu::noinline]] void multiply_block(const StripProduct& p, int row, int output,
                                      const uint8_t* ahead, ptrdiff_t step) {
  Floats totals[R][kVectors] = {};
  const size_t tiles = p.tiles;
  const ptrdiff_t block_rows = p.block_rows;
  const uint8_t* strip = p.strip;
  const auto* blocks = static_cast<const Block*>(p.in) + (row * tiles);
  for (size_t index = 0; index < tiles; ++index, ahead += step) {
    const Tile tile = tile_at<L>(strip, index);
    if constexpr (L::kCoded) {
      add_part<L, R, Lines>(totals, tile, output, 0, blocks, ahead);
      if constexpr (L::kScales == Scales::Split) {
        add_part<L, R, Lines>(totals, tile, output, 1, blocks, ahead);
      }
      blocks += block_rows;
    } else {
      const float* in = static_cast<const float*>(p.in) + (((row * tiles) + index) * kTile);
      const auto* weights = reinterpret_cast<const typename L::Element*>(tile.codes) + output;
      for (int quad = 0; quad < kQuads; ++quad) {
        fetch_ahead<(Lines + kQuads - 1) / kQuads * kQuads>(ahead + (quad * step / kQuads), 0);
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
}

// Adds the columns that the quantiser took out of rows [row, end).
template <class L>
void add_outliers(const StripProduct& p, int row, int end) {
  const Ints start = splat(kMagicBits - (kZeroOf<L> * kOutlierCode));
  const uint8_t* strip = p.strip;
  const Outliers* all = p.outliers;
  const ptrdiff_t stride = p.out_stride;
  for (float* out = p.out + (row * stride); row < end; ++row, out += stride) {
    Floats totals[kTileVectors];
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) totals[v] = widen(out + (v * kLanes));
    BELLPULL_UNROLL
    for (const Outlier& outlier : all[row].each) {
      const Tile tile = tile_at<L>(strip, outlier.tile);
      BELLPULL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const int output = v * kLanes;
        const Words codes = codes_of<L::kBits>(tile.codes + (4 * output), outlier.quad & 7);
        const Ints sums = dot<L::kBits>(start, codes, splat(outlier.codes));
        const int part = L::kScales == Scales::Split ? outlier.quad / 4 : 0;
        totals[v] = fma(unbias(sums, outlier.scale, outlier.bias), scales_of<L>(tile, part, output),
                        totals[v]);
        if constexpr (L::kScales == Scales::WithMin) {
          totals[v] =
              fma(minimums_of<L>(tile, output), splat(outlier.scale * kOutlierCode), totals[v]);
        }
      }
    }
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) store(out + (v * kLanes), totals[v]);
  }
}

// The next strip is fetched at an even pace that ends with the last block of rows, so that
// reading memory and arithmetic overlap at any number of rows.
template <class L>
void multiply_strip(const StripProduct& p) {
  constexpr ptrdiff_t kPasses = kTile / kOutputs;
  constexpr ptrdiff_t kBytes = ((L::kGroupBytes / L::kGroupTiles) + kPasses - 1) / kPasses;
  constexpr int kMostLines = (kBytes + 63) / 64;
  constexpr int kHalfLines = (kMostLines + 1) / 2;
  constexpr int kFewLines = (kMostLines + 7) / 8;
  const int blocks = (p.rows + p.block_rows - 1) / p.block_rows;
  const ptrdiff_t step = (kBytes + blocks - 1) / blocks;
  const uint8_t* ahead = p.next;
  for (int row = 0; row < p.rows; row += p.block_rows) {
    const int rows = p.rows - row < p.block_rows ? p.rows - row : p.block_rows;
    with_count<kBlockRows>(rows, [&]<int R>(Count<R>) {
      auto* block =
          blocks == 1 ? multiply_block<L, R, kMostLines> : multiply_block<L, R, kHalfLines>;
      if (R == kBlockRows && blocks >= 8) block = multiply_block<L, kBlockRows, kFewLines>;
      for (int output = 0; output < kTile; output += kOutputs, ahead += step * p.tiles) {
        block(p, row, output, ahead, step);
      }
    });
    if constexpr (L::kCoded) add_outliers<L>(p, row, row + rows);
  }
}

void multiply(const StripProduct& product) {
  with_layout(product.layout, [&]<class L>(L) { multiply_strip<L>(product); });
}

}  // namespace
}  // namespace bellpull::cpu
