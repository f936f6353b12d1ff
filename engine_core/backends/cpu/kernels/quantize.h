// Quantises activations to int8, a row at a time.
#pragma once

#include "backends/cpu/kernels/tiles.h"
#include "backends/cpu/strip.h"

namespace bellpull::cpu {
namespace {

// The zero point left to subtract from each code, after any centring that `dot` does.
template <class L>
constexpr int kZeroOf = !L::kSmall && kCentresBytes ? 0 : L::kZero;

// Whether each pair of activations is scaled to sum to 128 at most, so that `dot` can work in 16
// bits. That saves a third of a matmul's time. It costs precision, for which more outliers make up.
template <class L>
constexpr bool kBoundsPairs = kSumsIn16Bits && !L::kSmall;
template <class L>
constexpr int kOutliersOf = kBoundsPairs<L> ? kMaxOutliers : 4;

// Whether ActivationBlock::terms corrects for the zero point. A layout with two parts and minimums
// needs both terms for its activations' sums, and has no zero point.
template <class L>
constexpr bool kHasZeroTerm = L::kParts == 1 || !L::kMinimum;
// Whether that correction is folded into the float bias, which saves a load in a loop that is bound
// by loads. Rounding the bias costs a tenth of what rounding the activations does, or less.
template <class L>
constexpr bool kZeroInBias = kHasZeroTerm<L> && kHasFma && !kShort<L>;

// What a part's integer sum starts from.
template <class L>
BELLPULL_INLINE int32_t start_of(const ActivationBlock& block, int part) {
  if constexpr (kShort<L> && !L::kCentred) return 0;
  if constexpr (kHasZeroTerm<L> && !kZeroInBias<L>) return block.terms[part];
  return kShort<L> ? 0 : kMagicBits;
}

template <class L>
BELLPULL_INLINE float bias_of(const ActivationBlock& block, int part) {
  return kZeroInBias<L> ? as<float>(block.terms[part]) : block.bias;
}

// The sum of a part's activations, for layouts with minimums.
BELLPULL_INLINE float total_of(const ActivationBlock& block, int part) {
  return as<float>(block.terms[1 - part]);
}

// Rounded up to two trailing zero bits, which makes kMagic * scale exact for `unbias`.
BELLPULL_INLINE float scale_for(float peak) {
  return as<float>((as<uint32_t>(peak * (1.0F / 127)) + 3) & ~3U);
}

// Moves the Count largest values of a row to `out`, and copies the others to `rest`.
template <int Count>
void take_outliers(const float* in, int tiles, float* rest, Outliers& out) {
  // Magnitudes order like their bits. With the column in the low bits of each, one maximum finds
  // both; the bits that this costs only blur the choice between near equals.
  constexpr int32_t kColumnBits = kMaxColumns - 1;
  constexpr int32_t kValueBits = 0x7FFFFFFF & ~kColumnBits;
  Ints lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  // Each lane keeps its largest few, in order.
  Ints best[Count] = {};
  for (int column = 0; column < tiles * kTile; column += kLanes, lanes += kLanes) {
    prefetch(in + column + 1024);  // much of the row is in another core's cache
    store(rest + column, widen(in + column));
    Ints keys = (load<Ints>(in + column) & kValueBits) | lanes;
    BELLPULL_UNROLL
    for (Ints& held : best) {
      const Ints loser = keys < held ? keys : held;
      held = keys > held ? keys : held;
      keys = loser;
    }
  }
  for (int taken = 0; taken < Count; ++taken) {
    int32_t key = 0;
    for (int lane = 0; lane < kLanes; ++lane) key = best[0][lane] > key ? best[0][lane] : key;
    const Ints is_taken = best[0] == key;
    BELLPULL_UNROLL
    for (int rank = 1; rank < Count; ++rank)
      best[rank - 1] = is_taken ? best[rank] : best[rank - 1];
    const int column = key & kColumnBits;
    const float scale = scale_for(rest[column]);
    out.each[taken] = {column / kTile, column % kTile / 4, kOutlierCode << (8 * (column % 4)),
                       scale, -kMagic * scale};
    rest[column] = 0;
  }
}

// The start of a sum that subtracts `zero` from each code. Lane i of `activations` has the sum of
// the columns that are i modulo 4. With Short, the start is two 16-bit halves.
template <bool Short>
BELLPULL_INLINE int32_t start_for(Ints activations, int zero) {
  if constexpr (!Short) return kMagicBits - (zero * sum(activations));
  Ints shifts{};
  for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = lane % 4 < 2 ? 0 : 16;
  const auto both = static_cast<uint32_t>(sum(activations << shifts)) * -zero;
  return static_cast<int32_t>(both + ((both & 0x8000U) << 1U));  // gives back the low one's borrow
}

template <class L>
void quantize_row(const float* in, int tiles, int zero, ActivationBlock* out, ptrdiff_t stride) {
  for (int tile = 0; tile < tiles; ++tile, in += kTile, out += stride) {
    Floats peaks{};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats values = widen(in + (v * kLanes));
      peaks = larger(peaks, magnitude(values));
      if constexpr (kBoundsPairs<L>) {
        const auto seconds = as<Floats>(as<VectorOf<uint64_t, kLanes / 2>::Type>(values) >> 32);
        peaks = larger(peaks, magnitude(values + seconds));
      }
    }
    const float scale = scale_for(largest(peaks) + 1e-28F);  // the floor keeps 1 / scale finite
    const float inverse = 1.0F / scale;
    Ints parts[L::kParts] = {};
    BELLPULL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Ints codes = nearest(widen(in + (v * kLanes)) * inverse);
      narrow(out->codes + (v * kLanes), codes);
      // Masked, so that even a NaN cannot overflow the sums.
      parts[L::kParts * v / kTileVectors] += as<Ints>(as<Words>(codes) << 24) >> 24;
    }
    out->scale = scale;
    out->bias = -kMagic * scale;
    BELLPULL_UNROLL
    for (int part = 0; part < L::kParts; ++part) {
      if constexpr (kZeroInBias<L>) {
        const auto excess = static_cast<float>(zero * sum(parts[part]));
        out->terms[part] = as<int32_t>(-(kMagic + excess) * scale);
      } else if constexpr (kHasZeroTerm<L>) {
        out->terms[part] = start_for<kShort<L>>(parts[part], zero);
      }
      if constexpr (L::kMinimum) {
        out->terms[1 - part] = as<int32_t>(static_cast<float>(sum(parts[part])) * scale);
      }
    }
  }
}

}  // namespace
}  // namespace bellpull::cpu
