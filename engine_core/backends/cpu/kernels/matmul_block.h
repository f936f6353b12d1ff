// The matmul's micro-kernel: a few rows against some tiles, with all sums in registers. Each output
// is one chain of sums over the columns in order, so no split of the work changes its bits.
#pragma once

#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/tiles.h"
#include "backends/cpu/strip.h"

namespace bellpull::cpu {
namespace {

constexpr int kVectors = 2;  // of outputs, per row
constexpr int kOutputs = kVectors * kLanes;
constexpr ptrdiff_t kPasses = kTile / kOutputs;

struct Pass {
  const uint8_t* strip;  // for its levels
  const uint8_t* tiles;
  size_t count;
  const void* in;
  ptrdiff_t in_stride;   // ActivationBlocks from tile to tile, or floats from row to row
  const float* carried;  // [row][32]: the sums over earlier columns, if there are any
  float* out;
  ptrdiff_t out_stride;
  bool add;
  // The kernel prefetches from `ahead` on, `step` bytes for each tile.
  const uint8_t* ahead;
  ptrdiff_t step;
};

// A pass prefetches in several streams, because the processor's own prefetcher then follows each
// within its page, and more cache lines are on their way than the instructions alone would ask for.
constexpr int kStreamLines = 3;  // for each tile
template <int Lines>
constexpr int kStreams = (Lines + kStreamLines - 1) / kStreamLines;

struct Ahead {
  const uint8_t* first;
  ptrdiff_t apart;  // from stream to stream
};

// Fetches this quad's share of Lines cache lines. A burst would stall the loads behind it.
template <int Lines>
BELLPULL_INLINE void fetch_ahead(Ahead ahead, int quad) {
  constexpr int kCount = kStreams<Lines>;
  constexpr int kAll = (Lines + kCount - 1) / kCount * kCount;
  BELLPULL_UNROLL
  for (int line = quad * kAll / kQuads; line < (quad + 1) * kAll / kQuads; ++line) {
    prefetch(ahead.first + (line % kCount * ahead.apart) + (ptrdiff_t{64} * (line / kCount)));
  }
}

// Calls use(r, v) for each of R rows' vectors.
template <int R, class Use>
BELLPULL_INLINE void for_vectors(const Use& use) {
  BELLPULL_UNROLL
  for (int i = 0; i < R * kVectors; ++i) use(i / kVectors, i % kVectors);
}

template <class L, int R>
BELLPULL_INLINE void add_sums(Floats (&totals)[R][kVectors], const Ints (&sums)[R][kVectors],
                              Tile tile, int output, int part, const ActivationBlock* in) {
  const Terms terms[kVectors] = {terms_of<L>(tile, part, output),
                                 terms_of<L>(tile, part, output + kLanes)};
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) {
    BELLPULL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats sum =
          unbias(end_dots<L::kSmall>(sums[r][v]), in[r].scale, bias_of<L>(in[r], part));
      totals[r][v] = fma(sum, terms[v].scale, totals[r][v]);
      if constexpr (L::kMinimum) {
        totals[r][v] = fma(terms[v].offset, splat(total_of(in[r], part)), totals[r][v]);
      }
    }
  }
}

// `sums` are of 16 bits, and `total` is that of the activations.
template <class L>
BELLPULL_INLINE Floats add_in_group(Floats earlier, Ints sums, const GroupTerms& terms, float scale,
                                    float total) {
  const Floats sum = fma(to_floats(dot_pairs(sums, terms.scale)), splat(scale), earlier);
  return L::kMinimum ? fma(terms.offset, splat(total), sum) : sum;
}

// Adds one part of a tile: the columns that share a scale. `fetch(quad)` prefetches meanwhile.
template <class L, int R, class Fetch>
BELLPULL_INLINE void add_part(Floats (&totals)[R][kVectors], Tile tile, const Group* groups,
                              CodeReader<L> (&codes)[kVectors], int output, int part,
                              const ActivationBlock* in, const Fetch& fetch) {
  constexpr int kPartQuads = kQuads / L::kParts;
  Ints sums[R][kVectors];
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(start_of<L>(in[r], part));
  BELLPULL_UNROLL
  for (int step = 0; step < kPartQuads; ++step) {
    const int quad = (part * kPartQuads) + step;
    fetch(quad);
    const Words first = codes[0].quad(quad, true);
    const Words second = codes[1].quad(quad, true);
    BELLPULL_UNROLL
    for (int r = 0; r < R; ++r) {
      const Ints activations = splat(load<int32_t>(in[r].codes + (4 * quad)));
      sums[r][0] = add_dot<L::kSmall>(sums[r][0], first, activations);
      sums[r][1] = add_dot<L::kSmall>(sums[r][1], second, activations);
    }
  }
  if constexpr (kSumsGroups<L>) {
    const GroupTerms terms[kVectors] = {group_terms_of<L>(tile, groups[0], part, output),
                                        group_terms_of<L>(tile, groups[1], part, output + kLanes)};
    for_vectors<R>([&](int r, int v) __attribute__((always_inline)) {
      totals[r][v] =
          add_in_group<L>(totals[r][v], sums[r][v], terms[v], in[r].scale, total_of(in[r], part));
    });
  } else {
    add_sums<L>(totals, sums, tile, output, part, in);
  }
}

template <class L, int R, int Lines>
BELLPULL_INLINE void add_floats(Floats (&totals)[R][kVectors], Tile tile, int output,
                                const float* in, ptrdiff_t stride, const uint8_t* ahead,
                                ptrdiff_t step) {
  const auto* weights = reinterpret_cast<const typename L::Element*>(tile.codes) + output;
  for (int quad = 0; quad < kQuads; ++quad) {
    BELLPULL_UNROLL
    for (ptrdiff_t line = 0; line < (Lines + kQuads - 1) / kQuads; ++line) {
      prefetch(ahead + (quad * step / kQuads) + (64 * line));
    }
    BELLPULL_UNROLL
    for (int column = 0; column < 4; ++column, weights += kTile, ++in) {
      const Floats first = widen(weights);
      const Floats second = widen(weights + kLanes);
      BELLPULL_UNROLL
      for (int r = 0; r < R; ++r) {
        const Floats activation = splat(in[r * stride]);
        totals[r][0] = fma(first, activation, totals[r][0]);
        totals[r][1] = fma(second, activation, totals[r][1]);
      }
    }
  }
}

// Calls use(run) for each tile of a group. Where a run's bits lie in a compact block depends on its
// number, so that is made a constant. Grids take so many instructions that eight copies would not
// stay in the processor's cache.
template <class L, class Use>
BELLPULL_INLINE void for_runs(const Use& use) {
  if constexpr (L::kCompact && !L::kGrid) {
    BELLPULL_UNROLL
    for (unsigned run = 0; run < L::kGroupTiles; ++run) use(run);
  } else {
#pragma GCC unroll 1
    for (unsigned run = 0; run < L::kGroupTiles; ++run) use(run);
  }
}

template <class L, int R, int Lines>
BELLPULL_INLINE void add_tiles(Floats (&totals)[R][kVectors], const Pass& p, int output) {
  const uint8_t* tiles = p.tiles;
  const uint8_t* ahead = p.ahead;
  const ptrdiff_t step = p.step;
  const ptrdiff_t stride = p.in_stride;
  const size_t count = p.count;
  const Levels levels = levels_of<L>(p.strip);
  const auto* in = static_cast<const ActivationBlock*>(p.in);
  const ptrdiff_t each = (step + kStreams<Lines> - 1) / kStreams<Lines>;
  const ptrdiff_t apart = each * static_cast<ptrdiff_t>(count);
  // A grid's indices are stored a whole tile before they are loaded.
  PointIndices indices[2][kVectors];
  auto store_ahead = [&](size_t index, PointIndices* to) __attribute__((always_inline)) {
    store_indices<L>(tile_at<L>(tiles, index), output, to[0]);
    store_indices<L>(tile_at<L>(tiles, index), output + kLanes, to[1]);
  };
  store_ahead(0, indices[0]);
  size_t index = 0;
  auto add_tile = [&](Floats(&to)[R][kVectors], Tile tile,
                      const Group* groups) __attribute__((always_inline)) {
    const size_t turn = index++ % 2;
    if (L::kGrid && index < count) store_ahead(index, indices[1 - turn]);
    CodeReader<L> codes[kVectors] = {{tile, output, levels, indices[turn][0]},
                                     {tile, output + kLanes, levels, indices[turn][1]}};
    auto fetch = [&](int quad)
                     __attribute__((always_inline)) { fetch_ahead<Lines>({ahead, apart}, quad); };
    add_part<L, R>(to, tile, groups, codes, output, 0, in, fetch);
    if constexpr (L::kParts == 2) add_part<L, R>(to, tile, groups, codes, output, 1, in, fetch);
    ahead += each;
    in += stride;
  };
  const uint8_t* end = tile_at<L>(tiles, count).header;
  for (const uint8_t* group = tiles; group < end; group += L::kGroupBytes) {
    const Group groups[kVectors] = {group_of<L>(tile_in<L>(group, 0), output),
                                    group_of<L>(tile_in<L>(group, 0), output + kLanes)};
    Floats in_group[R][kVectors] = {};
    for_runs<L>([&](unsigned run) __attribute__((always_inline)) {
      add_tile(kSumsGroups<L> ? in_group : totals, tile_in<L>(group, run), groups);
    });
    if constexpr (kSumsGroups<L>) {
      for_vectors<R>([&](int r, int v) __attribute__((always_inline)) {
        totals[r][v] = fma(in_group[r][v], groups[v].factor, totals[r][v]);
      });
    }
  }
}

template <int R>
BELLPULL_INLINE void put_totals(const Floats (&totals)[R][kVectors], float* first, ptrdiff_t stride,
                                bool add) {
  for_vectors<R>([&](int r, int v) {
    float* out = first + (r * stride) + (v * kLanes);
    store(out, add ? widen(out) + totals[r][v] : totals[r][v]);
  });
}

// R rows against kOutputs of the strip's rows from `output`.
template <class L, int R, int Lines>
BELLPULL_OUTLINE void matmul_block(const Pass& p, int output) {
  Floats totals[R][kVectors] = {};
  if (p.carried != nullptr) {
    for_vectors<R>([&](int r, int v) {
      totals[r][v] = widen(p.carried + (r * kTile) + output + (v * kLanes));
    });
  }
  // The results' cache lines are often with another core, or in memory, so they are fetched early.
  for_vectors<R>([&](int r, int v) {
    __builtin_prefetch(p.out + output + (r * p.out_stride) + (v * kLanes), 1);
  });
  if constexpr (L::kQuantized) {
    add_tiles<L, R, Lines>(totals, p, output);
  } else {
    const uint8_t* tiles = p.tiles;
    const uint8_t* ahead = p.ahead;
    const ptrdiff_t step = p.step;
    const ptrdiff_t stride = p.in_stride;
    const size_t count = p.count;
    const auto* in = static_cast<const float*>(p.in);
    for (size_t index = 0; index < count; ++index, ahead += step, in += kTile) {
      add_floats<L, R, Lines>(totals, tile_at<L>(tiles, index), output, in, stride, ahead, step);
    }
  }
  put_totals(totals, p.out + output, p.out_stride, p.add);
}

template <class L>
BELLPULL_INLINE Floats add_outlier(Floats total, const Outlier& outlier, Words codes, int zero,
                                   Tile tile, int output) {
  const int part = (outlier.quad & 7) * L::kParts / kQuads;
  const float activation = outlier.scale * kOutlierCode;
  if constexpr (kSumsGroups<L>) {
    const Ints start = splat(L::kCentred ? (-zero * kOutlierCode) & 0xFFFF : 0);
    const Ints sums = add_dot<true>(start, codes, splat(outlier.codes));
    const Group group = group_of<L>(tile, output);
    const GroupTerms terms = group_terms_of<L>(tile, group, part, output);
    return fma(add_in_group<L>(Floats{}, sums, terms, outlier.scale, activation), group.factor,
               total);
  } else {
    const Ints start = splat(kMagicBits - (zero * kOutlierCode));
    const Ints sums = dot<L::kSmall>(start, codes, splat(outlier.codes));
    const Terms terms = terms_of<L>(tile, part, output);
    total = fma(unbias(sums, outlier.scale, outlier.bias), terms.scale, total);
    return L::kMinimum ? fma(terms.offset, splat(activation), total) : total;
  }
}

// Adds the outliers (see strip.h) of rows [row, end). `zero` is kZeroOf the weights' own layout.
template <class L>
BELLPULL_OUTLINE void add_outliers(const StripMatmul& p, const uint8_t* strip, int zero, int row,
                                   int end) {
  const Levels levels = levels_of<L>(strip);
  const Outliers* all = p.outliers;
  const ptrdiff_t stride = p.out_stride;
  for (float* out = p.out + (row * stride); row < end; ++row, out += stride) {
    Floats totals[kTileVectors];
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) totals[v] = widen(out + (v * kLanes));
    for (int taken = 0; taken < kOutliersOf<L>; ++taken) {
      const Outlier& outlier = all[row].each[taken];
      const Tile tile = tile_at<L>(strip + L::kLevelBytes, outlier.tile);
      const int quad = outlier.quad & 7;
      PointIndices indices[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) store_indices<L>(tile, v * kLanes, indices[v]);
      BELLPULL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Words codes = CodeReader<L>(tile, v * kLanes, levels, indices[v]).quad(quad, false);
        totals[v] = add_outlier<L>(totals[v], outlier, codes, zero, tile, v * kLanes);
      }
    }
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) store(out + (v * kLanes), totals[v]);
  }
}

}  // namespace
}  // namespace bellpull::cpu
