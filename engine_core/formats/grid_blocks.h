// Types that name points of a grid. A point is 4 or 8 codes below 8, and a code's fourth bit says
// that its level is negated, or in IQ1 shifted down.
#pragma once

#include <bit>

#include "formats/block_fields.h"

namespace bellpull::formats {

inline uint64_t long_point(const uint8_t* grid, size_t index) {
  return read<uint64_t>(grid + (8 * index));
}

inline uint64_t short_points(const uint8_t* grid, size_t first, size_t second) {
  return read<uint32_t>(grid + (4 * first)) |
         (uint64_t{read<uint32_t>(grid + (4 * second))} << 32U);
}

// The eighth sign makes the number of negative ones even.
inline unsigned with_parity(unsigned signs) {
  signs &= 0x7FU;
  return signs | ((static_cast<unsigned>(std::popcount(signs)) & 1U) << 7U);
}

struct Octet {
  uint64_t points;
  unsigned flags;  // a bit for each code
  unsigned scale;  // n stands for 2n + 1
};

// `octet_at(r, j)` gives columns 8j to 8j + 7 of run r.
template <class OctetAt>
void read_octets(Half factor, Run* runs, const OctetAt& octet_at) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    runs[r].factors[0] = factor;
    for (unsigned j = 0; j < 4; ++j) {
      const Octet octet = octet_at(r, j);
      const uint64_t codes = octet.points | (spread(octet.flags) << 3U);
      std::memcpy(&runs[r].codes[8 * j], &codes, sizeof codes);
      runs[r].scales[j / 2][0] = (2 * octet.scale) + 1;
    }
  }
}

inline void read_iq3_s(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    auto index = [&](unsigned at) { return block[2 + at] | (field<1>(block + 66, at) << 8U); };
    const unsigned at = (4 * r) + j;
    return Octet{short_points(grid, index(2 * at), index((2 * at) + 1)), block[74 + at],
                 field<4>(block + 106, r)};
  });
}

inline void read_iq3_xxs(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    const uint8_t* indices = block + 2 + (8 * r) + (2 * j);
    const auto rest = read<uint32_t>(block + 66 + (4 * r));
    return Octet{short_points(grid, indices[0], indices[1]), with_parity(rest >> (7 * j)),
                 rest >> 28U};
  });
}

inline void read_iq2_s(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    const unsigned at = (4 * r) + j;
    return Octet{long_point(grid, block[2 + at] | (field<2>(block + 66, at) << 8U)), block[34 + at],
                 field<4>(block + 74, at / 2)};
  });
}

inline void read_iq2_xs(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    const unsigned at = (4 * r) + j;
    const unsigned word = read<uint16_t>(block + 2 + (2 * at));
    return Octet{long_point(grid, word & 511U), with_parity(word >> 9U),
                 field<4>(block + 66, at / 2)};
  });
}

inline void read_iq2_xxs(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    const auto rest = read<uint32_t>(block + 6 + (8 * r));
    return Octet{long_point(grid, block[2 + (8 * r) + j]), with_parity(rest >> (7 * j)),
                 rest >> 28U};
  });
}

inline void read_iq1_m(const uint8_t* block, const uint8_t* grid, Run* runs) {
  // Four words, each with four 3-bit scales and then a nibble of the factor.
  const uint8_t* words = block + 48;
  unsigned factor = 0;
  for (unsigned i = 0; i < 4; ++i) factor |= field<4>(words + (2 * i), 3) << (4 * i);
  read_octets(Half{static_cast<uint16_t>(factor)}, runs, [&](unsigned r, unsigned j) {
    const unsigned at = (4 * r) + j;
    const unsigned high = field<4>(block + 32, at);
    const unsigned scales = read<uint16_t>(words + (r / 2 * 2));
    return Octet{long_point(grid, block[at] | ((high & 7U) << 8U)), (high >> 3U) * 0xFF,
                 (scales >> (at / 2 % 4 * 3)) & 7U};
  });
}

inline void read_iq1_s(const uint8_t* block, const uint8_t* grid, Run* runs) {
  read_octets(read<Half>(block), runs, [&](unsigned r, unsigned j) {
    const unsigned high = read<uint16_t>(block + 34 + (2 * r));
    return Octet{long_point(grid, block[2 + (4 * r) + j] | (((high >> (3 * j)) & 7U) << 8U)),
                 (high >> 15U) * 0xFF, (high >> 12U) & 7U};
  });
}

}  // namespace bellpull::formats
