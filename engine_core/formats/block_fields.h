// Ways of packing that several tensor types share.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/quant_scheme.h"

namespace bellpull::formats {

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Field `index` of an array of fields with `Bits` bits each, the lowest first.
template <unsigned Bits>
unsigned field(const uint8_t* from, unsigned index) {
  return (from[index * Bits / 8] >> (index * Bits % 8)) & ((1U << Bits) - 1);
}

// Bit i of `bits` becomes the lowest bit of byte i.
inline uint64_t spread(unsigned bits) {
  const uint64_t picked = ((bits & 0xFFU) * 0x0101010101010101ULL) & 0x8040201008040201ULL;
  return ((picked + 0x7F7F7F7F7F7F7F7FULL) >> 7U) & 0x0101010101010101ULL;
}

// The low nibbles of `count` bytes, then their high nibbles.
inline void read_nibbles(const uint8_t* __restrict from, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) {
    codes[i] = from[i] & 0x0FU;
    codes[count + i] = from[i] >> 4U;
  }
}

// Run r's 2-bit codes, where four runs share each 32 bytes.
inline unsigned crumb(const uint8_t* from, unsigned r, int column) {
  return (from[(r / 4 * kRunColumns) + column] >> (r % 4 * 2)) & 3U;
}

}  // namespace bellpull::formats
