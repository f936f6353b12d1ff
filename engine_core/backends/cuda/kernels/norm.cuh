// The norm of one run of a row, by a block, or by a warp if the run is short. It is a kernel, and
// the end of another.
#pragma once

#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {

// A thread has every so many fours of columns. Only the widest models give it more than one, so
// only the first stays in its registers.
template <bool kIsShort>
class Norm {
 public:
  // It reads only the weights, which need not wait for the previous kernel.
  __device__ __forceinline__ Norm(const NormArgs& a, int first)
      : a_(a),
        first_(first),
        weights_(a.weight + (first % a.weights)),
        own_weights_(floats_at<4>(weights_ + own())) {}

  // The thread's first column, or if it has none, the last thread's.
  [[nodiscard]] __device__ __forceinline__ int own() const {
    return min(4 * thread(), a_.size - 4);
  }

  [[nodiscard]] __device__ __forceinline__ Floats<4> input(int at) const {
    return floats_at<4>(a_.in.floats + offset_of(a_.in, block_x(), first_ + at));
  }

  // `sums` is shared memory, for each warp.
  __device__ __forceinline__ void apply(const Floats<4>& own_values, float* sums) const {
    auto for_fours = [&](const auto& use) {
#pragma unroll 1
      for (int at = 4 * thread(); at < a_.size; at += 4 * threads()) {
        use(at, at == own() ? own_values : input(at));
      }
    };
    auto mean_of = [&](const auto& term) {
      float sum = 0;
      for_fours([&](int, Floats<4> x) {
        sum += (term(x.at[0]) + term(x.at[1])) + (term(x.at[2]) + term(x.at[3]));
      });
      sum = kIsShort ? over_warp<Sum>(sum) : over_block<Sum>(sum, sums);
      return sum * reciprocal(static_cast<float>(a_.size));
    };
    const float mean = a_.bias == nullptr ? 0 : mean_of([](float x) { return x; });
    const float variance = mean_of([&](float x) { return (x - mean) * (x - mean); });
    const float factor = reciprocal(sqrtf(variance + a_.epsilon));
    for_fours([&](int at, Floats<4> x) {
      const Floats<4> weight = at == own() ? own_weights_ : floats_at<4>(weights_ + at);
#pragma unroll
      for (int i = 0; i < 4; ++i) x.at[i] = (x.at[i] - mean) * factor * weight.at[i];
      if (a_.bias != nullptr) x += floats_at<4>(a_.bias + (first_ % a_.weights) + at);
      if (a_.add != 0) x += floats_at<4>(a_.out.floats + offset_of(a_.out, block_x(), first_ + at));
      put(a_.out, block_x(), first_ + at, x);
    });
  }

 private:
  __device__ __forceinline__ static int thread() {
    return kIsShort ? lane_index() : thread_index();
  }
  __device__ __forceinline__ static int threads() { return kIsShort ? kLanes : block_threads(); }

  const NormArgs& a_;
  int first_;
  const float* weights_;
  Floats<4> own_weights_;
};

}  // namespace bellpull::cuda
