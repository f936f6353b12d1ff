// Products of 16-bit integers, for each instruction set. A lane holds a pair of them.
//
// add_pair_products(total, a, b) adds to each lane both products of its pairs, and `end_pairs`
// gives the lanes' sums. x86 does twice as many of these in a cycle as it does products of floats.
#pragma once

#include "backends/cpu/kernels/dot.h"

namespace bellpull::cpu {
namespace {

BELLPULL_INLINE Ints load_pairs(const int16_t* from) { return load<Ints>(from); }

BELLPULL_INLINE Ints load_pairs(const int8_t* from) {
#ifdef BELLPULL_AVX512
  return as<Ints>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(BELLPULL_AVX2)
  return as<Ints>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  return as<Ints>(__builtin_convertvector(load<VectorOf<int8_t, 2 * kLanes>::Type>(from), Shorts));
#endif
}

BELLPULL_INLINE void narrow(int16_t* to, Ints a) {
#ifdef BELLPULL_AVX2
  const auto all = as<__m256i>(a);
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  store(to, __builtin_convertvector(a, VectorOf<int16_t>::Type));
#endif
}

#ifdef BELLPULL_NEON

// Each product has a lane of its own until the end.
struct PairSums {
  int32x4_t low, high;
};

BELLPULL_INLINE PairSums add_pair_products(PairSums total, Ints a, Ints b) {
  const auto x = as<int16x8_t>(a);
  const auto y = as<int16x8_t>(b);
  return {vmlal_s16(total.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(total.high, x, y)};
}
BELLPULL_INLINE Ints end_pairs(PairSums total) { return vpaddq_s32(total.low, total.high); }

#else

using PairSums = Ints;

BELLPULL_INLINE PairSums add_pair_products(PairSums total, Ints a, Ints b) {
#ifdef BELLPULL_VNNI
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));  // see `dot`
  return total;
#else
  return settled(total + dot_pairs(a, b));
#endif
}
BELLPULL_INLINE Ints end_pairs(PairSums total) { return total; }

#endif

}  // namespace
}  // namespace bellpull::cpu
