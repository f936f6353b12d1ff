// The two products of a LoRA adapter. Each result is one chain of sums, whatever rows are beside
// it.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

constexpr int kRanksTogether = kRegisters / 8;

template <class Code, int R, int Ranks>
BELLPULL_INLINE void shrink_ranks(const Shrink& s, int first) {
  const ptrdiff_t columns = s.columns;
  const Code* codes = reinterpret_cast<const Code*>(s.codes) + (first * columns);
  Floats sums[R][Ranks] = {};
  for (ptrdiff_t column = 0; column < columns; column += kLanes) {
    prefetch(codes + ((columns + column) * Ranks));
    if constexpr (sizeof(Code) * Ranks * kLanes > 64)
      prefetch(codes + ((columns + column) * Ranks) + (64 / sizeof(Code)));
    BELLPULL_UNROLL
    for (int k = 0; k < Ranks; ++k) {
      const Floats weights = widen(codes + (k * columns) + column);
      BELLPULL_UNROLL
      for (int r = 0; r < R; ++r) sums[r][k] = fma(weights, widen(s.in[r] + column), sums[r][k]);
    }
  }
  BELLPULL_UNROLL
  for (int r = 0; r < R; ++r) {
    BELLPULL_UNROLL
    for (int k = 0; k < Ranks; ++k)
      s.out[(r * s.rank) + first + k] = sum(sums[r][k]) * s.units[first + k] * s.scales[r];
  }
}

template <class Code, int R>
void shrink_with(const Shrink& s) {
  int first = 0;
  for (; first + kRanksTogether <= s.rank; first += kRanksTogether)
    shrink_ranks<Code, R, kRanksTogether>(s, first);
  for (; first < s.rank; ++first) shrink_ranks<Code, R, 1>(s, first);
}

void shrink(const Shrink& s) {
  with_count<kShrinkRows>(s.count, [&]<int R>(Count<R>) {
    s.is_int8 ? shrink_with<int8_t, R>(s) : shrink_with<Half, R>(s);
  });
}

template <class Code, int R>
BELLPULL_INLINE void expand_rows(const Expand& e, int first) {
  const float* in = e.in + (ptrdiff_t{first} * e.rank);
  for (int output = 0; output < kTile; output += 2 * kLanes) {
    const Code* codes = reinterpret_cast<const Code*>(e.codes) + output;
    Floats sums[R][2] = {};
    for (int k = 0; k < e.rank; ++k, codes += kTile) {
      const Floats low = widen(codes);
      const Floats high = widen(codes + kLanes);
      BELLPULL_UNROLL
      for (int r = 0; r < R; ++r) {
        const Floats factor = splat(in[(r * e.rank) + k]);
        sums[r][0] = fma(low, factor, sums[r][0]);
        sums[r][1] = fma(high, factor, sums[r][1]);
      }
    }
    BELLPULL_UNROLL
    for (int r = 0; r < R; ++r) {
      float* out = e.out + ((e.rows[first + r].row - e.first_row) * e.out_stride) + output;
      store(out, widen(out) + sums[r][0]);
      store(out + kLanes, widen(out + kLanes) + sums[r][1]);
    }
  }
}

void expand(const Expand& e) {
  for (int first = 0; first < e.count; first += kBlockRows) {
    with_count<kBlockRows>(e.count - first, [&]<int R>(Count<R>) {
      e.is_int8 ? expand_rows<int8_t, R>(e, first) : expand_rows<Half, R>(e, first);
    });
  }
}

}  // namespace
}  // namespace bellpull::cpu
