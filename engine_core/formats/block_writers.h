// Writes blocks as a GGUF file would hold them. Codes are unsigned, as in a Run.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>

#include "formats/floats.h"

namespace bellpull::formats {

inline void write_nibbles(const uint8_t* __restrict codes, uint8_t* __restrict to) {
  for (int i = 0; i < 16; ++i) to[i] = (codes[i] & 0x0FU) | (unsigned{codes[16 + i]} << 4U);
}

inline void write_q4_0(const uint8_t* codes, Half scale, uint8_t* block) {
  std::memcpy(block, &scale, sizeof scale);
  write_nibbles(codes, block + 2);
}

inline void write_q5_0(const uint8_t* codes, Half scale, uint8_t* block) {
  uint32_t high_bits = 0;
  for (unsigned i = 0; i < kRunColumns; ++i) high_bits |= (unsigned{codes[i]} >> 4U) << i;
  std::memcpy(block, &scale, sizeof scale);
  std::memcpy(block + 2, &high_bits, sizeof high_bits);
  write_nibbles(codes, block + 6);
}

inline void write_q8_0(const uint8_t* __restrict codes, Half scale, uint8_t* __restrict block) {
  std::memcpy(block, &scale, sizeof scale);
  for (int i = 0; i < kRunColumns; ++i) block[2 + i] = codes[i] ^ 0x80U;
}

// The value of the largest magnitude. It gets the lowest code, which has no positive twin.
inline float signed_peak(std::span<const float> values) {
  // With the sign rotated to the lowest bit, they order as integers, whose maximum vectorises.
  uint32_t most = 0;
  for (const float value : values)
    most = std::max(most, std::rotl(std::bit_cast<uint32_t>(value), 1));
  const auto peak = std::bit_cast<float>(std::rotr(most, 1));
  if (!std::isfinite(peak)) throw std::runtime_error("a weight is not a finite number");
  return peak;
}

// The nearest codes in [0, 2 * zero) for values that count from -zero in steps of `step`.
inline std::array<int, 16> nearest_codes(const float* values, float step, int zero) {
  const float inverse = step == 0 ? 0 : 1 / step;
  std::array<int, 16> codes{};
  for (size_t i = 0; i < codes.size(); ++i) {
    const float code = (values[i] * inverse) + static_cast<float>(zero) + 0.5F;
    codes[i] = static_cast<int>(std::clamp(code, 0.0F, static_cast<float>((2 * zero) - 1)));
  }
  return codes;
}

// Rounds 256 values.
inline void quantize_q6_k(const float* values, uint8_t* block) {
  constexpr size_t kPart = 16;
  std::array<float, 16> steps{};
  for (size_t part = 0; part < steps.size(); ++part) {
    steps[part] = signed_peak({values + (part * kPart), kPart}) / -32;
  }
  const Half factor = to_half(signed_peak(steps) / -128);
  std::memset(block, 0, 192);
  std::memcpy(block + 208, &factor, sizeof factor);
  const auto multiples = nearest_codes(steps.data(), to_float(factor), 128);
  for (size_t part = 0; part < steps.size(); ++part) {
    const int multiple = multiples[part] - 128;
    block[192 + part] = static_cast<uint8_t>(multiple);
    const float step = static_cast<float>(multiple) * to_float(factor);
    const size_t run = part / 2;
    uint8_t* low = block + (run / 4 * 64) + (run % 2 * kRunColumns) + (part % 2 * kPart);
    uint8_t* high = block + 128 + (run / 4 * kRunColumns) + (part % 2 * kPart);
    const auto codes = nearest_codes(values + (part * kPart), step, 32);
    for (size_t i = 0; i < kPart; ++i) {
      const unsigned code = codes[i];
      low[i] |= (code & 0x0FU) << (run % 4 / 2 * 4);
      high[i] |= (code >> 4U) << (run % 4 * 2);
    }
  }
}

}  // namespace bellpull::formats
