// What a LoRA adapter adds to one matrix's results: B (A x), where A has only `rank` rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bellpull {

inline constexpr int kMaxRank = 512;
inline constexpr int kLowRankStrip = 32;  // outputs

// Every back end reads the codes in this layout.
struct LowRank {
  int adapter = 0;
  int rank = 0;
  int rows = 0;  // these two are the matrix's
  int columns = 0;
  bool is_int8 = false;        // or else halves
  std::vector<uint8_t> a{};    // [rank][column]
  std::vector<uint8_t> b{};    // [strip][rank][row of the strip]
  std::vector<float> units{};  // by rank: what a code of A times one of B stands for
};

// `a` is [rank][column], and `b` is [row][rank].
LowRank pack_low_rank(int adapter, int rank, std::span<const float> a, std::span<const float> b,
                      bool is_int8);

// One of the adapters of a sequence.
struct AdapterUse {
  int adapter = 0;
  float scale = 1;
};

// One of the adapters of a row. Lists of these are sorted by adapter, and then by row.
struct AdaptedRow {
  int adapter = 0;
  int row = 0;
  float scale = 1;
};

}  // namespace bellpull
