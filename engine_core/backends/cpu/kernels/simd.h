// Vectors of the native width. All that differs between instruction sets is here and in dot.h.
//
// The kernels live in an unnamed namespace and use no library templates, so that the linker can
// never choose one set's copy of a function for another set.
#pragma once

#include <cstdint>
#include <cstring>

#include "backends/cpu/strip.h"

#if defined(BELLPULL_AVX512) || defined(BELLPULL_AVX2)
// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(BELLPULL_NEON)
#include <arm_neon.h>
#endif

#define BELLPULL_INLINE [[gnu::always_inline]] inline
// A kernel that is never inlined. GCC 12 may also wrongly find that such a loop has no effect, and
// drop its call, so its callers are told nothing about it.
#ifdef __clang__
#define BELLPULL_OUTLINE [[gnu::noinline]]
#else
#define BELLPULL_OUTLINE [[gnu::noipa]]
#endif
#define BELLPULL_UNROLL _Pragma("GCC unroll 16")

namespace bellpull::cpu {
namespace {

#ifdef BELLPULL_AVX512
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(BELLPULL_AVX2)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(BELLPULL_NEON)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif
#if defined(BELLPULL_AVX512) || defined(BELLPULL_AVX2) || defined(BELLPULL_NEON)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif
// As many rows of a matmul as leave their sums in registers.
constexpr int kBlockRows = kRegisters == 32 ? 6 : 4 + int{kHasFma};
// Floats need no second set of sums. AVX-512 could take 12 rows, which gains 2%, but rows that are
// a multiple of 4 KiB apart would overflow an 8-way cache.
constexpr int kFloatBlockRows = kHasFma ? 6 : 4;
static_assert(kBlockRows <= kFloatBlockRows, "a gated matmul may have both kinds of weights");

template <class T, int Count = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));  // NOLINT(modernize-use-using)
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;

template <class To, class From>
BELLPULL_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
BELLPULL_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
BELLPULL_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

BELLPULL_INLINE Floats splat(float value) { return value - Floats{}; }
BELLPULL_INLINE Ints splat(int32_t value) { return value - Ints{}; }
BELLPULL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
BELLPULL_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
BELLPULL_INLINE Floats magnitude(Floats a) { return as<Floats>(as<Ints>(a) & 0x7FFFFFFF); }
BELLPULL_INLINE Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }

BELLPULL_INLINE Ints nearest(Floats a) { return as<Ints>(a + kMagic) - kMagicBits; }

#ifdef BELLPULL_AVX512

BELLPULL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
BELLPULL_INLINE float sum(Floats a) { return _mm512_reduce_add_ps(a); }
BELLPULL_INLINE int32_t sum(Ints a) { return _mm512_reduce_add_epi32(as<__m512i>(a)); }
BELLPULL_INLINE float largest(Floats a) { return _mm512_reduce_max_ps(a); }
BELLPULL_INLINE Floats widen(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
BELLPULL_INLINE Floats widen(const BF16* from) {
  return as<Floats>(as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}
BELLPULL_INLINE Ints widen_bytes(const void* from) {
  return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
BELLPULL_INLINE void narrow(Half* to, Floats a) {
  store(to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
BELLPULL_INLINE void narrow(int8_t* to, Ints a) { store(to, _mm512_cvtepi32_epi8(as<__m512i>(a))); }

#elif defined(BELLPULL_AVX2)

BELLPULL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

template <class V, class Combine>
BELLPULL_INLINE auto reduce(V a, Combine combine) {
  a = combine(a, as<V>(_mm256_permute2f128_ps(as<Floats>(a), as<Floats>(a), 1)));
  a = combine(a, as<V>(_mm256_permute_ps(as<Floats>(a), 0x4E)));
  return combine(a, as<V>(_mm256_permute_ps(as<Floats>(a), 0xB1)))[0];
}
template <class V>
BELLPULL_INLINE auto sum(V a) {
  return reduce(a, [](V x, V y) { return x + y; });
}
BELLPULL_INLINE float largest(Floats a) {
  return reduce(a, [](Floats x, Floats y) { return larger(x, y); });
}
BELLPULL_INLINE Floats widen(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
BELLPULL_INLINE Floats widen(const BF16* from) {
  return as<Floats>(as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}
BELLPULL_INLINE Ints widen_bytes(const void* from) {
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
BELLPULL_INLINE void narrow(Half* to, Floats a) {
  store(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
BELLPULL_INLINE void narrow(int8_t* to, Ints a) {
  const auto all = as<__m256i>(a);
  const __m128i pairs =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(pairs, pairs)));
}

#elif defined(BELLPULL_NEON)

BELLPULL_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
BELLPULL_INLINE float sum(Floats a) { return vaddvq_f32(a); }
BELLPULL_INLINE int32_t sum(Ints a) { return vaddvq_s32(a); }
BELLPULL_INLINE float largest(Floats a) { return vmaxnmvq_f32(a); }
BELLPULL_INLINE Floats widen(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
BELLPULL_INLINE Floats widen(const BF16* from) {
  return as<Floats>(vshll_n_u16(load<uint16x4_t>(from), 16));
}
BELLPULL_INLINE Ints widen_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
BELLPULL_INLINE void narrow(Half* to, Floats a) { store(to, vcvt_f16_f32(a)); }
BELLPULL_INLINE void narrow(int8_t* to, Ints a) {
  const int16x4_t shorts = vmovn_s32(a);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

#else

BELLPULL_INLINE Floats fma(Floats a, Floats b, Floats c) { return (a * b) + c; }
template <class V>
BELLPULL_INLINE auto sum(V a) {
  return (a[0] + a[2]) + (a[1] + a[3]);
}
BELLPULL_INLINE float largest(Floats a) {
  a = larger(a, Floats{a[2], a[3], a[0], a[1]});
  return a[0] > a[1] ? a[0] : a[1];
}
BELLPULL_INLINE Words widen_bits(const void* from) {
  return __builtin_convertvector(load<VectorOf<uint16_t>::Type>(from), Words);
}
// Scaling by the difference of the exponent biases is exact, for subnormals too.
BELLPULL_INLINE Floats widen(const Half* from) {
  const Words bits = widen_bits(from);
  return as<Floats>(((bits & 0x8000) << 16) | ((bits & 0x7FFF) << 13)) * 0x1p112F;
}
BELLPULL_INLINE Floats widen(const BF16* from) { return as<Floats>(widen_bits(from) << 16); }
BELLPULL_INLINE Ints widen_bytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}
BELLPULL_INLINE void narrow(Half* to, Floats a) {
  const auto bits = as<Words>(magnitude(a) * 0x1p-112F);
  const Words half = ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13) | ((as<Words>(a) >> 16) & 0x8000);
  store(to, __builtin_convertvector(half, VectorOf<uint16_t>::Type));
}
BELLPULL_INLINE void narrow(int8_t* to, Ints a) {
  store(to, __builtin_convertvector(a, VectorOf<int8_t>::Type));
}

#endif

BELLPULL_INLINE Floats widen(const float* from) { return load<Floats>(from); }
BELLPULL_INLINE Floats widen(const int8_t* from) { return to_floats(widen_bytes(from)); }
BELLPULL_INLINE Floats widen(const E8M0* from) {
  return magnitude(as<Floats>(as<Words>(widen_bytes(from)) << 23));
}

// Good to about 2 ulp. Below -60 it is 0, which keeps slow subnormals out of later products.
BELLPULL_INLINE Floats exp(Floats x) {
  const Floats bounded = smaller(x, splat(80.0F));
  const Floats shifted = fma(bounded, splat(1.44269504F), splat(kMagic));
  const Floats whole = shifted - kMagic;
  const Floats rest = fma(whole, splat(2.12194440e-4F), fma(whole, splat(-0.693359375F), bounded));
  Floats series = fma(rest, splat(1.0F / 720), splat(1.0F / 120));
  series = fma(series, rest, splat(1.0F / 24));
  series = fma(series, rest, splat(1.0F / 6));
  series = fma(series, rest, splat(0.5F));
  series = fma(series, rest, splat(1.0F));
  series = fma(series, rest, splat(1.0F));
  const auto result = as<Floats>(as<Words>(series) + (as<Words>(shifted) << 23));
  return x > -60.0F ? result : Floats{};
}

template <int N>
struct Count {};

// Calls use(Count<count>), for a count from 1 to Most.
template <int Most, class Use>
BELLPULL_INLINE void with_count(int count, const Use& use) {
  if constexpr (Most > 1) {
    if (count < Most) {
      with_count<Most - 1>(count, use);
      return;
    }
  }
  use(Count<Most>{});
}

BELLPULL_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

}  // namespace
}  // namespace bellpull::cpu
