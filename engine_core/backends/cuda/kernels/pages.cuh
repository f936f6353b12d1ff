// Reads and writes the pages of a CacheView.
#pragma once

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/sequence_kernels.h"

namespace bellpull::cuda {

inline constexpr int kSquare = 16;
static_assert(kPageTokens == kSquare && kQuantizedRun == kLanes);

__device__ __forceinline__ uint8_t* head_in(const CacheView& cache, int page, int kv_head) {
  return cache.data + (page * page_bytes(cache)) + (kv_head * head_bytes(cache));
}

// The keys or the values of one head in one page. Keys have a row for each token, and values a row
// for each dimension.
class PagePart {
 public:
  __device__ __forceinline__ PagePart(const CacheView& cache, int page, int kv_head, bool is_values)
      : head_(head_in(cache, page, kv_head)),
        size_(cache.head_size),
        parts_(parts_of(cache)),
        is_coded_(cache.quantized != 0),
        is_values_(is_values) {}

  // A whole warp calls it, with one of 32 dimensions in each lane. Lanes past the head must give 0.
  __device__ __forceinline__ void write(int token, int dimension, float value) const {
    const int at = element_at(token, dimension);
    if (!is_coded_) {
      if (dimension < size_) reinterpret_cast<uint16_t*>(head_)[at] = to_half(value);
      return;
    }
    value = clamped(value, 65000);  // with the scale rounded up, it must still fit a half
    const float peak = over_warp<Largest>(fabsf(value));
    const float code = peak > 1e-20F ? rintf(value * (127 / peak)) : 0;
    if (dimension < size_) head_[at] = static_cast<uint8_t>(kZero + static_cast<int>(code));
    if (lane_index() == 0) scales(dimension)[token] = to_half(peak / 127);
  }

  // This lane's share of a square, in a cache of halves.
  [[nodiscard]] __device__ __forceinline__ const uint4* halves(int square) const {
    return reinterpret_cast<const uint4*>(head_ + (2 * first_element(square, lane_index())));
  }

  // Reads 16 tokens by 16 dimensions, as the first operand of `mma`. The cache's type is a constant
  // here, or the loads of several squares could not be made at once.
  template <bool kIsCoded>
  [[nodiscard]] __device__ __forceinline__ uint4 read(int square) const {
    if (!kIsCoded) return load_once(halves(square));
    const int lane = lane_index();
    const int at = first_element(square, lane);
    const uint4 codes =
        bytes_to_halves(*reinterpret_cast<const uint2*>(head_ + at), zero_of_bytes(kZero));
    const auto* pairs = reinterpret_cast<const uint32_t*>(scales(square * kSquare));
    const int pair = is_values_ ? lane % 4 : lane / 8;
    const uint32_t early = is_values_ ? pairs[pair] : twice(pairs[pair], lane / 4 % 2);
    const uint32_t late = is_values_ ? pairs[pair + 4] : twice(pairs[pair + 4], lane / 4 % 2);
    return {fma_halves(codes.x, early, 0), fma_halves(codes.y, is_values_ ? early : late, 0),
            fma_halves(codes.z, is_values_ ? late : early, 0), fma_halves(codes.w, late, 0)};
  }

 private:
  static constexpr int kZero = 128;

  [[nodiscard]] __device__ __forceinline__ int element_at(int token, int dimension) const {
    const int row = is_values_ ? dimension % kSquare : token;
    const int column = is_values_ ? token : dimension % kSquare;
    return first_element(dimension / kSquare, (row % 8 * 4) + (column % 8 / 2)) + (column / 8 * 4) +
           (row / 8 * 2) + (column % 2);
  }

  [[nodiscard]] __device__ __forceinline__ int first_element(int square, int lane) const {
    return (((is_values_ ? size_ : 0) + (square * kSquare)) * kSquare) + (lane * 8);
  }

  [[nodiscard]] __device__ __forceinline__ uint16_t* scales(int dimension) const {
    const int run = (is_values_ ? ceil_div(size_, kQuantizedRun) : 0) + (dimension / kQuantizedRun);
    return reinterpret_cast<uint16_t*>(head_ + (parts_ * kPageTokens * size_)) +
           (run * kPageTokens);
  }

  uint8_t* head_;
  int size_;
  int parts_;
  bool is_coded_;
  bool is_values_;
};

}  // namespace bellpull::cuda
