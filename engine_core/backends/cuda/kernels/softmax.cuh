// The arithmetic that both attention kernels keep to, so that they give a query the same bits.
//
// A context is cut into segments at fixed positions. Each has a softmax of its own, and they are
// folded together in order, whether one block does them all or several share them. A position that
// a query does not see adds an exact zero, so its neighbours in the bundle cannot change its bits.
// Scores are logarithms to base 2.
//
// A segment's total is a tree. Its leaves are tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of a page. Pages
// that lie 4, 2 and 1 apart are added next, and then the values of t that lie 2 and 1 apart.
#pragma once

#include "backends/cuda/kernels/pages.cuh"

namespace bellpull::cuda {

inline constexpr int kSegmentPages = kSegmentTokens / kPageTokens;
static_assert(kSegmentPages * 4 == kLanes);

// When two segments' softmaxes are merged: the factors of the values so far, and of the next ones.
struct Shares {
  float kept, added;

  [[nodiscard]] __device__ __forceinline__ float of(float so_far, float next) const {
    return fmaf(so_far, kept, next * added);
  }
};

struct Softmax {
  float peak, total;

  __device__ __forceinline__ Shares fold(const Softmax& next) {
    const float higher = fmaxf(peak, next.peak);
    const Shares shares{two_to_the(peak - higher), two_to_the(next.peak - higher)};
    *this = {higher, shares.of(total, next.total)};
    return shares;
  }
};

// Turns four scores into weights, and returns their sum.
__device__ __forceinline__ float weigh_leaf(float4 scores, float peak, uint2& halves) {
  const float4 w{two_to_the(scores.x - peak), two_to_the(scores.y - peak),
                 two_to_the(scores.z - peak), two_to_the(scores.w - peak)};
  halves = {round_to_halves(w.x, w.y), round_to_halves(w.z, w.w)};
  return (w.x + w.y) + (w.z + w.w);
}

__device__ __forceinline__ float peak_of(float4 scores, float peak) {
  return fmaxf(fmaxf(fmaxf(scores.x, scores.y), fmaxf(scores.z, scores.w)), peak);
}

// `first` is the position of the leaf's first token. Against any peak, even kLowest, a position
// that is not seen then has no weight.
template <class Sees>
__device__ __forceinline__ float4 masked(float4 scores, int first, const Sees& sees) {
  return {sees(first) ? scores.x : minus_infinity(), sees(first + 1) ? scores.y : minus_infinity(),
          sees(first + 8) ? scores.z : minus_infinity(),
          sees(first + 9) ? scores.w : minus_infinity()};
}

// One query of a bundle.
struct Query {
  int row;
  int head;

  __device__ __forceinline__ Query(const AttendArgs& a, const Bundle& bundle, int kv_head,
                                   int index)
      : row((bundle.first + index) / a.group),
        head((kv_head * a.group) + ((bundle.first + index) % a.group)) {}

  [[nodiscard]] __device__ __forceinline__ Softmax start(const AttendArgs& a) const {
    return a.sinks == nullptr ? Softmax{kLowest, 0} : Softmax{a.sinks[head] * kLog2E, 1};
  }
  [[nodiscard]] __device__ __forceinline__ Positions seen(const AttendArgs& a) const {
    return seen_by(a.places[row], a.cache.sliding_window, a.reach);
  }
};

}  // namespace bellpull::cuda
