// Paged attention for a few queries, whose speed is that of reading the cache. It takes heads of
// every kind. A block's warps share each segment: by page for the keys, and by dimension for the
// values.
#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/store.cuh"

namespace bellpull::cuda {
namespace {

static_assert(kSegmentPages == kWarps);
constexpr int kOctets = kBundleQueries / 8;
constexpr int kAtOnce = kSegmentPages;  // squares, of 16 tokens by 16 dimensions, that a warp loads

// Rows are padded so that a warp's reads and writes fall in different banks. Those past the
// bundle's queries hold anything, which spares the loops their branches.
struct Shared {
  alignas(4) uint16_t queries[kBundleQueries][kMaxKeySize + 8];
  alignas(4) uint16_t weights[kBundleQueries][kSegmentTokens + 8];
  union {
    Rotation rotation;  // before the first segment
    float scores[kBundleQueries][kSegmentTokens + 4];
  };
  Positions seen[kBundleQueries];
  Softmax so_far[kBundleQueries];
  Shares shares[kBundleQueries];
};
static_assert(sizeof(Shared) == kAttendFixedBytes && kAttendFixedBytes % 16 == 0);

using Sums = float[kOctets][4];
using Squares = uint4[kAtOnce];

// The values, the peak and the total of one query in the segment that begins at `start`.
__device__ __forceinline__ float* partial_of(const AttendArgs& a, const Bundle& bundle, int index,
                                             int start) {
  const int segment = (start / kSegmentTokens) - first_segment(bundle);
  const size_t query = bundle.first_partial + (segment * bundle.count) + index;
  return a.partials + (((query * a.cache.kv_heads) + block_y()) * (a.cache.value_size + 2));
}

// sums += (`count` squares) * (each query's `rows`, from square `first` on)
template <int Stride>
__device__ __forceinline__ void multiply(const Squares& squares, int first, int count,
                                         const uint16_t (&rows)[kBundleQueries][Stride],
                                         Sums& sums) {
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (i >= count) break;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint16_t* row = rows[(octet * 8) + (lane_index() / 4)] + ((first + i) * kSquare);
      const auto* pairs = reinterpret_cast<const uint32_t*>(row) + (lane_index() % 4);
      mma(sums[octet], squares[i], {pairs[0], pairs[4]});
    }
  }
}

// Calls use(sum, query, row of the square) for each of this lane's sums.
template <class Use>
__device__ __forceinline__ void for_sums(const Sums& sums, const Use& use) {
#pragma unroll
  for (int at = 0; at < kOctets * 4; ++at) {
    use(sums[at / 4][at % 4], (at / 4 * 8) + (lane_index() % 4 * 2) + (at % 2),
        (lane_index() / 4) + (at % 4 / 2 * 8));
  }
}

__device__ __forceinline__ bool is_chosen(const AttendArgs& a, int row, int position) {
  const int group = position / a.cache.index_group;
  return ((a.seen[(static_cast<size_t>(row) * a.words) + (group / kLanes)] >> (group % kLanes)) &
          1U) != 0;
}

__device__ __forceinline__ bool is_page_chosen(const AttendArgs& a, const Bundle& bundle,
                                               int page) {
#pragma unroll 1
  for (int row = bundle.first / a.group; row * a.group < bundle.first + bundle.count; ++row) {
#pragma unroll 1
    for (int at = 0; at < kPageTokens; at += a.cache.index_group) {
      if (is_chosen(a, row, (page * kPageTokens) + at)) return true;
    }
  }
  return false;
}

// Each lane gets a page of the segment. For one that is not seen it gets the last that is, which
// the cache soon has, and whose weights are then zero.
__device__ __forceinline__ int find_pages(const AttendArgs& a, const Bundle& bundle, int start) {
  const int last = (bundle.own.end - 1) / kPageTokens;
  const int page = (start / kPageTokens) + (lane_index() % kSegmentPages);
  const bool is_seen = bundle.own.first / kPageTokens <= page && page < last &&
                       (a.seen == nullptr || is_page_chosen(a, bundle, page));
  return a.pages[bundle.first_page + (is_seen ? page : last)];
}

// A warp takes a query's softmax, with a leaf in each lane.
__device__ __forceinline__ void weigh(const AttendArgs& a, const Bundle& bundle, int start,
                                      Shared& shared) {
  const int token = (lane_index() / 4 * kPageTokens) + (lane_index() % 4 * 2);
#pragma unroll 1
  for (int index = warp_index(); index < bundle.count; index += kWarps) {
    const Positions seen = shared.seen[index];
    const float* all = shared.scores[index] + token;
    float4 scores = masked({all[0], all[1], all[8], all[9]}, start + token,
                           [&](int at) { return seen.first <= at && at < seen.end; });
    if (a.seen != nullptr) {
      scores = masked(scores, start + token, [&](int at) {
        return at < seen.end && is_chosen(a, (bundle.first + index) / a.group, at);
      });
    }
    const float peak = over_warp<Largest>(peak_of(scores, kLowest));
    uint2 halves{};
    const Softmax next{peak, over_warp<Sum>(weigh_leaf(scores, peak, halves))};
    auto* pairs = reinterpret_cast<uint32_t*>(shared.weights[index] + token);
    pairs[0] = halves.x;
    pairs[4] = halves.y;
    if (lane_index() != 0) continue;
    if (bundle.first_partial < 0) {
      shared.shares[index] = shared.so_far[index].fold(next);
    } else {
      float* partial = partial_of(a, bundle, index, start) + a.cache.value_size;
      partial[0] = next.peak;
      partial[1] = next.total;
    }
  }
}

// A warp's share of a segment. Its first keys and values are loaded together, to wait only once.
template <bool kIsCoded>
class Segment {
 public:
  __device__ __forceinline__ Segment(const AttendArgs& a, int pages) : a_(a), pages_(pages) {
    load_keys(0);
    load_values(warp_index());
  }

  __device__ __forceinline__ void score(Shared& shared) {
    const int squares = a_.cache.head_size / kSquare;
    Sums sums = {};
#pragma unroll 1
    for (int first = 0; first < squares; first += kAtOnce) {
      if (first > 0) load_keys(first);
      multiply(keys_, first, squares - first, shared.queries, sums);
    }
    for_sums(sums, [&](float sum, int query, int token) {
      shared.scores[query][(warp_index() * kPageTokens) + token] = sum * (a_.scale * kLog2E);
    });
  }

  // Calls use(sum, query, dimension).
  template <class Use>
  __device__ __forceinline__ void add_values(const Shared& shared, const Use& use) {
#pragma unroll 1
    for (int square = warp_index(); square * kSquare < a_.cache.value_size; square += kWarps) {
      if (square >= kWarps) load_values(square);
      if (is_latent()) {
#pragma unroll
        for (uint4& v : values_)
          v = {transposed(v.x), transposed(v.z), transposed(v.y), transposed(v.w)};
      }
      Sums sums = {};
      multiply(values_, 0, kSegmentPages, shared.weights, sums);
      for_sums(sums,
               [&](float sum, int query, int row) { use(sum, query, (square * kSquare) + row); });
    }
  }

 private:
  // Its values are then the end of its keys.
  [[nodiscard]] __device__ __forceinline__ bool is_latent() const {
    return parts_of(a_.cache) == 1;
  }

  [[nodiscard]] __device__ __forceinline__ PagePart part(int page, bool is_values) const {
    return {a_.cache, __shfl_sync(~0U, pages_, page), block_y(), is_values};
  }

  __device__ __forceinline__ void load_keys(int first) {
    const PagePart keys = part(warp_index(), false);
    const int last = (a_.cache.head_size / kSquare) - 1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) keys_[i] = keys.read<kIsCoded>(min(first + i, last));
  }

  __device__ __forceinline__ void load_values(int square) {
    if (square * kSquare >= a_.cache.value_size) return;
    const int skipped = (a_.cache.head_size - a_.cache.value_size) / kSquare;
#pragma unroll
    for (int page = 0; page < kSegmentPages; ++page) {
      values_[page] = part(page, !is_latent()).template read<kIsCoded>(skipped + square);
    }
  }

  const AttendArgs& a_;
  int pages_;
  Squares keys_, values_;
};

// Calls use(query, its index, dimension) for every fourth dimension of each of the bundle's
// queries.
template <class Use>
__device__ __forceinline__ void for_queries(const AttendArgs& a, const Bundle& bundle, int size,
                                            const Use& use) {
#pragma unroll 1
  for (int index = warp_index(); index < bundle.count; index += kWarps) {
    const Query query(a, bundle, block_y(), index);
#pragma unroll 1
    for (int at = 4 * lane_index(); at < size; at += 4 * kLanes) use(query, index, at);
  }
}

// Sets up shared memory, from what is known before the previous kernel ends.
__device__ __forceinline__ void prepare(const AttendArgs& a, const Bundle& bundle, Shared& shared) {
  if (thread_index() < bundle.count) {
    const Query query(a, bundle, block_y(), thread_index());
    shared.seen[thread_index()] = query.seen(a);
    shared.so_far[thread_index()] = query.start(a);
  }
  if (a.stores != 0) shared.rotation.set(a.rows, a.places[bundle.first / a.group]);
  __syncthreads();
}

__device__ __forceinline__ void load_queries(const AttendArgs& a, const Bundle& bundle,
                                             Shared& shared) {
  const int size = a.cache.head_size;
  for_queries(a, bundle, size, [&](const Query& query, int index, int at) {
    const float* head = a.queries.floats + offset_of(a.queries, query.row, query.head * size);
    Floats<4> x = floats_at<4>(head + at);
    if (a.stores != 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x.at[i] = shared.rotation.of(a.rows, head, at + i) * shared.rotation.query_factor;
      }
    }
    auto* pairs = reinterpret_cast<uint32_t*>(shared.queries[index] + at);
    pairs[0] = to_halves(x.at[0], x.at[1]);
    pairs[1] = to_halves(x.at[2], x.at[3]);
  });
}

// The block that reads the row's own key and value stores them. That falls to its last warps, which
// are the last to be given a query.
__device__ __forceinline__ void store_row(const AttendArgs& a, const Bundle& bundle,
                                          const Shared& shared) {
  const int part = kWarps - 1 - warp_index();
  if (a.rows.keys.floats == nullptr || bundle.own.end != bundle.seen.end ||
      part >= parts_of(a.cache)) {
    return;
  }
  const int position = bundle.seen.end - 1;
  store_head(a.rows, shared.rotation, bundle.first / a.group, a.cache,
             a.pages[bundle.first_page + (position / kPageTokens)], position % kPageTokens,
             block_y(), part == 1);
}

template <bool kIsCoded>
__global__ void __launch_bounds__(kThreads, 2) attend(const __grid_constant__ AttendArgs a) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared(attend_shared_bytes(a.cache)));
  const Bundle bundle = a.bundles[block_x()];
  if (bundle.count == 0) return take_turn();
  if (a.seen != nullptr) wait_for_previous();
  const int first = bundle.own.first / kSegmentTokens * kSegmentTokens;
  int pages = find_pages(a, bundle, first);
  const int size = a.cache.value_size;
  auto* all_folded = reinterpret_cast<float*>(&shared + 1);
  auto folded = [&](int index, int at) { return all_folded + (index * (size + 4)) + at; };
  for_queries(a, bundle, size, [&](const Query&, int index, int at) {
    *reinterpret_cast<Floats<4>*>(folded(index, at)) = {};
  });
  prepare(a, bundle, shared);
  wait_for_previous();
  if (a.stores != 0) store_row(a, bundle, shared);
  load_queries(a, bundle, shared);
  __syncthreads();

#pragma unroll 1
  for (int start = first; start < bundle.own.end; start += kSegmentTokens) {
    Segment<kIsCoded> segment(a, pages);
    pages = find_pages(a, bundle, start + kSegmentTokens);
    segment.score(shared);
    let_next_start();  // any earlier, its weights would hold up the first keys
    __syncthreads();
    weigh(a, bundle, start, shared);
    __syncthreads();
    if (bundle.first_partial < 0) {
      segment.add_values(shared, [&](float sum, int index, int at) {
        *folded(index, at) = shared.shares[index].of(*folded(index, at), sum);
      });
    } else {
      float* partials = partial_of(a, bundle, 0, start);
      segment.add_values(shared, [&](float sum, int index, int at) {
        if (index < bundle.count) partials[(index * a.cache.kv_heads * (size + 2)) + at] = sum;
      });
    }
  }
  if (bundle.first_partial >= 0) return;
  __syncthreads();
  for_queries(a, bundle, size, [&](const Query& query, int index, int at) {
    Floats<4> x = floats_at<4>(folded(index, at));
    const float factor = reciprocal(shared.so_far[index].total);
#pragma unroll
    for (float& value : x.at) value *= factor;
    put(a.out, query.row, (query.head * size) + at, x);
  });
}

__global__ void __launch_bounds__(kMaxHeadSize) merge(const __grid_constant__ AttendArgs a) {
  constexpr int kAhead = 16;
  let_next_start();
  const Bundle bundle = a.bundles[block_x()];
  wait_for_previous();
  const int size = a.cache.value_size;
  if (block_z() >= bundle.count || thread_index() >= size) return;
  const Query query(a, bundle, block_y(), block_z());
  Softmax so_far = query.start(a);
  float value = 0;
  const int count = segments_of(bundle);
  const float* partials = partial_of(a, bundle, block_z(), bundle.seen.first);
  const int apart = bundle.count * a.cache.kv_heads * (size + 2);
#pragma unroll 1
  for (int first = 0; first < count; first += kAhead) {
    Softmax next[kAhead];
    float values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const float* partial = partials + (min(first + i, count - 1) * apart);
      next[i] = {partial[size], partial[size + 1]};
      values[i] = partial[thread_index()];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= count) break;
      value = so_far.fold(next[i]).of(value, values[i]);
    }
  }
  put(a.out, query.row, (query.head * size) + thread_index(), value * reciprocal(so_far.total));
}

}  // namespace

const Kernel<AttendArgs> kAttend[2]{{address_of(attend<false>)}, {address_of(attend<true>)}};
const Kernel<AttendArgs> kMerge{address_of(merge)};

}  // namespace bellpull::cuda
