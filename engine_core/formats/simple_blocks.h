// Types with one float scale for each block, and no factor over a group of blocks.
#pragma once

#include "formats/block_fields.h"
#include "formats/floats.h"

namespace bellpull::formats {

inline void read_q8_0(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                      Run* __restrict run) {
  run->scales[0][0] = read<uint16_t>(block);
  for (int i = 0; i < kRunColumns; ++i) run->codes[i] = block[2 + i] ^ 0x80U;
}

inline void read_q4_0(const uint8_t* block, const uint8_t* /*grid*/, Run* run) {
  run->scales[0][0] = read<uint16_t>(block);
  read_nibbles(block + 2, 16, run->codes);
}

// The file adds its minimum and a QuantScheme subtracts it, so the sign is flipped.
inline void read_scale_and_minimum(const uint8_t* block, Run* run) {
  run->scales[0][0] = read<uint16_t>(block);
  run->scales[0][1] = read<uint16_t>(block + 2) ^ 0x8000U;
}

inline void read_q4_1(const uint8_t* block, const uint8_t* /*grid*/, Run* run) {
  read_scale_and_minimum(block, run);
  read_nibbles(block + 4, 16, run->codes);
}

// 32 high bits, then the nibbles.
inline void read_five_bits(const uint8_t* from, Run* run) {
  read_nibbles(from + 4, 16, run->codes);
  for (size_t byte = 0; byte < 4; ++byte) {
    const uint64_t codes = read<uint64_t>(&run->codes[8 * byte]) | (spread(from[byte]) << 4U);
    std::memcpy(&run->codes[8 * byte], &codes, sizeof codes);
  }
}

inline void read_q5_0(const uint8_t* block, const uint8_t* /*grid*/, Run* run) {
  run->scales[0][0] = read<uint16_t>(block);
  read_five_bits(block + 2, run);
}

inline void read_q5_1(const uint8_t* block, const uint8_t* /*grid*/, Run* run) {
  read_scale_and_minimum(block, run);
  read_five_bits(block + 4, run);
}

// The levels are twice the 4-bit floats, so the scale is halved. The two smallest scales become 0:
// they would be subnormal, which is slow, and mean weights under 1e-37.
inline void read_mxfp4(const uint8_t* block, const uint8_t* /*grid*/, Run* run) {
  run->scales[0][0] = block[0] == 0 ? 0 : block[0] - 1;
  read_nibbles(block + 1, 16, run->codes);
}

inline void read_nvfp4(const uint8_t* block, const uint8_t* /*grid*/, Run* runs) {
  for (size_t part = 0; part < 4; ++part) {
    // An 8-bit float. Read as a Half it is 2^8 too small, and the levels are doubled.
    const auto bits = static_cast<uint16_t>(block[part] == 0x7F ? 0 : (block[part] & 0x7FU) << 7U);
    runs[part / 2].scales[part % 2][0] = to_half(to_float(Half{bits}) * 128).bits;
    read_nibbles(block + 4 + (8 * part), 8, runs[part / 2].codes + (16 * (part % 2)));
  }
}

constexpr unsigned kMinusOne = kCode4.zero - 1;

inline void read_tq2_0(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                       Run* __restrict runs) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    runs[r].scales[0][0] = read<uint16_t>(block + 64);
    for (int i = 0; i < kRunColumns; ++i) runs[r].codes[i] = kMinusOne + crumb(block, r, i);
  }
}

// Each byte is a fraction of 256 whose digits in base 3 are the codes.
inline void read_tq1_0(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                       Run* __restrict runs) {
  int column = 0;
  auto read_digits = [&](const uint8_t* bytes, int count, int digits) {
    for (unsigned shift = 1; digits > 0; --digits, shift *= 3) {
      for (int i = 0; i < count; ++i, ++column) {
        runs[column / kRunColumns].codes[column % kRunColumns] =
            kMinusOne + ((((bytes[i] * shift) & 0xFFU) * 3) >> 8U);
      }
    }
  };
  read_digits(block, 32, 5);
  read_digits(block + 32, 16, 5);
  read_digits(block + 48, 4, 4);
  for (int r = 0; r < kGroupRuns; ++r) runs[r].scales[0][0] = read<uint16_t>(block + 52);
}

}  // namespace bellpull::formats
