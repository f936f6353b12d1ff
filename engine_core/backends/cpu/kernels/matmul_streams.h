// The matmul of so few rows that it waits for memory. It takes a tile of each of several strips in
// turn, since the processor's own prefetcher reads several streams faster than one. Its chains of
// sums are those of `matmul_block`.
#pragma once

#include "backends/cpu/kernels/matmul_block.h"

namespace bellpull::cpu {
namespace {

// How far each stream is prefetched. Zen 3 is slower with more.
constexpr ptrdiff_t kStreamAheadBytes = 640;
constexpr ptrdiff_t kFloatAheadBytes = 320;

// What one pass over one strip carries from tile to tile.
template <int R>
struct StreamPass {
  Floats totals[R][kVectors];
  Floats in_group[R][kVectors];
  Group groups[kVectors];
};
template <int R>
using StreamPasses = StreamPass<R>[kMaxStreams][kPasses];

// The compiler would otherwise gather a tile's prefetches into one burst, most of which is dropped.
BELLPULL_INLINE void prefetch_now(const void* line) {
  __builtin_prefetch(line);
  asm volatile("");
}

template <class L, int R>
BELLPULL_INLINE void stream_tile(StreamPass<R>& pass, const StripMatmul& p, Tile tile,
                                 ptrdiff_t index, int output) {
  constexpr ptrdiff_t kLines = (L::kTileBytes + (64 * kPasses) - 1) / (64 * kPasses);
  const uint8_t* ahead = tile.codes + kStreamAheadBytes + (output / kOutputs * kLines * 64);
  auto fetch = [&](int quad) __attribute__((always_inline)) {
    BELLPULL_UNROLL
    for (ptrdiff_t line = quad * kLines / kQuads; line < (quad + 1) * kLines / kQuads; ++line)
      prefetch_now(ahead + (64 * line));
  };
  auto& kept = kSumsGroups<L> ? pass.in_group : pass.totals;
  Floats sums[R][kVectors];
  for_vectors<R>([&](int r, int v) { sums[r][v] = kept[r][v]; });
  const PointIndices none{};
  const Levels levels = levels_of<L>(p.strip);
  CodeReader<L> codes[kVectors] = {{tile, output, levels, none},
                                   {tile, output + kLanes, levels, none}};
  const ActivationBlock* in = static_cast<const ActivationBlock*>(p.in) + (index * R);
  BELLPULL_UNROLL
  for (int part = 0; part < L::kParts; ++part)
    add_part<L, R>(sums, tile, pass.groups, codes, output, part, in, fetch);
  for_vectors<R>([&](int r, int v) { kept[r][v] = sums[r][v]; });
}

// Floats need few registers, so all of a tile's passes go together.
template <class L, int R>
BELLPULL_INLINE void stream_floats(StreamPass<R> (&passes)[kPasses], const StripMatmul& p,
                                   ptrdiff_t index) {
  const auto* weights =
      reinterpret_cast<const typename L::Element*>(p.strip) + (index * kTile * kTile);
  const float* in = static_cast<const float*>(p.in) + (index * kTile);
  const ptrdiff_t stride = ptrdiff_t{p.tiles} * kTile;
  Floats sums[kPasses][R][kVectors];
  for (int at = 0; at < kPasses; ++at)
    for_vectors<R>([&](int r, int v) { sums[at][r][v] = passes[at].totals[r][v]; });
#pragma GCC unroll 2
  for (int column = 0; column < kTile; ++column, weights += kTile) {
    for (size_t line = 0; line < kTile * sizeof(*weights); line += 64)
      prefetch_now(reinterpret_cast<const uint8_t*>(weights) + kFloatAheadBytes + line);
    BELLPULL_UNROLL
    for (ptrdiff_t at = 0; at < kPasses; ++at) {
      for_vectors<R>([&](int r, int v) __attribute__((always_inline)) {
        sums[at][r][v] = fma(widen(weights + (at * kOutputs) + (v * kLanes)),
                             splat(in[(r * stride) + column]), sums[at][r][v]);
      });
    }
  }
  for (int at = 0; at < kPasses; ++at)
    for_vectors<R>([&](int r, int v) { passes[at].totals[r][v] = sums[at][r][v]; });
}

// Calls use(pass, its strip's operands, its first output) for each pass over each strip.
template <int R, class Use>
BELLPULL_INLINE void for_passes(StreamPasses<R>& passes, const StripMatmul* strips, int count,
                                const Use& use) {
#pragma GCC unroll 1
  for (int s = 0; s < count; ++s) {
    BELLPULL_UNROLL
    for (int at = 0; at < kPasses; ++at) use(passes[s][at], strips[s], at * kOutputs);
  }
}

template <class L, int R>
BELLPULL_INLINE void stream_group(StreamPasses<R>& passes, const StripMatmul* strips, int count,
                                  ptrdiff_t group) {
  const ptrdiff_t start = L::kLevelBytes + (group * L::kGroupBytes);
  if constexpr (kSumsGroups<L>) {
    for_passes(passes, strips, count, [&](StreamPass<R>& pass, const StripMatmul& p, int output) {
      for (int v = 0; v < kVectors; ++v)
        pass.groups[v] = group_of<L>(tile_in<L>(p.strip + start, 0), output + (v * kLanes));
      for_vectors<R>([&](int r, int v) { pass.in_group[r][v] = Floats{}; });
    });
  }
#pragma GCC unroll 1
  for (unsigned run = 0; run < L::kGroupTiles; ++run) {
    auto add = [&](StreamPass<R>& pass, const StripMatmul& p, int output)
                   __attribute__((always_inline)) {
                     stream_tile<L>(pass, p, tile_in<L>(p.strip + start, run),
                                    (group * L::kGroupTiles) + run, output);
                   };
    for_passes(passes, strips, count, add);
  }
  if constexpr (kSumsGroups<L>) {
    for_passes(passes, strips, count, [](StreamPass<R>& pass, const StripMatmul&, int) {
      for_vectors<R>([&](int r, int v) {
        pass.totals[r][v] = fma(pass.in_group[r][v], pass.groups[v].factor, pass.totals[r][v]);
      });
    });
  }
}

template <class L, int R>
BELLPULL_OUTLINE void stream_strips(const StripMatmul* strips, int count) {
  StreamPasses<R> passes = {};
  for (ptrdiff_t group = 0; group < strips->tiles / L::kGroupTiles; ++group) {
    if constexpr (L::kQuantized) {
      stream_group<L>(passes, strips, count, group);
    } else {
      for (int s = 0; s < count; ++s) stream_floats<L>(passes[s], strips[s], group);
    }
  }
  for_passes(passes, strips, count, [](StreamPass<R>& pass, const StripMatmul& p, int output) {
    put_totals(pass.totals, p.out + output, p.out_stride, p.add);
  });
  if constexpr (L::kQuantized) {
    for (int s = 0; s < count; ++s) add_outliers<L>(strips[s], strips[s].strip, kZeroOf<L>, 0, R);
  }
}

}  // namespace
}  // namespace bellpull::cpu
