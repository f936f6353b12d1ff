#include "model/low_rank.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "formats/floats.h"
#include "model/require.h"
#include "model/sizes.h"

namespace bellpull {
namespace {

constexpr float kLargestCode = 127;

// Encodes values(0) to values(count - 1) into `to`, at the indices that `place` gives. Returns what
// a code of 1 stands for. Halves are scaled too, since B's values may lie below their range.
template <class Values, class Place>
float encode(int count, const Values& values, bool is_int8, const Place& place, uint8_t* to) {
  float peak = 0;
  for (int i = 0; i < count; ++i) {
    require(std::isfinite(values(i)), "an adapter has a weight that is not finite");
    peak = std::max(peak, std::abs(values(i)));
  }
  for (int i = 0; i < count && peak > 0; ++i) {
    const float code = values(i) / peak * kLargestCode;
    if (is_int8) {
      to[place(i)] = static_cast<uint8_t>(std::lround(code));
    } else {
      const formats::Half half = formats::to_half(code);
      std::memcpy(to + (place(i) * sizeof half), &half, sizeof half);
    }
  }
  return peak / kLargestCode;
}

}  // namespace

LowRank pack_low_rank(int adapter, int rank, std::span<const float> a, std::span<const float> b,
                      bool is_int8) {
  require(
      adapter >= 0 && 0 < rank && rank <= kMaxRank && a.size() % rank == 0 && b.size() % rank == 0,
      "an adapter's matrices do not fit its rank");
  const auto rows = static_cast<int>(b.size() / rank);
  const auto columns = static_cast<int>(a.size() / rank);
  LowRank packed{adapter, rank, rows, columns, is_int8};
  const size_t code_bytes = is_int8 ? 1 : sizeof(formats::Half);
  packed.a.resize(a.size() * code_bytes);
  packed.b.resize(round_up(rows, kLowRankStrip) * code_bytes * rank);
  for (size_t r = 0; std::cmp_less(r, rank); ++r) {
    const float of_a = encode(
        columns, [&](size_t i) { return a[(r * columns) + i]; }, is_int8,
        [&](size_t i) { return (r * columns) + i; }, packed.a.data());
    const float of_b = encode(
        rows, [&](size_t i) { return b[(i * rank) + r]; }, is_int8,
        [&](size_t i) {
          return (((i / kLowRankStrip * rank) + r) * kLowRankStrip) + (i % kLowRankStrip);
        },
        packed.b.data());
    packed.units.push_back(of_a * of_b);
  }
  return packed;
}

}  // namespace bellpull
