// Decoders (see block_fields.h) of the types with 256 columns to a block, evenly spaced codes or
// levels, and small integer scales under one factor.
#pragma once

#include "formats/block_fields.h"

namespace bellpull::formats::blocks {

struct Q2_K : PlainBlock {
  static constexpr QuantScheme kScheme{
      .bits = 2, .parts = 2, .scale_type = ScaleType::Byte, .minimum = true};
  static constexpr Format kFormat{TensorType::Q2_K, "Q2_K", 256, 84, kScheme, 80, 0};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return crumbs(b, 4, run, q);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int kind) {
    return field<4>(b, 0, (4 * run) + (2 * part) + kind);
  }
};

struct Q3_K : PlainBlock {
  static constexpr QuantScheme kScheme{
      .bits = 3, .zero = 4, .parts = 2, .scale_type = ScaleType::Byte};
  static constexpr Format kFormat{TensorType::Q3_K, "Q3_K", 256, 110, kScheme, 108, 0};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return crumbs(b, 8, run, q) | bits_of_bytes(b.word(q), run, 1, 2);
  }
  // Four scales are put together at once, which the compiler shares among two runs.
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    const unsigned four = run / 2;
    const auto bytes = bits_of_bytes(b.word(24 + (four % 2)), four / 2 * 4, 4) |
                       bits_of_bytes(b.word(26), 2 * four, 2, 4);
    return bits_at(bytes, 8 * ((run % 2 * 2) + part), 8) - 32;
  }
};

// Eight 6-bit scales and as many minimums, then the codes.
struct Q4_K : PlainBlock {
  static constexpr QuantScheme kScheme{.bits = 4, .scale_type = ScaleType::Byte, .minimum = true};
  static constexpr Format kFormat{TensorType::Q4_K, "Q4_K", 256, 144, kScheme, 0, 4};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q, int first = 3) {
    return bits_of_bytes(b.word(first + (run / 2 * 8) + q), run % 2 * 4, 4);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int kind) {
    const auto first = b.word(kind);
    const auto bytes =
        run < 4 ? first : bits_of_bytes(b.word(2), 4 * kind, 4) | bits_of_bytes(first, 6, 2, 4);
    return bits_at(bytes, run % 4 * 8, 6);
  }
};

struct Q5_K : Q4_K {
  static constexpr QuantScheme kScheme{.bits = 5, .scale_type = ScaleType::Byte, .minimum = true};
  static constexpr Format kFormat{TensorType::Q5_K, "Q5_K", 256, 176, kScheme, 0, 4};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return Q4_K::quad(b, run, q, 11) | bits_of_bytes(b.word(3 + q), run, 1, 4);
  }
};

struct Q6_K : PlainBlock {
  static constexpr QuantScheme kScheme{
      .bits = 6, .zero = 32, .parts = 2, .scale_type = ScaleType::Byte};
  static constexpr Format kFormat{TensorType::Q6_K, "Q6_K", 256, 210, kScheme, 208, 0};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    const auto low = b.word((run / 4 * 16) + (run % 2 * 8) + q);
    return bits_of_bytes(low, run % 4 / 2 * 4, 4) | crumbs(b, 32, run, q, 4);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    return field<8>(b, 48, (2 * run) + part);
  }
};

struct IQ4_XS : PlainBlock {
  static constexpr QuantScheme kScheme{
      .bits = 4, .zero = 128, .scale_type = ScaleType::Byte, .levels = true};
  static constexpr Format kFormat{TensorType::IQ4_XS, "IQ4_XS", 256, 136, kScheme, 0, 4};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return nibbles(b, 1 + (4 * run), q);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned /*part*/, int /*kind*/) {
    return (field<4>(b, 0, run) | (bits_at(b.head(), 16 + (2 * run), 2) << 4)) - 32;
  }
};

// The ternary types have only the factor.
struct TQ2_0 : PlainBlock {
  static constexpr QuantScheme kScheme{.bits = 2, .zero = 1, .scale_type = ScaleType::Byte};
  static constexpr Format kFormat{TensorType::TQ2_0, "TQ2_0", 256, 66, kScheme, 64, 0};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return crumbs(b, 0, run, q);
  }
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned /*run*/, unsigned /*part*/, int /*kind*/) {
    return decltype(b.word(0)){} + 1;
  }
};

struct TQ1_0 : TQ2_0 {
  static constexpr Format kFormat{TensorType::TQ1_0, "TQ1_0", 256, 54, kScheme, 52, 0};

  // Five digits of 8 words, five of 4 words, and four of the last.
  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    constexpr uint64_t kPowers = 0x511B090301U;  // of 3, a byte each
    const unsigned at = (8 * run) + q;
    unsigned word = q;
    unsigned digit = run;
    if (at >= 60) {
      word = 12;
      digit = at - 60;
    } else if (at >= 40) {
      word = 8 + (q % 4);
      digit = (at - 40) / 4;
    }
    return B::ternary_digits(b.word(word), (kPowers >> (8 * digit)) & 0xFFU);
  }
};

}  // namespace bellpull::formats::blocks
