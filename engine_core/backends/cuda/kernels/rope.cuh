#pragma once

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/sequence_kernels.h"

namespace bellpull::cuda {

struct Angle {
  float sine, cosine;
};

__device__ __forceinline__ Angle angle_of(const RopeView& r, const RowPlace& place, int pair) {
  const int along = r.axes == nullptr ? place.position : place.along[r.axes[pair]];
  Angle angle{};
  sincosf(static_cast<float>(along) * r.frequencies[pair], &angle.sine, &angle.cosine);
  return angle;
}

// Dimension `pair` of a head, and the one that rotates with it.
__device__ __forceinline__ float2 turn(const RopeView& r, Angle angle, const float* head,
                                       int pair) {
  const float before = head[pair];
  const float after = head[pair + r.pairs];
  return {((before * angle.cosine) - (after * angle.sine)) * r.scale,
          ((after * angle.cosine) + (before * angle.sine)) * r.scale};
}

// One dimension of a head, after RoPE.
template <class AngleOfPair>
__device__ __forceinline__ float rotated(const RopeView& r, const float* head, int dimension,
                                         const AngleOfPair& angle_of_pair) {
  if (r.pairs == 0) return head[dimension];
  // There is no branch by dimension, so that a lane's loads for several can be made at once.
  const int pair = min(dimension < r.pairs ? dimension : dimension - r.pairs, r.pairs - 1);
  const float own = head[dimension];
  const float2 both = turn(r, angle_of_pair(pair), head, pair);
  if (dimension >= 2 * r.pairs) return own;
  return dimension < r.pairs ? both.x : both.y;
}

}  // namespace bellpull::cuda
