// Integer dot products, for each instruction set.
//
// dot<Small>(total, codes, activations) adds to each lane the product of its 4 unsigned codes and 4
// signed activations. Small codes are under 64. With kCentresBytes, 128 is first taken off others.
//
// With kShortSums, small codes have a faster way: `dot_short` sums each lane's two pairs apart, in
// 16 bits that may wrap on the way, and `add_pairs` joins them.
#pragma once

#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;
using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::Type;

#ifdef BELLPULL_AVX512

constexpr bool kCentresBytes = false;
constexpr bool kShortSums = false;

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  // With the intrinsic, GCC 12 copies the accumulator before and after each product.
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(activations));
  return total;
}

BELLPULL_INLINE Words load_table(const uint8_t* from) {
  return as<Words>(_mm512_broadcast_i32x4(load<__m128i>(from)));
}
BELLPULL_INLINE Words look_up(Words table, Words nibbles) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(nibbles)));
}

#elif defined(BELLPULL_AVX2)

// Two products of unsigned 8-bit codes would saturate 16 bits.
constexpr bool kCentresBytes = true;
constexpr bool kShortSums = true;

BELLPULL_INLINE Ints add_pairs(Ints pairs) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(pairs), _mm256_set1_epi16(1)));
}

BELLPULL_INLINE Ints dot_short(Ints total, Words codes, Ints activations) {
  total = as<Ints>(_mm256_add_epi16(
      as<__m256i>(total), _mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(activations))));
  asm("" : "+x"(total));  // or the compiler regroups the sums, and runs out of registers
  return total;
}

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  auto left = as<__m256i>(codes);
  auto right = as<__m256i>(activations);
  if constexpr (!Small) {
    const auto centred = as<__m256i>(codes ^ 0x80808080U);
    left = _mm256_abs_epi8(centred);
    right = _mm256_sign_epi8(right, centred);
  }
  total += add_pairs(as<Ints>(_mm256_maddubs_epi16(left, right)));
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
constexpr bool kShortSums = false;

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
constexpr bool kShortSums = true;

BELLPULL_INLINE Ints add_pairs(Ints pairs) {
  return (as<Ints>(as<Words>(pairs) << 16) >> 16) + (pairs >> 16);
}

BELLPULL_INLINE Shorts even_products(Words codes, Ints activations) {
  return as<Shorts>(codes & 0x00FF00FF) * (as<Shorts>(as<Words>(activations) << 8) >> 8);
}
BELLPULL_INLINE Shorts odd_products(Words codes, Ints activations) {
  return as<Shorts>((codes >> 8) & 0x00FF00FF) * (as<Shorts>(activations) >> 8);
}

BELLPULL_INLINE Ints dot_short(Ints total, Words codes, Ints activations) {
  const Shorts pairs = even_products(codes, activations) + odd_products(codes, activations);
  return as<Ints>(as<UnsignedShorts>(total) + as<UnsignedShorts>(pairs));
}

template <bool Small>
BELLPULL_INLINE Ints dot(Ints total, Words codes, Ints activations) {
  return total + add_pairs(as<Ints>(even_products(codes, activations))) +
         add_pairs(as<Ints>(odd_products(codes, activations)));
}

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
  if constexpr (kFuses) return fma(as<Floats>(total), splat(scale), splat(bias));
  return (as<Floats>(total) - kMagic) * scale;
}

// The two below name their argument's type only so that they need not exist without kShortSums.
template <bool Short, bool Small, class V>
BELLPULL_INLINE V add_dot(V total, Words codes, V activations) {
  if constexpr (Short) {
    return dot_short(total, codes, activations);
  } else {
    return dot<Small>(total, codes, activations);
  }
}

template <bool Short, class V>
BELLPULL_INLINE V end_dots(V total) {
  if constexpr (Short) {
    return add_pairs(total) + kMagicBits;
  } else {
    return total;
  }
}

}  // namespace
}  // namespace bellpull::cpu
