// What several kernels use.
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace bellpull::cuda {

inline constexpr float kLargestHalf = 65504;
inline constexpr float kLowest = -3.4028235e38F;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return thread_index() % kLanes; }
__device__ __forceinline__ int warp_index() { return thread_index() / kLanes; }
__device__ __forceinline__ int block_x() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int block_y() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ int block_z() { return static_cast<int>(blockIdx.z); }
__device__ __forceinline__ int column_index() { return (block_y() * kThreads) + thread_index(); }
__device__ __forceinline__ int width_of(const RowsView& rows) {
  return static_cast<int>(rows.stride);
}

__device__ __forceinline__ float clamped(float value, float limit) {
  return fminf(fmaxf(value, -limit), limit);
}

// Always finite, so that what attention masks with a weight of zero cannot become NaN.
__device__ __forceinline__ uint16_t to_half(float value) {
  return round_to_half(clamped(value, kLargestHalf));
}

__device__ __forceinline__ size_t offset_of(const RowsView& rows, int row, int column) {
  return (static_cast<size_t>(row) * rows.stride) + column;
}

__device__ __forceinline__ float get(const RowsView& rows, int row, int column) {
  return rows.floats[offset_of(rows, row, column)];
}

__device__ __forceinline__ void put(const RowsView& rows, int row, int column, float value) {
  rows.floats[offset_of(rows, row, column)] = value;
  rows.halves[offset_of(rows, row, column)] = to_half(value * (1 / kHalfUnit));
}

__device__ __forceinline__ uint32_t word(const uint4& words, int index) {
  if (index < 2) return index == 0 ? words.x : words.y;
  return index == 2 ? words.z : words.w;
}

// Repeats one of the two halves in `pair`.
__device__ __forceinline__ uint32_t twice(uint32_t pair, int index) {
  return __byte_perm(pair, 0, index == 0 ? 0x1010U : 0x3232U);
}

// The half whose high byte is 0x64 is 1024 plus its low byte.
__device__ __forceinline__ uint32_t zero_of_bytes(uint32_t zero) {
  return (0x6400U + zero) * 0x10001U;
}

// Eight bytes as halves, less their zero point. It is exact.
__device__ __forceinline__ uint4 bytes_to_halves(uint2 bytes, uint32_t zero) {
  auto pair = [&](uint32_t four, uint32_t selector) {
    return subtract_halves(__byte_perm(four, 0x64U, selector), zero);
  };
  return {pair(bytes.x, 0x4140U), pair(bytes.x, 0x4342U), pair(bytes.y, 0x4140U),
          pair(bytes.y, 0x4342U)};
}

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Reduces over a warp. Every lane gets the same bits.
template <class Join, class T>
__device__ __forceinline__ T over_warp(T value) {
#pragma unroll
  for (int flip = kLanes / 2; flip > 0; flip /= 2) {
    value = Join()(value, __shfl_xor_sync(~0U, value, flip));
  }
  return value;
}

// Reduces over a block in the same way. `shared` has room for a value from each warp.
template <class Join, class T>
__device__ __forceinline__ T over_block(T value, T* shared) {
  value = over_warp<Join>(value);
  if (lane_index() == 0) shared[warp_index()] = value;
  __syncthreads();
  value = shared[0];
  for (int warp = 1; warp < block_threads() / kLanes; ++warp) value = Join()(value, shared[warp]);
  __syncthreads();
  return value;
}

// Orders floats as integers, and among equal ones puts the lower index ahead. It is never 0.
__device__ __forceinline__ uint64_t rank_of(float value, int index) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // without a negative zero
  const uint32_t ordered = (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
  return (uint64_t{ordered} << 32U) | ~static_cast<uint32_t>(index);
}

__device__ __forceinline__ int index_of(uint64_t rank) {
  return static_cast<int>(~static_cast<uint32_t>(rank));
}

__device__ __forceinline__ float value_of(uint64_t rank) {
  const auto ordered = static_cast<uint32_t>(rank >> 32U);
  return __uint_as_float((ordered >> 31U) != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ __forceinline__ float activate(const GatingView& gating, float gate, float up) {
  switch (static_cast<Activation>(gating.activation)) {
    case Activation::Silu: return gate * sigmoid(gate) * up;
    case Activation::Gelu:  // (1 + tanh(x)) / 2 = sigmoid(2x)
      return gate * sigmoid(gate * (1.5957691216F + (gate * gate * 0.0713548163F))) * up;
    case Activation::GeluErf: return gate * 0.5F * erfcf(gate * -0.70710678F) * up;
    case Activation::Sigmoid: return sigmoid(gate) * up;
    case Activation::ClampedSilu:
      gate = fminf(gate, gating.limit);
      return gate * sigmoid(gate * gating.slope) * (clamped(up, gating.limit) + 1);
    case Activation::SoftCap: return gating.limit * tanhf(gate / gating.limit) * up;
  }
  return 0;
}

}  // namespace bellpull::cuda
