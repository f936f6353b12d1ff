// Chooses each row's experts, and adds up what they give.
#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {
namespace {

__device__ __forceinline__ float logit_of(const RouteArgs& a, int row, int expert) {
  const float value = get(a.logits, row, expert);
  return fabsf(value) <= -kLowest ? value : 0;
}

// What the experts are ranked by.
__device__ __forceinline__ float merit_of(const RouteArgs& a, int row, int expert) {
  const float logit = logit_of(a, row, expert);
  return a.bias == nullptr ? logit : sigmoid(logit) + a.bias[expert];
}

// A bit for each group whose experts may be used. A whole warp calls it, a lane for each group.
__device__ __forceinline__ uint32_t best_groups(const RouteArgs& a, int row) {
  static_assert(kMaxExpertGroups <= kLanes);
  if (a.groups_used == a.groups) return ~0U;
  const int size = width_of(a.logits) / a.groups;
  uint64_t own = 0;
  if (lane_index() < a.groups) {
    float best = kLowest;
    float second = kLowest;
    for (int at = 0; at < size; ++at) {
      const float merit = merit_of(a, row, (lane_index() * size) + at);
      second = fmaxf(second, fminf(best, merit));
      best = fmaxf(best, merit);
    }
    own = rank_of(best + second, lane_index());
  }
  uint32_t kept = 0;
  for (int rank = 0; rank < a.groups_used; ++rank) {
    const uint64_t best = over_warp<Largest>(own);
    kept |= 1U << index_of(best);
    if (own == best) own = 0;
  }
  return kept;
}

// Chooses one row's experts. A whole warp calls it, with shared memory for their merits.
__device__ __forceinline__ void choose(const RouteArgs& a, int row, float* merits) {
  const int experts = width_of(a.logits);
  const bool is_softmax = a.bias == nullptr;
  const uint32_t groups = best_groups(a, row);
#pragma unroll 4
  for (int expert = lane_index(); expert < experts; expert += kLanes) {
    const bool is_allowed = ((groups >> (expert / (experts / a.groups))) & 1U) != 0;
    merits[expert] = is_allowed ? merit_of(a, row, expert) : minus_infinity();
  }
  int* chosen = a.chosen + (row * a.used);
  float* weights = a.weights + (row * a.used);
  uint64_t last = ~uint64_t{0};
  float peak = 0;
  float total = is_softmax ? 0 : kLeastScoreSum;
  for (int rank = 0; rank < a.used; ++rank) {
    uint64_t best = 0;
#pragma unroll 4
    for (int expert = lane_index(); expert < experts; expert += kLanes) {
      const uint64_t own = rank_of(merits[expert], expert);
      if (own < last && own > best) best = own;
    }
    last = over_warp<Largest>(best);
    if (rank == 0) peak = value_of(last);
    const float weight =
        is_softmax ? expf(value_of(last) - peak) : sigmoid(logit_of(a, row, index_of(last)));
    total += weight;
    if (rank % kLanes != lane_index()) continue;
    chosen[rank] = index_of(last);
    weights[rank] = weight;
  }
  if (a.renormalise == 0 && !is_softmax) total = 1;
  if (a.renormalise == 0 && is_softmax) {
    total = 0;
    for (int expert = lane_index(); expert < experts; expert += kLanes) {
      total += expf(logit_of(a, row, expert) - peak);
    }
    total = over_warp<Sum>(total);
  }
  for (int rank = lane_index(); rank < a.used; rank += kLanes) {
    weights[rank] = weights[rank] / total * (a.scales == nullptr ? 1 : a.scales[chosen[rank]]);
  }
}

// A whole block calls it. The order of the batches and of their pairs is left to chance, since no
// result depends on it.
__device__ __forceinline__ void make_batches(const RouteArgs& a) {
  __shared__ int counts[kMaxExperts];  // and later where each expert's next pair goes
  __shared__ int pairs_placed;
  __shared__ int batches_placed;
  const int experts = width_of(a.logits);
  const int rows = *a.logits.count;
  const int thread = thread_index();
  const int threads = block_threads();
  for (int expert = thread; expert < experts; expert += threads) counts[expert] = 0;
  if (thread == 0) pairs_placed = batches_placed = 0;
  __syncthreads();
  for (int pair = thread; pair < rows * a.used; pair += threads)
    atomicAdd(&counts[a.chosen[pair]], 1);
  __syncthreads();
  for (int expert = thread; expert < experts; expert += threads) {
    const int count = counts[expert];
    if (count == 0) continue;
    const int first = counts[expert] = atomicAdd(&pairs_placed, count);
    Batch* batch = a.batches + atomicAdd(&batches_placed, ceil_div(count, a.batch_rows));
    for (int done = 0; done < count; done += a.batch_rows) {
      *batch++ = {expert, first + done, min(a.batch_rows, count - done)};
    }
  }
  __syncthreads();
  for (int batch = batches_placed + thread; batch < a.batch_count; batch += threads) {
    a.batches[batch] = {0, 0, 0};
  }
  for (int pair = thread; pair < rows * a.used; pair += threads) {
    a.pairs[atomicAdd(&counts[a.chosen[pair]], 1)] = pair;
  }
}

__global__ void __launch_bounds__(kThreads, 1) route(const __grid_constant__ RouteArgs a) {
  __shared__ float merits[kWarps][kMaxExperts];
  const int row = (block_x() * kWarps) + warp_index();
  const bool has_row = row < *a.logits.count;
  take_turn();
  if (has_row) choose(a, row, merits[warp_index()]);
  if (gridDim.x == 1) make_batches(a);
}

__global__ void __launch_bounds__(kMaxThreads, 1) batch_pairs(const __grid_constant__ RouteArgs a) {
  take_turn();
  make_batches(a);
}

__global__ void combine(const __grid_constant__ CombineArgs a) {
  if (!take_turn(a.out)) return;
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  float sum = a.add != 0 ? get(a.out, row, column) : 0;
#pragma unroll 4
  for (int pair = row * a.used; pair < (row + 1) * a.used; ++pair) {
    sum += a.weights[pair] * get(a.in, pair, column);
  }
  put(a.out, row, column, sum);
}

}  // namespace

const Kernel<RouteArgs> kRoute{address_of(route)};
const Kernel<RouteArgs> kBatchPairs{address_of(batch_pairs)};
const Kernel<CombineArgs> kCombine{address_of(combine)};

}  // namespace bellpull::cuda
