// Applies RoPE, and stores keys and values, for the rows that attention does not do that for
// itself.
#include "backends/cuda/kernels/store.cuh"

namespace bellpull::cuda {
namespace {

// A whole warp calls it. A lane writes only the dimensions that it has read.
__device__ __forceinline__ void rotate_query(const RopeAndStoreArgs& a, const Rotation& rotation,
                                             float* head) {
  constexpr int kAtOnce = 2;
  const int pairs = a.rows.rope.pairs;
  const float factor = rotation.query_factor;
#pragma unroll 1
  for (int first = lane_index(); first < pairs; first += kAtOnce * kLanes) {
    float2 turned[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = first + (i * kLanes);
      if (pair < pairs) turned[i] = turn(a.rows.rope, rotation.angles[pair], head, pair);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = first + (i * kLanes);
      if (pair >= pairs) break;
      head[pair] = turned[i].x * factor;
      head[pair + pairs] = turned[i].y * factor;
    }
  }
  if (factor == 1) return;
  for (int at = (2 * pairs) + lane_index(); at < a.cache.head_size; at += kLanes)
    head[at] *= factor;
}

__global__ void __launch_bounds__(kThreads, 4)
    rope_and_store(const __grid_constant__ RopeAndStoreArgs a) {
  __shared__ Rotation rotation;
  let_next_start();
  const int row = block_x();
  if (row >= *a.queries.count) return wait_for_previous();
  const int position = a.places[row].position;
  const int page = a.pages[a.spans[a.row_spans[row]].first_page + (position / kPageTokens)];
  rotation.set(a.rows, a.places[row]);
  __syncthreads();
  wait_for_previous();

  const int size = a.cache.head_size;
  const int kv_heads = a.cache.kv_heads;
  const int queries = width_of(a.queries) / size;
  const int heads = queries + (a.rows.keys.floats == nullptr ? 0 : parts_of(a.cache) * kv_heads);
  const int step = static_cast<int>(gridDim.y) * kWarps;
  for (int index = (block_y() * kWarps) + warp_index(); index < heads; index += step) {
    if (index < queries) {
      rotate_query(a, rotation, a.queries.floats + offset_of(a.queries, row, index * size));
    } else {
      store_head(a.rows, rotation, row, a.cache, page, position % kPageTokens,
                 (index - queries) % kv_heads, index - queries >= kv_heads);
    }
  }
}

}  // namespace

const Kernel<RopeAndStoreArgs> kRopeAndStore{address_of(rope_and_store)};

}  // namespace bellpull::cuda
