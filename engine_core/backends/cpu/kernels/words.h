// Vectors of 32-bit words with one matrix row in each lane, as formats/block_fields.h wants them.
#pragma once

#include "backends/cpu/kernels/dot.h"

namespace bellpull::cpu {
namespace {

using FourWords = VectorOf<uint32_t, 4>::Type;

// The vector whose lanes from 4i on are four(i).
template <class Four>
BELLPULL_INLINE Words join(const Four& four) {
#ifdef BELLPULL_AVX512
  auto at = [&](int index) { return as<__m128i>(four(index)); };
  const __m512i two = _mm512_inserti32x4(_mm512_castsi128_si512(at(0)), at(1), 1);
  return as<Words>(_mm512_inserti32x4(_mm512_inserti32x4(two, at(2), 2), at(3), 3));
#elif defined(BELLPULL_AVX2)
  return as<Words>(_mm256_set_m128i(as<__m128i>(four(1)), as<__m128i>(four(0))));
#else
  return four(0);
#endif
}

// Lane i has table[indices[i]]. The gather instructions are slower than this on AMD, and on Intel
// since its fix for Downfall.
BELLPULL_INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
  return join([&](ptrdiff_t index) __attribute__((always_inline)) {
    const uint32_t* at = indices + (4 * index);
    FourWords four{table[at[0]]};
#if defined(BELLPULL_AVX512) || defined(BELLPULL_AVX2)
    asm("" : "+x"(four));  // which makes GCC insert the others, in fewer instructions
#endif
    for (int lane = 1; lane < 4; ++lane) four[lane] = table[at[lane]];
    return four;
  });
}

// The same as ScalarWords, but quicker.
struct VectorWords : formats::ScalarWords {
#if defined(BELLPULL_AVX512) || defined(BELLPULL_AVX2) || defined(BELLPULL_NEON)
  BELLPULL_INLINE static Words repeat_byte(Words word, int index) {
    Words firsts{};  // `look_up` works within each 16 bytes
    for (int lane = 0; lane < kLanes; ++lane) firsts[lane] = lane % 4 * 4 * formats::kEachByte;
    return look_up(word, firsts + (index * formats::kEachByte));
  }
#endif
#ifdef BELLPULL_AVX2
  BELLPULL_INLINE static Words ternary_digits(Words word, uint32_t power) {
    auto digits = [](UnsignedShorts fractions) {
      return as<UnsignedShorts>(_mm256_mulhi_epu16(as<__m256i>(fractions), _mm256_set1_epi16(3)));
    };
    auto factor = UnsignedShorts{} + static_cast<uint16_t>(power);
    asm("" : "+x"(factor));  // or GCC makes each product several shifts and sums
    const auto pairs = as<UnsignedShorts>(word);
    const UnsignedShorts even = digits((pairs << 8) * factor);
    const UnsignedShorts odd = digits((pairs & 0xFF00) * factor);
    return as<Words>(even | (odd << 8));
  }
#endif
};

// Repeats the low half of each lane in its high half.
BELLPULL_INLINE Ints in_both_halves(Ints lanes) {
#if defined(BELLPULL_AVX512) || defined(BELLPULL_AVX2)
  Words picks{};
  for (int lane = 0; lane < kLanes; ++lane)
    picks[lane] = (lane % 4 * 4 * formats::kEachByte) + 0x01000100;
  return as<Ints>(look_up(as<Words>(lanes), picks));
#else
  return as<Ints>(as<Words>(lanes) << 16) | (lanes & 0xFFFF);
#endif
}

// Within each 16 bytes, takes the words that the numbers name: those of `a` from 0, of `b` from 4.
template <int... Picks>
BELLPULL_INLINE Words pick(Words a, Words b) {
  constexpr int kOther = kLanes - 4;
#ifdef BELLPULL_AVX512
  return __builtin_shufflevector(
      a, b, (Picks + (Picks / 4 * kOther))..., (Picks + (Picks / 4 * kOther) + 4)...,
      (Picks + (Picks / 4 * kOther) + 8)..., (Picks + (Picks / 4 * kOther) + 12)...);
#elif defined(BELLPULL_AVX2)
  return __builtin_shufflevector(a, b, (Picks + (Picks / 4 * kOther))...,
                                 (Picks + (Picks / 4 * kOther) + 4)...);
#else
  return __builtin_shufflevector(a, b, (Picks + (Picks / 4 * kOther))...);
#endif
}

// Lane r of to[i] is word i at `from` of row r, for four words.
BELLPULL_INLINE void transpose(const uint8_t* from, ptrdiff_t stride, Words* to) {
  Words rows[4];
  BELLPULL_UNROLL
  for (int row = 0; row < 4; ++row) {
    rows[row] =
        join([&](int index) { return load<FourWords>(from + ((row + (4 * index)) * stride)); });
  }
  const Words lows[2] = {pick<0, 4, 1, 5>(rows[0], rows[1]), pick<0, 4, 1, 5>(rows[2], rows[3])};
  const Words highs[2] = {pick<2, 6, 3, 7>(rows[0], rows[1]), pick<2, 6, 3, 7>(rows[2], rows[3])};
  to[0] = pick<0, 1, 4, 5>(lows[0], lows[1]);
  to[1] = pick<2, 3, 6, 7>(lows[0], lows[1]);
  to[2] = pick<0, 1, 4, 5>(highs[0], highs[1]);
  to[3] = pick<2, 3, 6, 7>(highs[0], highs[1]);
}

// Writes the low bytes of each lane.
template <class T>
BELLPULL_INLINE void store_low(void* to, Words words) {
  using Low = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
#ifdef BELLPULL_AVX2
  if constexpr (sizeof(T) == 1) {  // which GCC would do lane by lane
    narrow(static_cast<int8_t*>(to), as<Ints>(words << 24) >> 24);
    return;
  }
#endif
  store(to, __builtin_convertvector(words, typename VectorOf<Low>::Type));
}

// Writes the low halves of the lanes to one place, and the high halves to another.
BELLPULL_INLINE void store_halves(void* low, void* high, Words words) {
#ifdef BELLPULL_AVX2
  const auto all = as<UnsignedShorts>(words);
  const auto apart = as<__m256i>(
      __builtin_shufflevector(all, all, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  store(low, _mm256_castsi256_si128(apart));
  store(high, _mm256_extracti128_si256(apart, 1));
#else
  store_low<Half>(low, words);
  store_low<Half>(high, words >> 16);
#endif
}

}  // namespace
}  // namespace bellpull::cpu
