// Decoders (see block_fields.h) of the types that name points of a grid. A point is 4 or 8 codes
// below 8, and a code's fourth bit says that its level is negated, or in IQ1 shifted down.
//
// In place of `quad` they have:
//
//   index(b, run, k)  the run's point k
//   flags(b, run, j)  the fourth bits of the run's columns 8j to 8j + 7
//
// Flags and points are words whose byte i has column i, and above it column 4 + i.
#pragma once

#include "formats/block_fields.h"

namespace bellpull::formats::blocks {

inline constexpr uint32_t kFourthBits = 0x88888888U;

// Byte `index` of `signs` has a bit for each code. The sum carries each up to its code's fourth.
template <class B, class W>
BELLPULL_SHARED W spread_signs(W signs, unsigned index) {
  return ((B::repeat_byte(signs, index) & 0x88442211U) + 0x00446677U) & kFourthBits;
}

// Each byte has seven signs, and gets an eighth that makes the number of negative ones even.
template <class W>
BELLPULL_SHARED W with_parity(W signs) {
  W parity = signs ^ (signs << 4);
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x80808080U);
}

// The four 7-bit fields of a word, as bytes of eight signs.
template <class W>
BELLPULL_SHARED W unpack_signs(W word) {
  const W halves = (word & 0x3FFFU) | ((word << 2) & 0x3FFF0000U);
  return with_parity((halves & 0x007F007FU) | ((halves << 1) & 0x7F007F00U));
}

// `count` bits of `high` from bit `first`, above the 8 bits of `low`.
template <class W>
BELLPULL_SHARED W long_index(W low, W high, int first, int count) {
  const W moved = first < 8 ? high << (8 - first) : high >> (first - 8);
  return low | (moved & (((1U << count) - 1) << 8));
}

// A stored scale of n stands for 2n + 1.
template <class W>
BELLPULL_SHARED W odd(W scale) {
  return scale + scale + 1;
}

constexpr QuantScheme grid_scheme(int zero, int parts) {
  return {.bits = 4, .zero = zero, .parts = parts, .scale_type = ScaleType::Byte, .levels = true};
}

struct IQ3_S : PlainBlock {
  static constexpr Format kFormat{TensorType::IQ3_S,  "IQ3_S", 256, 110,
                                  grid_scheme(16, 1), 0,       2,   2048};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    const auto high = b.word(16 + (run / 4)) >> (run % 4 * 8);
    return long_index(field<8>(b, 2 * run, k), high, k, 1);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    return spread_signs<B>(b.word(18 + run), j);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int /*kind*/) {
    return odd(field<4>(b, 26, run));
  }
};

struct IQ3_XXS : PlainBlock {
  static constexpr Format kFormat{
      TensorType::IQ3_XXS, "IQ3_XXS", 256, 98, grid_scheme(128, 1), 0, 2, 1024, 0.25F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    return field<8>(b, 2 * run, k);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    return spread_signs<B>(unpack_signs(b.word(16 + run)), j);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int /*kind*/) {
    return odd(b.word(16 + run) >> 28);
  }
};

struct IQ2_S : PlainBlock {
  static constexpr Format kFormat{
      TensorType::IQ2_S, "IQ2_S", 256, 82, grid_scheme(128, 2), 0, 2, 4096, 0.125F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    const auto high = b.word(16 + (run / 4)) >> (run % 4 * 8);
    return long_index(field<8>(b, run, k), high, 2 * k, 2);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    return spread_signs<B>(b.word(8 + run), j);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    return odd(field<4>(b, 18, (2 * run) + part));
  }
};

// Each 16 bits have an index of 9, and seven signs.
struct IQ2_XS : PlainBlock {
  static constexpr Format kFormat{
      TensorType::IQ2_XS, "IQ2_XS", 256, 74, grid_scheme(128, 2), 0, 2, 2048, 0.125F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    return bits_at(b.word((2 * run) + (k / 2)), k % 2 * 16, 9);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    const auto signs = with_parity(((b.word(2 * run) >> 9) & 0x007F007FU) |
                                   ((b.word((2 * run) + 1) >> 1) & 0x7F007F00U));
    return spread_signs<B>(signs, (j % 2 * 2) + (j / 2));
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    return odd(field<4>(b, 16, (2 * run) + part));
  }
};

struct IQ2_XXS : PlainBlock {
  static constexpr Format kFormat{
      TensorType::IQ2_XXS, "IQ2_XXS", 256, 66, grid_scheme(128, 1), 0, 2, 1024, 0.125F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    return field<8>(b, 2 * run, k);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    return spread_signs<B>(unpack_signs(b.word((2 * run) + 1)), j);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int /*kind*/) {
    return odd(b.word((2 * run) + 1) >> 28);
  }
};

// Both IQ1 types have 16 more bits for each run.
template <class B>
BELLPULL_SHARED auto high_bits(const B& b, unsigned run) {
  return b.word(8 + (run / 2)) >> (run % 2 * 16);
}

// It has no head. Its last 8 bytes are four times four 3-bit scales and a nibble of the factor.
struct IQ1_M {
  static constexpr Format kFormat{
      TensorType::IQ1_M, "IQ1_M", 256, 56, grid_scheme(16, 2), 56, 0, 8192, 0.125F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    return long_index(field<8>(b, run, k), high_bits(b, run), 4 * k, 3);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned j) {
    return -bits_at(high_bits(b, run), (4 * j) + 3, 1) & kFourthBits;
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    const unsigned first = (run / 2 % 2 * 16) + (((run % 2 * 2) + part) * 3);
    return odd(bits_at(b.word(12 + (run / 4)), first, 3));
  }
  template <class B>
  BELLPULL_SHARED static auto factors(const B& b) {
    return field<4>(b, 12, 3) | (field<4>(b, 12, 7) << 4) | (field<4>(b, 12, 11) << 8) |
           (field<4>(b, 12, 15) << 12);
  }
};

struct IQ1_S : PlainBlock {
  static constexpr Format kFormat{
      TensorType::IQ1_S, "IQ1_S", 256, 50, grid_scheme(16, 1), 0, 2, 8192, 0.125F};

  template <class B>
  BELLPULL_SHARED static auto index(const B& b, unsigned run, unsigned k) {
    return long_index(field<8>(b, run, k), high_bits(b, run), 3 * k, 3);
  }
  template <class B>
  BELLPULL_SHARED static auto flags(const B& b, unsigned run, unsigned /*j*/) {
    return -bits_at(high_bits(b, run), 15, 1) & kFourthBits;
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int /*kind*/) {
    return odd(bits_at(high_bits(b, run), 12, 3));
  }
};

}  // namespace bellpull::formats::blocks
