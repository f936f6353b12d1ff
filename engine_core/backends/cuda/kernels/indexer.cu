// An Indexer's keys, and its choice of the groups that each row sees; see model/spec.h.
#include "backends/cuda/kernels/rope.cuh"

namespace bellpull::cuda {
namespace {

// The key of the token or the group that has this place among those of a page.
__device__ __forceinline__ uint16_t* key_at(const IndexArgs& a, int row, int position, int place) {
  const int page = a.pages[a.spans[a.row_spans[row]].first_page + (position / kPageTokens)];
  uint8_t* index =
      a.cache.data + (page * page_bytes(a.cache)) + (a.cache.kv_heads * head_bytes(a.cache));
  return reinterpret_cast<uint16_t*>(index) + (place * a.cache.index_size);
}

__device__ __forceinline__ uint16_t* token_key(const IndexArgs& a, int row, int position) {
  return key_at(a, row, position, position % kPageTokens);
}

__device__ __forceinline__ uint16_t* group_key(const IndexArgs& a, int row, int position) {
  return key_at(a, row, position, kPageTokens + (position % kPageTokens / a.cache.index_group));
}

__global__ void __launch_bounds__(kMaxHeadSize)
    store_token_keys(const __grid_constant__ IndexArgs a) {
  if (!take_turn(a.keys)) return;
  const int row = block_x();
  const int dimension = thread_index();
  if (dimension >= a.cache.index_size) return;
  token_key(a, row, a.places[row].position)[dimension] = to_half(get(a.keys, row, dimension));
  for (int first = 0; first < width_of(a.queries) && dimension < a.rope.pairs;
       first += a.cache.index_size) {
    float* head = a.queries.floats + offset_of(a.queries, row, first);
    const float2 turned = turn(a.rope, angle_of(a.rope, a.places[row], dimension), head, dimension);
    head[dimension] = turned.x;
    head[dimension + a.rope.pairs] = turned.y;
  }
}

__global__ void __launch_bounds__(kMaxHeadSize)
    store_group_keys(const __grid_constant__ IndexArgs a) {
  __shared__ float sums[kLanes];
  __shared__ float normed[kMaxHeadSize];
  if (!take_turn(a.keys)) return;
  const int row = block_x();
  const int dimension = thread_index();
  const int first = a.group_places[row].position;
  if (a.places[row].position + 1 != first + a.cache.index_group) return;
  const bool has_dimension = dimension < a.cache.index_size;
  float mean = 0;
  for (int at = first; at < first + a.cache.index_group && has_dimension; ++at)
    mean += from_half(token_key(a, row, at)[dimension]);
  mean /= static_cast<float>(a.cache.index_group);
  const float squares = over_block<Sum>(mean * mean, sums) / static_cast<float>(a.cache.index_size);
  if (has_dimension) normed[dimension] = mean / sqrtf(squares + a.epsilon) * a.key_norm[dimension];
  __syncthreads();
  if (has_dimension)
    group_key(a, row, first)[dimension] = to_half(rotated(a.rope, normed, dimension, [&](int pair) {
      return angle_of(a.rope, a.group_places[row], pair);
    }));
}

// A whole warp calls it.
__device__ __forceinline__ float score(const IndexArgs& a, int row, int group) {
  const uint16_t* key = group_key(a, row, group * a.cache.index_group);
  float total = 0;
  for (int first = 0; first < width_of(a.queries); first += a.cache.index_size) {
    float product = 0;
    for (int at = lane_index(); at < a.cache.index_size; at += kLanes)
      product += from_half(key[at]) * get(a.queries, row, first + at);
    total += fmaxf(over_warp<Sum>(product), 0);
  }
  return total;
}

// The rank of the last group that is chosen, which is found a bit at a time.
__device__ __forceinline__ uint64_t least_rank(const float* scores, int whole, int chosen) {
  __shared__ int sums[kLanes];
  uint64_t least = 0;
  for (uint64_t bit = uint64_t{1} << 63U; bit != 0; bit >>= 1U) {
    least |= bit;
    if (bit <= 0x80000000U && bit >= static_cast<uint64_t>(whole)) continue;  // set in every rank
    int count = 0;
    for (int group = thread_index(); group < whole; group += kThreads)
      count += rank_of(scores[group], group) >= least ? 1 : 0;
    if (over_block<Sum>(count, sums) < chosen) least ^= bit;
  }
  return least;
}

__global__ void __launch_bounds__(kThreads) choose_groups(const __grid_constant__ IndexArgs a) {
  take_turn();
  float* scores = a.scores + (static_cast<size_t>(block_x()) * a.words * kLanes);
  for (int row = block_x(); row < *a.queries.count; row += kChoosingBlocks) {
    const int whole = (a.places[row].position + 1) / a.cache.index_group;
    uint64_t least = 0;
    if (whole > a.chosen) {
      for (int group = warp_index(); group < whole; group += kWarps) {
        const float own = score(a, row, group);
        if (lane_index() == 0) scores[group] = own;
      }
      __syncthreads();
      least = least_rank(scores, whole, a.chosen);
    }
    for (int word = thread_index(); word < a.words; word += kThreads) {
      uint32_t bits = 0;
      for (int bit = 0, group = word * kLanes; bit < kLanes && group <= whole; ++bit, ++group) {
        if (least == 0 || group == whole || rank_of(scores[group], group) >= least)
          bits |= 1U << bit;
      }
      a.seen[(static_cast<size_t>(row) * a.words) + word] = bits;
    }
    __syncthreads();
  }
}

}  // namespace

const Kernel<IndexArgs> kStoreTokenKeys{address_of(store_token_keys)};
const Kernel<IndexArgs> kStoreGroupKeys{address_of(store_group_keys)};
const Kernel<IndexArgs> kChooseGroups{address_of(choose_groups)};

}  // namespace bellpull::cuda
