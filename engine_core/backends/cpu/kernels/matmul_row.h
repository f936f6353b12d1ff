// The matmul of a lone row, which waits for memory. It takes a tile of each of several strips in
// turn, since the processor's own prefetcher reads several streams faster than one. Its chains of
// sums are those of `matmul_block`.
#pragma once

#include "backends/cpu/kernels/matmul_block.h"

namespace bellpull::cpu {
namespace {

// How far each stream is prefetched. Zen 3 is slower with more.
constexpr ptrdiff_t kRowAheadBytes = 640;
constexpr ptrdiff_t kFloatAheadBytes = 320;

// What one pass over one strip carries from tile to tile.
struct RowPass {
  Floats totals[1][kVectors];
  Floats in_group[1][kVectors];
  Group groups[kVectors];
};
using RowPasses = RowPass[kMaxStreams][kPasses];

// The compiler would otherwise gather a tile's prefetches into one burst, most of which is dropped.
BELLPULL_INLINE void prefetch_now(const void* line) {
  __builtin_prefetch(line);
  asm volatile("");
}

template <class L>
BELLPULL_INLINE void add_row_tile(RowPass& pass, const StripMatmul& p, Tile tile, ptrdiff_t index,
                                  int output) {
  constexpr ptrdiff_t kLines = (L::kTileBytes + (64 * kPasses) - 1) / (64 * kPasses);
  const uint8_t* ahead = tile.codes + kRowAheadBytes + (output / kOutputs * kLines * 64);
  auto fetch = [&](int quad) __attribute__((always_inline)) {
    BELLPULL_UNROLL
    for (ptrdiff_t line = quad * kLines / kQuads; line < (quad + 1) * kLines / kQuads; ++line)
      prefetch_now(ahead + (64 * line));
  };
  Floats* kept = kSumsGroups<L> ? pass.in_group[0] : pass.totals[0];
  Floats sums[1][kVectors] = {{kept[0], kept[1]}};
  const PointIndices none{};
  const Levels levels = levels_of<L>(p.strip);
  CodeReader<L> codes[kVectors] = {{tile, output, levels, none},
                                   {tile, output + kLanes, levels, none}};
  const ActivationBlock* in = static_cast<const ActivationBlock*>(p.in) + index;
  BELLPULL_UNROLL
  for (int part = 0; part < L::kParts; ++part)
    add_part<L, 1>(sums, tile, pass.groups, codes, output, part, in, fetch);
  kept[0] = sums[0][0];
  kept[1] = sums[0][1];
}

// Floats need few registers, so all of a tile's passes go together.
template <class L>
BELLPULL_INLINE void add_row_floats(RowPass (&passes)[kPasses], const StripMatmul& p,
                                    ptrdiff_t index) {
  const auto* weights =
      reinterpret_cast<const typename L::Element*>(p.strip) + (index * kTile * kTile);
  const float* in = static_cast<const float*>(p.in) + (index * kTile);
  Floats sums[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) sums[v] = passes[v / kVectors].totals[0][v % kVectors];
#pragma GCC unroll 2
  for (int column = 0; column < kTile; ++column, weights += kTile) {
    for (size_t line = 0; line < kTile * sizeof(*weights); line += 64)
      prefetch_now(reinterpret_cast<const uint8_t*>(weights) + kFloatAheadBytes + line);
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      sums[v] = fma(widen(weights + (v * kLanes)), splat(in[column]), sums[v]);
  }
  for (int v = 0; v < kTileVectors; ++v) passes[v / kVectors].totals[0][v % kVectors] = sums[v];
}

// Calls use(pass, its strip's operands, its first output) for each pass over each strip.
template <class Use>
BELLPULL_INLINE void for_passes(RowPasses& passes, const StripMatmul* strips, int count,
                                const Use& use) {
#pragma GCC unroll 1
  for (int s = 0; s < count; ++s) {
    BELLPULL_UNROLL
    for (int at = 0; at < kPasses; ++at) use(passes[s][at], strips[s], at * kOutputs);
  }
}

template <class L>
BELLPULL_INLINE void add_row_group(RowPasses& passes, const StripMatmul* strips, int count,
                                   ptrdiff_t group) {
  const ptrdiff_t start = L::kLevelBytes + (group * L::kGroupBytes);
  if constexpr (kSumsGroups<L>) {
    for_passes(passes, strips, count, [&](RowPass& pass, const StripMatmul& p, int output) {
      for (int v = 0; v < kVectors; ++v) {
        pass.groups[v] = group_of<L>(tile_in<L>(p.strip + start, 0), output + (v * kLanes));
        pass.in_group[0][v] = Floats{};
      }
    });
  }
#pragma GCC unroll 1
  for (unsigned run = 0; run < L::kGroupTiles; ++run) {
    auto add = [&](RowPass& pass, const StripMatmul& p, int output) __attribute__((always_inline)) {
      add_row_tile<L>(pass, p, tile_in<L>(p.strip + start, run), (group * L::kGroupTiles) + run,
                      output);
    };
    for_passes(passes, strips, count, add);
  }
  if constexpr (kSumsGroups<L>) {
    for_passes(passes, strips, count, [](RowPass& pass, const StripMatmul&, int) {
      for (int v = 0; v < kVectors; ++v)
        pass.totals[0][v] = fma(pass.in_group[0][v], pass.groups[v].factor, pass.totals[0][v]);
    });
  }
}

template <class L>
BELLPULL_OUTLINE void matmul_row_of(const StripMatmul* strips, int count) {
  RowPasses passes = {};
  for (ptrdiff_t group = 0; group < strips->tiles / L::kGroupTiles; ++group) {
    if constexpr (L::kQuantized) {
      add_row_group<L>(passes, strips, count, group);
    } else {
      for (int s = 0; s < count; ++s) add_row_floats<L>(passes[s], strips[s], group);
    }
  }
  for_passes(passes, strips, count, [](RowPass& pass, const StripMatmul& p, int output) {
    put_totals(pass.totals, p.out + output, 0, p.add);
  });
  if constexpr (L::kQuantized) {
    for (int s = 0; s < count; ++s) add_outliers<L>(strips[s], strips[s].strip, kZeroOf<L>, 0, 1);
  }
}

}  // namespace
}  // namespace bellpull::cpu
