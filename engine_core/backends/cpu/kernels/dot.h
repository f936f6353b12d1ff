// Integer dot products, for each instruction set.
//
// dot<Small>(total, codes, activations) adds to each lane the product of its 4 unsigned codes and 4
// signed activations. Small codes are under 64. With kCentresBytes, 128 is first taken off others.
//
// Sets with kSumsIn16Bits have no such instruction: `pair_products` sums a lane's two pairs apart,
// and `dot_pairs` joins them. For small codes that can wait until a part's end, because their sums
// may wrap on the way. Larger ones need each pair of activations to sum to 128 at most. `settled`
// stops the compiler from regrouping those sums, which would run it out of registers.
#pragma once

#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;
using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::Type;

// Of lanes that each hold two 16-bit integers.
BELLPULL_INLINE Ints firsts_of(Ints pairs) { return as<Ints>(as<Words>(pairs) << 16) >> 16; }
BELLPULL_INLINE Ints seconds_of(Ints pairs) { return pairs >> 16; }

BELLPULL_INLINE Ints dot_pairs(Ints a, Ints b) {
#ifdef BELLPULL_AVX512
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
#elif defined(BELLPULL_AVX2)
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
#elif defined(__SSE2__)
  return __builtin_ia32_pmaddwd128(as<Shorts>(a), as<Shorts>(b));
#else
  return (firsts_of(a) * firsts_of(b)) + (seconds_of(a) * seconds_of(b));
#endif
}

#ifdef BELLPULL_AVX512

constexpr bool kCentresBytes = false;

#ifdef BELLPULL_VNNI

constexpr bool kSumsIn16Bits = false;

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  // With the intrinsic, GCC 12 copies the accumulator before and after each product.
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(activations));
  return total;
}

#else

constexpr bool kSumsIn16Bits = true;

BELLPULL_INLINE UnsignedShorts pair_products(Words codes, Ints activations) {
  return as<UnsignedShorts>(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(activations)));
}
BELLPULL_INLINE Ints settled(Ints total) {
  asm("" : "+v"(total));
  return total;
}

#endif

BELLPULL_INLINE Words load_table(const uint8_t* from) {
  return as<Words>(_mm512_broadcast_i32x4(load<__m128i>(from)));
}
BELLPULL_INLINE Words look_up(Words table, Words nibbles) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(nibbles)));
}

#elif defined(BELLPULL_AVX2)

constexpr bool kCentresBytes = false;
constexpr bool kSumsIn16Bits = true;

BELLPULL_INLINE UnsignedShorts pair_products(Words codes, Ints activations) {
  return as<UnsignedShorts>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(activations)));
}
BELLPULL_INLINE Ints settled(Ints total) {
  asm("" : "+x"(total));
  return total;
}

BELLPULL_INLINE Words load_table(const uint8_t* from) {
  return as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(from)));
}
BELLPULL_INLINE Words look_up(Words table, Words nibbles) {
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(nibbles)));
}

#elif defined(BELLPULL_NEON)

// Both sides of the instruction are signed.
constexpr bool kCentresBytes = true;
constexpr bool kSumsIn16Bits = false;

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  const auto centred = as<int8x16_t>(Small ? codes : codes ^ 0x80808080U);
  return as<Ints>(vdotq_s32(as<int32x4_t>(total), centred, as<int8x16_t>(activations)));
}

BELLPULL_INLINE Words load_table(const uint8_t* from) { return load<Words>(from); }
BELLPULL_INLINE Words look_up(Words table, Words nibbles) {
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(nibbles)));
}

#else

constexpr bool kCentresBytes = false;
constexpr bool kSumsIn16Bits = true;

BELLPULL_INLINE UnsignedShorts pair_products(Words codes, Ints activations) {
  const auto even = as<UnsignedShorts>(as<Shorts>(as<Words>(activations) << 8) >> 8);
  const auto odd = as<UnsignedShorts>(as<Shorts>(activations) >> 8);
  return (as<UnsignedShorts>(codes & 0x00FF00FF) * even) + ((as<UnsignedShorts>(codes) >> 8) * odd);
}
BELLPULL_INLINE Ints settled(Ints total) { return total; }

BELLPULL_INLINE Words load_table(const uint8_t* from) { return load<Words>(from); }
BELLPULL_INLINE Words look_up(Words table, Words nibbles) {
  using Bytes = VectorOf<uint8_t, 4 * kLanes>::Type;
  Bytes found{};
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = as<Bytes>(table)[as<Bytes>(nibbles)[i]];
  return as<Words>(found);
}

#endif

// sum * scale, for an integer sum that started from kMagicBits. With `bias` = -kMagic * scale,
// which the quantiser keeps exact, one fused operation both converts and scales.
BELLPULL_INLINE Floats unbias(Ints total, float scale, float bias) {
  if constexpr (kHasFma) return fma(as<Floats>(total), splat(scale), splat(bias));
  return (as<Floats>(total) - kMagic) * scale;
}

#if defined(BELLPULL_VNNI) || defined(BELLPULL_NEON)

template <bool Small>
BELLPULL_INLINE Ints add_dot(Ints total, Words codes, Ints activations) {
  return dot<Small>(total, codes, activations);
}
template <bool Small>
BELLPULL_INLINE Ints end_dots(Ints total) {
  return total;
}

#else

BELLPULL_INLINE Ints add_pairs(Ints pairs) { return dot_pairs(pairs, splat(0x00010001)); }

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  return settled(total + add_pairs(as<Ints>(pair_products(codes, activations))));
}

// A part's sum is `start_of`, then this for each quad, then `end_dots`.
template <bool Small>
BELLPULL_INLINE Ints add_dot(Ints total, Words codes, Ints activations) {
  if constexpr (!Small) return dot<Small>(total, codes, activations);
  return settled(as<Ints>(as<UnsignedShorts>(total) + pair_products(codes, activations)));
}
template <bool Small>
BELLPULL_INLINE Ints end_dots(Ints total) {
  return Small ? add_pairs(total) + kMagicBits : total;
}

#endif

}  // namespace
}  // namespace bellpull::cpu
