#pragma once

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/sequence_kernels.h"

namespace bellpull::cuda {

// Dimension `pair` of a head, and the one that rotates with it.
__device__ __forceinline__ void rope(const RopeView& r, const RowPlace& place, const float* head,
                                     int pair, float& x, float& y) {
  const int along = r.axes == nullptr ? place.position : place.along[r.axes[pair]];
  float sine = 0;
  float cosine = 0;
  sincosf(static_cast<float>(along) * r.frequencies[pair], &sine, &cosine);
  const float before = head[pair];
  const float after = head[pair + r.pairs];
  x = ((before * cosine) - (after * sine)) * r.scale;
  y = ((after * cosine) + (before * sine)) * r.scale;
}

// One dimension of a head, after RoPE.
__device__ __forceinline__ float rotated(const RopeView& r, const RowPlace& place,
                                         const float* head, int dimension) {
  if (dimension >= 2 * r.pairs) return head[dimension];
  float x = 0;
  float y = 0;
  rope(r, place, head, dimension % r.pairs, x, y);
  return dimension < r.pairs ? x : y;
}

}  // namespace bellpull::cuda
