// RoPE and paged attention.
//
// A context is cut into segments at fixed positions. Each has a softmax of its own, and they are
// folded together in order, whether one block does them all or each has its own. A position that
// a query does not see adds an exact zero, so its neighbours in the bundle cannot change its bits.
#include "backends/cuda/kernels/pages.cuh"
#include "backends/cuda/kernels/rope.cuh"

namespace bellpull::cuda {
namespace {

constexpr int kSegmentPages = kSegmentTokens / kPageTokens;
constexpr int kOctets = kBundleQueries / 8;
// A square is 16 tokens by 16 dimensions. A warp loads as many at a time as fit in its registers.
#if defined(__CUDA_ARCH__) && 800 <= __CUDA_ARCH__ && __CUDA_ARCH__ <= 900
constexpr int kAhead = 8;
#else
constexpr int kAhead = 4;
#endif
constexpr int kWarpSquares = kMaxHeadSize / kSquare / kWarps;

__global__ void __launch_bounds__(kThreads)
    rope_and_store(const __grid_constant__ RopeAndStoreArgs a) {
  const int row = block_x();
  const int size = a.cache.head_size;
  const SpanView span = a.spans[a.row_spans[row]];
  const RowPlace& place = a.places[row];
  const int position = place.position;
  const int index = (block_y() * kWarps) + warp_index();
  const int stored = index - (width_of(a.queries) / size);
  if (stored < 0) {
    float* head = a.queries.floats + offset_of(a.queries, row, index * size);
    for (int pair = lane_index(); pair < a.rope.pairs; pair += kLanes) {
      rope(a.rope, place, head, pair, head[pair], head[pair + a.rope.pairs]);
    }
    if (a.query_growth == 0) return;
    const int periods = position / a.growth_period;
    const float factor = 1 + (a.query_growth * log1pf(static_cast<float>(periods)));
    // Each lane scales the dimensions that it has rotated, and its share of the rest.
    for (int pair = lane_index(); pair < a.rope.pairs; pair += kLanes) {
      head[pair] *= factor;
      head[pair + a.rope.pairs] *= factor;
    }
    for (int at = (2 * a.rope.pairs) + lane_index(); at < size; at += kLanes) head[at] *= factor;
    return;
  }
  if (a.keys.floats == nullptr || stored >= parts_of(a.cache) * a.cache.kv_heads) return;
  const bool is_values = stored >= a.cache.kv_heads;
  const int kv_head = stored % a.cache.kv_heads;
  const float* head =
      (is_values ? a.values : a.keys).floats + offset_of(a.keys, row, kv_head * size);
  const PagePart part(a.cache, a.pages[span.first_page + (position / kPageTokens)], kv_head,
                      is_values);
  for (int dimension = lane_index(); dimension < round_up(size, kLanes); dimension += kLanes) {
    float value = 0;
    if (dimension < size)
      value = is_values ? head[dimension] : rotated(a.rope, place, head, dimension);
    part.write(position % kPageTokens, dimension, value);
  }
}

// When two segments' softmaxes are merged: the factors of the values so far, and of the next ones.
struct Shares {
  float kept, added;

  [[nodiscard]] __device__ __forceinline__ float of(float so_far, float next) const {
    return (so_far * kept) + (next * added);
  }
};

struct Softmax {
  float peak, total;

  __device__ __forceinline__ Shares fold(const Softmax& next) {
    const float higher = fmaxf(peak, next.peak);
    const Shares shares{expf(peak - higher), expf(next.peak - higher)};
    *this = {higher, shares.of(total, next.total)};
    return shares;
  }
};

// One query of the block's bundle.
struct Query {
  int row;
  int head;

  __device__ __forceinline__ Query(const AttendArgs& a, const Bundle& bundle, int index)
      : row(bundle.span.first_row + ((bundle.first + index) / a.group)),
        head((block_y() * a.group) + ((bundle.first + index) % a.group)) {}

  [[nodiscard]] __device__ __forceinline__ Softmax start(const AttendArgs& a) const {
    return a.sinks == nullptr ? Softmax{kLowest, 0} : Softmax{a.sinks[head], 1};
  }
  [[nodiscard]] __device__ __forceinline__ float* partial(const AttendArgs& a, int segment) const {
    const size_t index = (static_cast<size_t>(row) * a.group * a.cache.kv_heads) + head;
    return a.partials + (((index * a.segments) + segment) * (a.cache.value_size + 2));
  }
};

// Rows are padded so that a warp's reads and writes fall in different banks.
struct Shared {
  alignas(4) uint16_t queries[kBundleQueries][kMaxKeySize + 8];
  alignas(4) uint16_t weights[kBundleQueries][kSegmentTokens + 8];
  float scores[kBundleQueries][kSegmentTokens + 4];
  int pages[kSegmentPages];  // -1 for one in which an Indexer has chosen nothing
  Softmax so_far[kBundleQueries];
  Shares shares[kBundleQueries];
};

using Sums = float[kOctets][4];

// sums += (squares [first, end), which `read` gives) * (those columns of each query's `rows`)
template <int Stride, class Read>
__device__ __forceinline__ void matmul_squares(int first, int end, const Read& read,
                                               const uint16_t (&rows)[kBundleQueries][Stride],
                                               int queries, Sums& sums) {
  for (; first < end; first += kAhead) {
    uint4 squares[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < end) squares[i] = read(first + i);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (first + i >= end || octet * 8 >= queries) break;
        const uint16_t* row = rows[min((octet * 8) + (lane_index() / 4), queries - 1)];
        const auto* pairs = reinterpret_cast<const uint32_t*>(row + ((first + i) * kSquare));
        mma(sums[octet], squares[i], {pairs[lane_index() % 4], pairs[(lane_index() % 4) + 4]});
      }
    }
  }
}

// Calls use(octet, i, query, row of the square) for each of this lane's sums that has a query.
template <class Use>
__device__ __forceinline__ void for_sums(int queries, const Use& use) {
#pragma unroll
  for (int at = 0; at < kOctets * 4; ++at) {
    const int query = (at / 4 * 8) + (lane_index() % 4 * 2) + (at % 2);
    if (query < queries) use(at / 4, at % 4, query, (lane_index() / 4) + (at % 4 / 2 * 8));
  }
}

__device__ __forceinline__ void score(const AttendArgs& a, int queries, Positions pages,
                                      Shared& shared) {
  for (int page = pages.first + warp_index(); page < pages.end; page += kWarps) {
    if (shared.pages[page] < 0) continue;
    const PagePart keys(a.cache, shared.pages[page], block_y(), false);
    Sums sums = {};
    matmul_squares(
        0, a.cache.head_size / kSquare, [&](int square) { return keys.read(square); },
        shared.queries, queries, sums);
    for_sums(queries, [&](int octet, int i, int query, int token) {
      shared.scores[query][(page * kPageTokens) + token] = sums[octet][i] * a.scale;
    });
  }
}

__device__ __forceinline__ bool is_chosen(const AttendArgs& a, int row, int position) {
  if (a.seen == nullptr) return true;
  const int group = position / a.cache.index_group;
  return ((a.seen[(static_cast<size_t>(row) * a.words) + (group / kLanes)] >> (group % kLanes)) &
          1U) != 0;
}

// The page that begins at this position, unless the bundle's rows have chosen none of it.
__device__ __forceinline__ int page_if_chosen(const AttendArgs& a, const Bundle& bundle,
                                              int first) {
  const int page = a.pages[bundle.span.first_page + (first / kPageTokens)];
  if (a.seen == nullptr) return page;
  for (int row = Query(a, bundle, 0).row; row <= Query(a, bundle, bundle.count - 1).row; ++row) {
    for (int at = first; at < first + kPageTokens; at += a.cache.index_group) {
      if (is_chosen(a, row, at)) return page;
    }
  }
  return -1;
}

// The softmax of one query's scores in a segment. A whole warp calls it.
template <class Sees>
__device__ __forceinline__ Softmax weigh(const float* scores, const Sees& sees, uint16_t* weights) {
  float peak = kLowest;
  for (int token = lane_index(); token < kSegmentTokens; token += kLanes) {
    if (sees(token)) peak = fmaxf(peak, scores[token]);
  }
  peak = over_warp<Largest>(peak);
  float total = 0;
  for (int token = lane_index(); token < kSegmentTokens; token += kLanes) {
    const uint16_t weight = sees(token) ? round_to_half(expf(scores[token] - peak)) : 0;
    weights[token] = weight;
    total += from_half(weight);
  }
  return {peak, over_warp<Sum>(total)};
}

__device__ __forceinline__ void weigh_all(const AttendArgs& a, const Bundle& bundle, int start,
                                          Shared& shared) {
  for (int index = warp_index(); index < bundle.count; index += kWarps) {
    const Query query(a, bundle, index);
    const Positions seen = seen_by(a.places[query.row], a.cache.sliding_window, a.reach);
    auto sees = [&](int token) {
      return seen.first <= start + token && start + token < seen.end &&
             is_chosen(a, query.row, start + token);
    };
    const Softmax next = weigh(shared.scores[index], sees, shared.weights[index]);
    if (lane_index() != 0) continue;
    if (a.partials == nullptr) {
      shared.shares[index] = shared.so_far[index].fold(next);
    } else {
      float* partial = query.partial(a, block_z()) + a.cache.value_size;
      partial[0] = next.peak;
      partial[1] = next.total;
    }
  }
}

// Calls use(number, square) for each square of dimensions that is this warp's.
template <class Use>
__device__ __forceinline__ void for_own_squares(const AttendArgs& a, const Use& use) {
#pragma unroll
  for (int own = 0; own < kWarpSquares; ++own) {
    const int square = (own * kWarps) + warp_index();
    if (square * kSquare < a.cache.value_size) use(own, square);
  }
}

template <bool kIsLatent>
__device__ __forceinline__ void add_values(const AttendArgs& a, const Bundle& bundle,
                                           Positions pages, const Shared& shared,
                                           Sums (&folded)[kWarpSquares]) {
  for_own_squares(a, [&](int own, int square) {
    Sums sums = {};
    auto read = [&](int page) {
      if (shared.pages[page] < 0) return uint4{};
      if constexpr (!kIsLatent)
        return PagePart(a.cache, shared.pages[page], block_y(), true).read(square);
      const int skipped = (a.cache.head_size - a.cache.value_size) / kSquare;
      return PagePart(a.cache, shared.pages[page], block_y(), false)
          .read_transposed(skipped + square);
    };
    matmul_squares(pages.first, pages.end, read, shared.weights, bundle.count, sums);
    for_sums(bundle.count, [&](int octet, int i, int query, int) {
      float& value = folded[own][octet][i];
      value =
          a.partials == nullptr ? shared.shares[query].of(value, sums[octet][i]) : sums[octet][i];
    });
  });
}

// Latent values are read an element at a time, which takes more registers.
template <bool kIsLatent>
__global__ void __launch_bounds__(kThreads, kIsLatent ? 1 : 2)
    attend(const __grid_constant__ AttendArgs a) {
  __shared__ Shared shared;
  const Bundle bundle = a.bundles[block_x()];
  const int size = a.cache.head_size;
  const Positions seen = seen_by(bundle, a.places, a.group, a.cache.sliding_window, a.reach);
  const int first = ((seen.first / kSegmentTokens) + block_z()) * kSegmentTokens;
  const int end = a.partials == nullptr ? seen.end : min(seen.end, first + kSegmentTokens);
  if (first >= end) return;

  for (int index = warp_index(); index < bundle.count; index += kWarps) {
    const Query query(a, bundle, index);
    for (int i = lane_index(); i < size; i += kLanes) {
      shared.queries[index][i] = to_half(get(a.queries, query.row, (query.head * size) + i));
    }
    if (lane_index() == 0) shared.so_far[index] = query.start(a);
  }
  Sums folded[kWarpSquares] = {};
  for (int start = first; start < end; start += kSegmentTokens) {
    const Positions pages{max(seen.first - start, 0) / kPageTokens,
                          min(ceil_div(seen.end - start, kPageTokens), kSegmentPages)};
    if (const int page = thread_index(); pages.first <= page && page < pages.end) {
      shared.pages[page] = page_if_chosen(a, bundle, start + (page * kPageTokens));
    }
    __syncthreads();
    score(a, bundle.count, pages, shared);
    __syncthreads();
    weigh_all(a, bundle, start, shared);
    __syncthreads();
    add_values<kIsLatent>(a, bundle, pages, shared, folded);
    __syncthreads();
  }
  for_own_squares(a, [&](int own, int square) {
    for_sums(bundle.count, [&](int octet, int i, int index, int row) {
      const Query query(a, bundle, index);
      const int dimension = (square * kSquare) + row;
      const float value = folded[own][octet][i];
      if (a.partials != nullptr) {
        query.partial(a, block_z())[dimension] = value;
      } else {
        put(a.out, query.row, (query.head * a.cache.value_size) + dimension,
            value / shared.so_far[index].total);
      }
    });
  });
}

__global__ void __launch_bounds__(kMaxHeadSize) merge(const __grid_constant__ AttendArgs a) {
  const Bundle bundle = a.bundles[block_x()];
  const int size = a.cache.value_size;
  if (block_z() >= bundle.count || thread_index() >= size) return;
  const Positions seen = seen_by(bundle, a.places, a.group, a.cache.sliding_window, a.reach);
  const int segments = ceil_div(seen.end, kSegmentTokens) - (seen.first / kSegmentTokens);
  const Query query(a, bundle, block_z());
  Softmax so_far = query.start(a);
  float value = 0;
#pragma unroll 4
  for (int segment = 0; segment < segments; ++segment) {
    const float* partial = query.partial(a, segment);
    value = so_far.fold({partial[size], partial[size + 1]}).of(value, partial[thread_index()]);
  }
  put(a.out, query.row, (query.head * size) + thread_index(), value / so_far.total);
}

}  // namespace

const Kernel<RopeAndStoreArgs> kRopeAndStore{address_of(rope_and_store)};
const Kernel<AttendArgs> kAttend{address_of(attend<false>)};
const Kernel<AttendArgs> kAttendLatent{address_of(attend<true>)};
const Kernel<AttendArgs> kMerge{address_of(merge)};

}  // namespace bellpull::cuda
