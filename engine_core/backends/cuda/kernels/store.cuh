// What comes before attention: RoPE, and storing keys and values in their pages.
#pragma once

#include "backends/cuda/kernels/pages.cuh"
#include "backends/cuda/kernels/rope.cuh"

namespace bellpull::cuda {

// For one row, in shared memory.
struct Rotation {
  Angle angles[kMaxKeySize / 2];
  float query_factor;

  // A whole block calls it, and then a barrier is needed.
  __device__ __forceinline__ void set(const NewRows& rows, const RowPlace& place) {
#pragma unroll 1
    for (int pair = thread_index(); pair < rows.rope.pairs; pair += kThreads) {
      angles[pair] = angle_of(rows.rope, place, pair);
    }
    if (thread_index() != 0) return;
    query_factor = 1;
    if (rows.query_growth == 0) return;
    const int periods = place.position / rows.growth_period;
    query_factor += rows.query_growth * log1pf(static_cast<float>(periods));
  }

  [[nodiscard]] __device__ __forceinline__ float of(const NewRows& rows, const float* head,
                                                    int dimension) const {
    return rotated(rows.rope, head, dimension, [&](int pair) { return angles[pair]; });
  }
};

// A whole warp calls it.
__device__ __forceinline__ void store_head(const NewRows& rows, const Rotation& rotation, int row,
                                           const CacheView& cache, int page, int token, int kv_head,
                                           bool is_values) {
  constexpr int kAtOnce = 4;  // dimensions that a lane loads before it stores any
  const int size = cache.head_size;
  const PagePart part(cache, page, kv_head, is_values);
  const float* head =
      (is_values ? rows.values : rows.keys).floats + offset_of(rows.keys, row, kv_head * size);
#pragma unroll 1
  for (int first = 0; first < size; first += kAtOnce * kLanes) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = min(first + (i * kLanes) + lane_index(), size - 1);
      values[i] = is_values ? head[at] : rotation.of(rows, head, at);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + (i * kLanes) >= size) break;
      const int at = first + (i * kLanes) + lane_index();
      part.write(token, at, at < size ? values[i] : 0);
    }
  }
}

}  // namespace bellpull::cuda
