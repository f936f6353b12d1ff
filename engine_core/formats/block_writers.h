// Writes blocks as a GGUF file would hold them. Codes are unsigned, as in a Run.
#pragma once

#include <algorithm>
#include <array>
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
  float peak = 0;
  for (const float value : values) {
    if (!std::isfinite(value)) throw std::runtime_error("a weight is not a finite number");
    if (std::abs(value) > std::abs(peak)) peak = value;
  }
  return peak;
}

// The nearest code in [0, 2 * zero) for a value that counts from -zero in steps of `step`.
inline unsigned nearest_code(float value, float step, float zero) {
  const float code = (step == 0 ? 0 : value / step) + zero + 0.5F;
  return static_cast<unsigned>(std::clamp(code, 0.0F, (2 * zero) - 1));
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
  for (size_t part = 0; part < steps.size(); ++part) {
    const int multiple = static_cast<int>(nearest_code(steps[part], to_float(factor), 128)) - 128;
    block[192 + part] = static_cast<uint8_t>(multiple);
    const float step = static_cast<float>(multiple) * to_float(factor);
    const size_t run = part / 2;
    uint8_t* low = block + (run / 4 * 64) + (run % 2 * kRunColumns) + (part % 2 * kPart);
    uint8_t* high = block + 128 + (run / 4 * kRunColumns) + (part % 2 * kPart);
    for (size_t i = 0; i < kPart; ++i) {
      const unsigned code = nearest_code(values[(part * kPart) + i], step, 32);
      low[i] |= (code & 0x0FU) << (run % 4 / 2 * 4);
      high[i] |= (code >> 4U) << (run % 4 * 2);
    }
  }
}

}  // namespace bellpull::formats
