// Activations as int8, a row at a time.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

constexpr int kTileVectors = kTile / kLanes;
constexpr int kOutlierCode = 127;

// What `dot` leaves for the sum's start to take off each code.
template <class L>
constexpr int kZeroOf = L::kBits == 8 && kCentresBytes ? 0 : L::kZero;

// Two trailing zero bits make kMagic * scale exact.
BELLPULL_INLINE float scale_for(float peak) {
  return as<float>((as<uint32_t>(peak * (1.0F / 127)) + 3) & ~3U);
}

// Copies a row to `rest`, but for its largest values.
void take_outliers(const float* in, int tiles, float* rest, Outliers& out) {
  // Magnitudes order like their bits. With the column in the low bits of each, one maximum finds
  // both; the bits that this costs only blur the choice between near equals.
  constexpr int32_t kColumnBits = kMaxColumns - 1;
  constexpr int32_t kValueBits = 0x7FFFFFFF & ~kColumnBits;
  Ints lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  // Each lane keeps its largest few, in order.
  Ints best[kOutliers] = {};
  for (int column = 0; column < tiles * kTile; column += kLanes, lanes += kLanes) {
    store(rest + column, widen(in + column));
    Ints keys = (load<Ints>(in + column) & kValueBits) | lanes;
    BELLPULL_UNROLL
    for (Ints& held : best) {
      const Ints loser = keys < held ? keys : held;
      held = keys > held ? keys : held;
      keys = loser;
    }
  }
  for (Outlier& outlier : out.each) {
    int32_t key = 0;
    for (int lane = 0; lane < kLanes; ++lane) key = best[0][lane] > key ? best[0][lane] : key;
    const Ints is_taken = best[0] == key;
    BELLPULL_UNROLL
    for (int rank = 1; rank < kOutliers; ++rank)
      best[rank - 1] = is_taken ? best[rank] : best[rank - 1];
    const int column = key & kColumnBits;
    const float scale = scale_for(rest[column]);
    outlier = {column / kTile, column % kTile / 4, kOutlierCode << (8 * (column % 4)), scale,
               -kMagic * scale};
    rest[column] = 0;
  }
}

template <class L>
void quantize_row(const float* in, int tiles, Block* out, ptrdiff_t stride) {
  constexpr int kZero = kZeroOf<L>;
  for (int tile = 0; tile < tiles; ++tile, in += kTile, out += stride) {
    Floats peaks{};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      peaks = larger(peaks, magnitude(widen(in + (v * kLanes))));
    const float scale = scale_for(largest(peaks) + 1e-28F);  // the floor keeps 1 / scale finite
    const float inverse = 1.0F / scale;
    Ints halves[2] = {};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Ints codes = nearest(widen(in + (v * kLanes)) * inverse);
      narrow(out->codes + (v * kLanes), codes);
      // Masked, so that even a NaN cannot overflow the sums.
      halves[2 * v / kTileVectors] += as<Ints>(as<Words>(codes) << 24) >> 24;
    }
    out->scale = scale;
    out->bias = -kMagic * scale;
    if constexpr (L::kScales == Scales::Split) {
      out->start[0] = kMagicBits - (kZero * sum(halves[0]));
      out->start[1] = kMagicBits - (kZero * sum(halves[1]));
    } else {
      const int32_t total = sum(halves[0] + halves[1]);
      out->start[0] = kMagicBits - (kZero * total);
      out->start[1] = as<int32_t>(static_cast<float>(total) * scale);
    }
  }
}

void quantize(Layout layout, const float* in, int tiles, Block* out, ptrdiff_t stride) {
  with_layout(layout, [&]<class L>(L) {
    if constexpr (L::kCoded) quantize_row<L>(in, tiles, out, stride);
  });
}

}  // namespace
}  // namespace bellpull::cpu
