// Types with 256 columns to a block, and small integer scales under one factor.
#pragma once

#include "formats/block_fields.h"

namespace bellpull::formats {

inline void read_q2_k(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                      Run* __restrict runs) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    Run& run = runs[r];
    std::memcpy(run.factors, block + 80, sizeof run.factors);
    for (unsigned i = 0; i < 4; ++i) run.scales[i / 2][i % 2] = field<4>(block, (4 * r) + i);
    for (int i = 0; i < kRunColumns; ++i) run.codes[i] = crumb(block + 16, r, i);
  }
}

inline void read_q3_k(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                      Run* __restrict runs) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    Run& run = runs[r];
    run.factors[0] = read<Half>(block + 108);
    for (unsigned part = 0; part < 2; ++part) {
      const unsigned at = (2 * r) + part;
      const unsigned low = field<4>(block + 96 + (at % 8), at / 8);
      run.scales[part][0] = (low | (field<2>(block + 104 + (at % 4), at / 4) << 4U)) - 32;
    }
    // The file's codes stand for code - 4.
    for (int i = 0; i < kRunColumns; ++i) {
      run.codes[i] =
          (crumb(block + 32, r, i) | (((block[i] >> r) & 1U) << 2U)) + (kGroup4Split.zero - 4);
    }
  }
}

// Q4_K and Q5_K: two factors, then eight 6-bit scales and minimums. `nibbles` has the codes.
inline void read_k_nibbles(const uint8_t* __restrict block, const uint8_t* __restrict nibbles,
                           Run* __restrict runs) {
  const uint8_t* packed = block + 4;
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    Run& run = runs[r];
    std::memcpy(run.factors, block, sizeof run.factors);
    for (unsigned kind = 0; kind < 2; ++kind) {
      const unsigned first = packed[(4 * kind) + (r % 4)];
      const unsigned low = field<4>(packed + 8 + (r % 4), kind);
      run.scales[0][kind] = r < 4 ? first & 0x3FU : low | ((first >> 6U) << 4U);
    }
    const uint8_t* from = nibbles + (r / 2 * kRunColumns);
    for (int i = 0; i < kRunColumns; ++i) run.codes[i] = (from[i] >> (4 * (r % 2))) & 0x0FU;
  }
}

inline void read_q4_k(const uint8_t* block, const uint8_t* /*grid*/, Run* runs) {
  read_k_nibbles(block, block + 16, runs);
}

inline void read_q5_k(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                      Run* __restrict runs) {
  read_k_nibbles(block, block + 48, runs);
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    for (int i = 0; i < kRunColumns; ++i) runs[r].codes[i] |= ((block[16 + i] >> r) & 1U) << 4U;
  }
}

inline void read_q6_k(const uint8_t* __restrict block, const uint8_t* /*grid*/,
                      Run* __restrict runs) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    Run& run = runs[r];
    run.factors[0] = read<Half>(block + 208);
    for (unsigned part = 0; part < 2; ++part) run.scales[part][0] = block[192 + (2 * r) + part];
    const uint8_t* low = block + (r / 4 * 64) + (r % 2 * kRunColumns);
    for (int i = 0; i < kRunColumns; ++i) {
      run.codes[i] = ((low[i] >> (r % 4 / 2 * 4)) & 0x0FU) | (crumb(block + 128, r, i) << 4U);
    }
  }
}

inline void read_iq4_xs(const uint8_t* block, const uint8_t* /*grid*/, Run* runs) {
  for (unsigned r = 0; r < kGroupRuns; ++r) {
    runs[r].factors[0] = read<Half>(block);
    runs[r].scales[0][0] = (field<4>(block + 4, r) | (field<2>(block + 2, r) << 4U)) - 32;
    read_nibbles(block + 8 + (16 * r), 16, runs[r].codes);
  }
}

}  // namespace bellpull::formats
