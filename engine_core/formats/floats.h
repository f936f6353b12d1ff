// Conversions that need no particular instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "formats/quant_scheme.h"

namespace bellpull::formats {

constexpr float to_float(float value) { return value; }
constexpr float to_float(int8_t value) { return value; }
constexpr float to_float(E8M0 value) {
  return std::bit_cast<float>(uint32_t{value.exponent} << 23U);
}
constexpr float to_float(BF16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16U); }
constexpr float to_float(Half value) {
  const uint32_t bits = value.bits;
  return std::bit_cast<float>(((bits & 0x8000U) << 16U) | ((bits & 0x7FFFU) << 13U)) * 0x1p112F;
}

inline Half to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(std::min(std::abs(value), 65504.0F) * 0x1p-112F);
  const uint32_t rounded = (bits + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  return {static_cast<uint16_t>(rounded | (std::signbit(value) ? 0x8000U : 0U))};
}

}  // namespace bellpull::formats
