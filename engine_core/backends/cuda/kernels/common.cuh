// What several kernels use.
#pragma once

#include <type_traits>

#include "backends/cuda/kernels.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace bellpull::cuda {

inline constexpr float kLargestHalf = 65504;
inline constexpr float kLog2E = 1.44269504F;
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

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xFF800000U); }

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

__device__ __forceinline__ uint32_t to_halves(float low, float high) {
  return round_to_halves(clamped(low, kLargestHalf), clamped(high, kLargestHalf));
}

__device__ __forceinline__ uint32_t for_matmuls(float2 pair) {
  return to_halves(pair.x * (1 / kHalfUnit), pair.y * (1 / kHalfUnit));
}

// See RowsView. It goes by the offset, since a row may be a part of a wider one.
__device__ __forceinline__ uint16_t* half_at(const RowsView& rows, size_t offset) {
  return rows.halves +
         ((offset & ~size_t{0x1E}) | ((offset & 0x06U) << 2U) | ((offset & 0x18U) >> 2U));
}

__device__ __forceinline__ void put(const RowsView& rows, int row, int column, float value) {
  const size_t offset = offset_of(rows, row, column);
  if (rows.floats != nullptr) rows.floats[offset] = value;
  if (rows.halves != nullptr) *half_at(rows, offset) = to_half(value * (1 / kHalfUnit));
}

// Neighbours in a row, whose column and width are multiples of their count.
template <int Count>
struct alignas(Count * sizeof(float)) Floats {
  float at[Count];

  __device__ __forceinline__ void operator+=(const Floats& more) {
#pragma unroll
    for (int i = 0; i < Count; ++i) at[i] += more.at[i];
  }
};

template <int Count>
__device__ __forceinline__ Floats<Count> floats_at(const float* first) {
  return *reinterpret_cast<const Floats<Count>*>(first);
}

template <int Count>
__device__ __forceinline__ void put(const RowsView& rows, int row, int column,
                                    const Floats<Count>& values) {
  if constexpr (Count == 1) return put(rows, row, column, values.at[0]);
  const size_t offset = offset_of(rows, row, column);
  if (rows.floats != nullptr) *reinterpret_cast<Floats<Count>*>(rows.floats + offset) = values;
  if (rows.halves == nullptr) return;
  auto* pairs = reinterpret_cast<uint32_t*>(half_at(rows, offset));
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    pairs[4 * i] = for_matmuls({values.at[2 * i], values.at[(2 * i) + 1]});
  }
}

// 32 columns from a multiple of 32, as the results of four `mma`s lie: of lane 4g + t, pair i has
// columns 8i + 2t and the next.
__device__ __forceinline__ void put_by_quad(const RowsView& rows, int row, int first,
                                            const float2 (&pairs)[4]) {
  const int t = lane_index() % 4;
  if (rows.floats != nullptr) {
    auto* floats = reinterpret_cast<float2*>(rows.floats + offset_of(rows, row, first));
#pragma unroll
    for (int i = 0; i < 4; ++i) floats[(4 * i) + t] = pairs[i];
  }
  if (rows.halves == nullptr) return;
  reinterpret_cast<uint4*>(rows.halves + offset_of(rows, row, first))[t] = {
      for_matmuls(pairs[0]), for_matmuls(pairs[1]), for_matmuls(pairs[2]), for_matmuls(pairs[3])};
}

// How a kernel begins if it has nothing to do before the previous one has ended.
__device__ __forceinline__ void take_turn() {
  let_next_start();
  wait_for_previous();
}

// The same, and says whether the block's x is below `count`, or only pads the grid.
__device__ __forceinline__ bool take_turn(const int* count) {
  const bool has_work = block_x() < *count;
  take_turn();
  return has_work;
}

__device__ __forceinline__ bool take_turn(const RowsView& rows) { return take_turn(rows.count); }

__device__ __forceinline__ uint32_t word(const uint4& words, int index) {
  if (index < 2) return index == 0 ? words.x : words.y;
  return index == 2 ? words.z : words.w;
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

// Reduces over a warp, or over each run of its lanes. Every lane gets the same bits.
template <class Join, int Lanes = kLanes, class T>
__device__ __forceinline__ T over_warp(T value) {
#pragma unroll
  for (int flip = Lanes / 2; flip > 0; flip /= 2) {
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
  // Zero changes no sum, and the first value no maximum.
  const T neutral = std::is_same_v<Join, Sum> ? T{} : shared[0];
  value = over_warp<Join>(lane_index() < block_threads() / kLanes ? shared[lane_index()] : neutral);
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

__device__ __forceinline__ float sigmoid(float x) {
  return reciprocal(1 + two_to_the(x * -kLog2E));
}

template <int Count>
__device__ __forceinline__ Floats<Count> activate(const GatingView& gating, Floats<Count> gates,
                                                  const Floats<Count>& ups) {
  auto each = [&](const auto& of) {
#pragma unroll
    for (int i = 0; i < Count; ++i) gates.at[i] = of(gates.at[i], ups.at[i]);
    return gates;
  };
  switch (static_cast<Activation>(gating.activation)) {
    case Activation::Silu: return each([](float x, float up) { return x * sigmoid(x) * up; });
    case Activation::Gelu:  // (1 + tanh(x)) / 2 = sigmoid(2x)
      return each([](float x, float up) {
        return x * sigmoid(x * (1.5957691216F + (x * x * 0.0713548163F))) * up;
      });
    case Activation::GeluErf:
      return each([](float x, float up) { return x * 0.5F * erfcf(x * -0.70710678F) * up; });
    case Activation::Sigmoid: return each([](float x, float up) { return sigmoid(x) * up; });
    case Activation::ClampedSilu:
      return each([&](float x, float up) {
        x = fminf(x, gating.limit);
        return x * sigmoid(x * gating.slope) * (clamped(up, gating.limit) + 1);
      });
    case Activation::SoftCap:
      return each([&](float x, float up) { return gating.limit * tanhf(x / gating.limit) * up; });
  }
  return gates;
}

}  // namespace bellpull::cuda
