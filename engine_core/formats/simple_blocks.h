// Decoders (see block_fields.h) of the types whose every scale is a float.
#pragma once

#include "formats/block_fields.h"

namespace bellpull::formats::blocks {

struct HalfScales {
  // The file adds its minimum and a QuantScheme subtracts it, so the sign is flipped.
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned /*run*/, unsigned /*part*/, int kind) {
    return bits_at(b.head() ^ 0x80000000U, 16 * kind, 16);
  }
};

struct Q8_0 : HalfScales {
  static constexpr Format kFormat{TensorType::Q8_0, "Q8_0", 32, 34, {.bits = 8, .zero = 128}, 0, 2};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned /*run*/, unsigned q) {
    return b.word(q) ^ 0x80808080U;
  }
};

struct Q4_0 : HalfScales {
  static constexpr Format kFormat{TensorType::Q4_0, "Q4_0", 32, 18, {.bits = 4, .zero = 8}, 0, 2};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned /*run*/, unsigned q) {
    return nibbles(b, 0, q);
  }
};

struct Q4_1 : Q4_0 {
  static constexpr QuantScheme kScheme{.bits = 4, .minimum = true};
  static constexpr Format kFormat{TensorType::Q4_1, "Q4_1", 32, 20, kScheme, 0, 4};
};

struct IQ4_NL : Q4_0 {
  static constexpr QuantScheme kScheme{.bits = 4, .zero = 128, .levels = true};
  static constexpr Format kFormat{TensorType::IQ4_NL, "IQ4_NL", 32, 18, kScheme, 0, 2};
};

// 32 high bits, then the nibbles.
struct Q5_0 : HalfScales {
  static constexpr Format kFormat{TensorType::Q5_0, "Q5_0", 32, 22, {.bits = 5, .zero = 16}, 0, 2};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned /*run*/, unsigned q) {
    // Byte i keeps bit i of the quad's four, and the sum carries that up to bit 4.
    const auto own = (B::repeat_byte(b.word(0), q / 2) >> (q % 2 * 4)) & 0x08040201U;
    return nibbles(b, 1, q) | ((own + 0x080C0E0FU) & 0x10101010U);
  }
};

struct Q5_1 : Q5_0 {
  static constexpr QuantScheme kScheme{.bits = 5, .minimum = true};
  static constexpr Format kFormat{TensorType::Q5_1, "Q5_1", 32, 24, kScheme, 0, 4};
};

struct MXFP4 : Q4_0 {
  static constexpr QuantScheme kScheme{
      .bits = 4, .zero = 16, .scale_type = ScaleType::E8M0, .levels = true};
  static constexpr Format kFormat{TensorType::MXFP4, "MXFP4", 32, 17, kScheme, 0, 1};

  // The levels are twice the 4-bit floats, so the scale is halved. The two smallest scales become
  // 0: they would be subnormal, which is slow, and mean weights under 1e-37.
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned /*run*/, unsigned /*part*/, int /*kind*/) {
    const auto exponent = b.head() & 0xFFU;
    return exponent == 0 ? exponent : exponent - 1;
  }
};

struct NVFP4 {
  static constexpr QuantScheme kScheme{.bits = 4, .zero = 16, .parts = 2, .levels = true};
  static constexpr Format kFormat{TensorType::NVFP4, "NVFP4", 64, 36, kScheme, 0, 4};

  template <class B>
  BELLPULL_SHARED static auto quad(const B& b, unsigned run, unsigned q) {
    return bits_of_bytes(b.word((4 * run) + (q / 4 * 2) + (q % 2)), q / 2 % 2 * 4, 4);
  }
  // An 8-bit float, as a half. It is halved, because the levels are doubled.
  template <class B>
  BELLPULL_SHARED static auto scale(const B& b, unsigned run, unsigned part, int /*kind*/) {
    const auto byte = bits_at(b.head(), 8 * ((2 * run) + part), 8);
    const auto bits = byte == 0x7FU ? byte & 0U : byte & 0x7FU;
    auto half = (bits << 7) + (7U << 10);
    // Under 8 it is subnormal, and each halving takes one more shift to make it normal.
    for (unsigned shift = 0; shift < 3; ++shift) {
      half = bits < (8U >> shift) ? (bits << (8 + shift)) + ((6 - shift) << 10) : half;
    }
    return bits == 0 ? bits : half;
  }
};

}  // namespace bellpull::formats::blocks
