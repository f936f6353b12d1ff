// Chooses each row's experts, and adds up what they give.
#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {
namespace {

// Chooses one row's experts. A whole warp calls it.
__device__ __forceinline__ void choose(const RouteArgs& a, int row, int* counts) {
  const int experts = width_of(a.logits);
  auto logit = [&](int expert) {
    const float value = get(a.logits, row, expert);
    return fabsf(value) <= -kLowest ? value : 0;
  };
  int* chosen = a.chosen + (row * a.used);
  float* weights = a.weights + (row * a.used);
  uint64_t last = ~uint64_t{0};
  float peak = 0;
  float total = 0;
  for (int rank = 0; rank < a.used; ++rank) {
    uint64_t best = 0;
    for (int expert = lane_index(); expert < experts; expert += kLanes) {
      const uint64_t own = rank_of(logit(expert), expert);
      if (own < last && own > best) best = own;
    }
    last = over_warp<Largest>(best);
    if (rank == 0) peak = value_of(last);
    const float weight = expf(value_of(last) - peak);
    total += weight;
    if (rank % kLanes != lane_index()) continue;
    chosen[rank] = index_of(last);
    weights[rank] = weight;
    atomicAdd(&counts[index_of(last)], 1);
  }
  if (a.renormalise == 0) {
    total = 0;
    for (int expert = lane_index(); expert < experts; expert += kLanes) {
      total += expf(logit(expert) - peak);
    }
    total = over_warp<Sum>(total);
  }
  for (int rank = lane_index(); rank < a.used; rank += kLanes) {
    weights[rank] = weights[rank] / total * (a.scales == nullptr ? 1 : a.scales[chosen[rank]]);
  }
}

// The order of the batches and of their pairs is left to chance, since no result depends on it.
__global__ void __launch_bounds__(kMaxThreads) route(const __grid_constant__ RouteArgs a) {
  __shared__ int counts[kMaxExperts];  // and later where each expert's next pair goes
  __shared__ int pairs_placed;
  __shared__ int batches_placed;
  const int experts = width_of(a.logits);
  const int thread = thread_index();
  const int threads = block_threads();
  for (int expert = thread; expert < experts; expert += threads) counts[expert] = 0;
  if (thread == 0) pairs_placed = batches_placed = 0;
  __syncthreads();
  for (int row = warp_index(); row < a.rows; row += threads / kLanes) choose(a, row, counts);
  __syncthreads();
  for (int expert = thread; expert < experts; expert += threads) {
    const int count = counts[expert];
    if (count == 0) continue;
    const int first = counts[expert] = atomicAdd(&pairs_placed, count);
    Batch* batch = a.batches + atomicAdd(&batches_placed, ceil_div(count, kBlockRows));
    for (int done = 0; done < count; done += kBlockRows) {
      *batch++ = {expert, first + done, min(kBlockRows, count - done)};
    }
  }
  __syncthreads();
  for (int batch = batches_placed + thread; batch < a.batch_count; batch += threads) {
    a.batches[batch] = {0, 0, 0};
  }
  for (int pair = thread; pair < a.rows * a.used; pair += threads) {
    a.pairs[atomicAdd(&counts[a.chosen[pair]], 1)] = pair;
  }
}

__global__ void combine(const __grid_constant__ CombineArgs a) {
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  float sum = a.add != 0 ? get(a.out, row, column) : 0;
  for (int pair = row * a.used; pair < (row + 1) * a.used; ++pair) {
    sum += a.weights[pair] * get(a.in, pair, column);
  }
  put(a.out, row, column, sum);
}

}  // namespace

const Kernel<RouteArgs> kRoute{address_of(route)};
const Kernel<CombineArgs> kCombine{address_of(combine)};

}  // namespace bellpull::cuda
