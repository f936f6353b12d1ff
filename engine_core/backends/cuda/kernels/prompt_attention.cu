// Paged attention for many queries of one sequence.
//
// A warp has 16 queries, whose scores never leave its registers. The block shares each segment: its
// values arrive in shared memory while its keys are used, and the next keys while its values are.
#include "backends/cuda/kernels/softmax.cuh"

namespace bellpull::cuda {
namespace {

static_assert(kSegmentPages == kWarps && kPromptQueries == kWarps * kSquare);

// Of a larger head, a block has only a part of the values, for want of registers.
constexpr int value_squares(int key_squares) { return key_squares > 8 ? 8 : key_squares; }

template <int Squares>
struct Shared {
  uint4 queries[kWarps][Squares][kLanes];  // a lane's own, for which it has no registers
  uint4 keys[kSegmentPages][Squares][kLanes];
  uint4 values[kSegmentPages][value_squares(Squares)][kLanes];
};

// The page that this warp copies of a segment, or -1 if the bundle sees none of it.
__device__ __forceinline__ int find_page(const AttendArgs& a, const Bundle& bundle, int start) {
  const int first = start + (warp_index() * kPageTokens);
  if (first + kPageTokens <= bundle.seen.first || first >= bundle.seen.end) return -1;
  return a.pages[bundle.first_page + (first / kPageTokens)];
}

template <int Squares>
__device__ __forceinline__ void copy_page(const AttendArgs& a, int page, bool is_values,
                                          uint4 (&to)[Squares][kLanes]) {
  const PagePart part(a.cache, max(page, 0), block_x(), is_values);
  const int first = is_values ? block_z() * Squares : 0;
  if (a.cache.quantized == 0) {
#pragma unroll
    for (int square = 0; square < Squares; ++square) {
      copy_async(&to[square][lane_index()], part.halves(first + square), page < 0);
    }
  } else {
#pragma unroll 4
    for (int square = 0; square < Squares; ++square) {
      to[square][lane_index()] = page < 0 ? uint4{} : part.read<true>(first + square);
    }
  }
  commit_copies();
}

// Of `mma`'s first operand and result, lane 4g + t has rows g and g + 8. These are its two queries.
struct OwnQuery {
  Positions seen;
  Softmax so_far;
  Shares shares;
};

// A square of the cache serves as two second operands: its first eight rows, and its last.
__device__ __forceinline__ void multiply(float (&sums)[2][4], uint4 queries, uint4 square) {
  mma(sums[0], queries, {square.x, square.z});
  mma(sums[1], queries, {square.y, square.w});
}

// For query `own`: fills in its half of the weights, and folds its softmax.
__device__ __forceinline__ void weigh(const float (&sums)[kSegmentPages][2][4], float scale,
                                      int own, int start, OwnQuery& query,
                                      uint4 (&weights)[kSegmentPages]) {
  float4 scores[kSegmentPages];
#pragma unroll
  for (int page = 0; page < kSegmentPages; ++page) {
    scores[page] = {sums[page][0][2 * own] * scale, sums[page][0][(2 * own) + 1] * scale,
                    sums[page][1][2 * own] * scale, sums[page][1][(2 * own) + 1] * scale};
  }
  if (start < query.seen.first || query.seen.end < start + kSegmentTokens) {
#pragma unroll
    for (int page = 0; page < kSegmentPages; ++page) {
      scores[page] = masked(scores[page], start + (page * kPageTokens) + (lane_index() % 4 * 2),
                            [&](int at) { return query.seen.first <= at && at < query.seen.end; });
    }
  }
  float peak = kLowest;
#pragma unroll
  for (const float4& leaf : scores) peak = peak_of(leaf, peak);
  peak = over_warp<Largest, 4>(peak);
  float t[kSegmentPages];
#pragma unroll
  for (int page = 0; page < kSegmentPages; ++page) {
    uint2 halves{};
    t[page] = weigh_leaf(scores[page], peak, halves);
    (own == 0 ? weights[page].x : weights[page].y) = halves.x;
    (own == 0 ? weights[page].z : weights[page].w) = halves.y;
  }
  const float total = ((t[0] + t[4]) + (t[2] + t[6])) + ((t[1] + t[5]) + (t[3] + t[7]));
  query.shares = query.so_far.fold({peak, over_warp<Sum, 4>(total)});
}

template <int Squares>
__device__ __forceinline__ void add_values(const uint4 (&values)[kSegmentPages][Squares][kLanes],
                                           const uint4 (&weights)[kSegmentPages],
                                           const OwnQuery (&own)[2],
                                           float (&folded)[Squares][2][4]) {
#pragma unroll
  for (int square = 0; square < Squares; ++square) {
    float sums[2][4] = {};
#pragma unroll
    for (int page = 0; page < kSegmentPages; ++page) {
      multiply(sums, weights[page], values[page][square][lane_index()]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& value = folded[square][i / 4][i % 4];
      value = own[i % 4 / 2].shares.of(value, sums[i / 4][i % 4]);
    }
  }
}

// The query of this lane's row `own`. Past the bundle's end, that is the last one again.
__device__ __forceinline__ int index_of_own(int own) {
  return (warp_index() * kSquare) + (own * 8) + (lane_index() / 4);
}

__device__ __forceinline__ Query query_of(const AttendArgs& a, const Bundle& bundle, int own) {
  return {a, bundle, block_x(), min(index_of_own(own), bundle.count - 1)};
}

template <int Squares>
__device__ __forceinline__ void load_queries(const AttendArgs& a, const Bundle& bundle,
                                             uint4 (&queries)[Squares][kLanes]) {
  const Query own[2]{query_of(a, bundle, 0), query_of(a, bundle, 1)};
#pragma unroll
  for (int square = 0; square < Squares; ++square) {
    auto halves = [&](const Query& query, int dimension) {
      const int column = (((query.head * Squares) + square) * kSquare) + dimension;
      const Floats<2> pair = floats_at<2>(
          a.queries.floats + offset_of(a.queries, query.row, column + (lane_index() % 4 * 2)));
      return to_halves(pair.at[0], pair.at[1]);
    };
    queries[square][lane_index()] = {halves(own[0], 0), halves(own[1], 0), halves(own[0], 8),
                                     halves(own[1], 8)};
  }
}

template <int Squares>
__device__ __forceinline__ void write_values(const AttendArgs& a, const Bundle& bundle, int own,
                                             float total, const float (&folded)[Squares][2][4]) {
  if (index_of_own(own) >= bundle.count) return;
  const Query query = query_of(a, bundle, own);
  const int first = (query.head * a.cache.value_size) + (block_z() * Squares * kSquare);
  const float factor = reciprocal(total);
#pragma unroll
  for (int square = 0; square < Squares; square += 2) {
    float2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* sums = folded[square + (i / 2)][i % 2];
      pairs[i] = {sums[2 * own] * factor, sums[(2 * own) + 1] * factor};
    }
    put_by_quad(a.out, query.row, first + (square * kSquare), pairs);
  }
}

template <int Squares>
__global__ void __launch_bounds__(kThreads, 1) attend_prompt(const __grid_constant__ AttendArgs a) {
  auto& shared = *reinterpret_cast<Shared<Squares>*>(dynamic_shared(sizeof(Shared<Squares>)));
  let_next_start();
  const Bundle bundle = a.bundles[block_y()];
  const int first = bundle.seen.first / kSegmentTokens * kSegmentTokens;
  int page = find_page(a, bundle, first);
  OwnQuery own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Query query = query_of(a, bundle, i);
    own[i] = {query.seen(a), query.start(a), {}};
  }
  wait_for_previous();
  copy_page(a, page, false, shared.keys[warp_index()]);
  load_queries(a, bundle, shared.queries[warp_index()]);

  float folded[value_squares(Squares)][2][4] = {};
#pragma unroll 1
  for (int start = first; start < bundle.seen.end; start += kSegmentTokens) {
    wait_for_copies(0);
    __syncthreads();
    copy_page(a, page, true, shared.values[warp_index()]);
    page = find_page(a, bundle, start + kSegmentTokens);
    float sums[kSegmentPages][2][4] = {};
#pragma unroll
    for (int square = 0; square < Squares; ++square) {
      const uint4 queries = shared.queries[warp_index()][square][lane_index()];
#pragma unroll
      for (int index = 0; index < kSegmentPages; ++index) {
        multiply(sums[index], queries, shared.keys[index][square][lane_index()]);
      }
    }
    wait_for_copies(0);
    __syncthreads();
    if (start + kSegmentTokens < bundle.seen.end)
      copy_page(a, page, false, shared.keys[warp_index()]);
    uint4 weights[kSegmentPages];
#pragma unroll
    for (int i = 0; i < 2; ++i) weigh(sums, a.scale * kLog2E, i, start, own[i], weights);
    add_values(shared.values, weights, own, folded);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) write_values(a, bundle, i, own[i].so_far.total, folded);
}

template <int Size>
PromptAttention for_heads_of() {
  constexpr int kSquares = Size / kSquare;
  return {{address_of(attend_prompt<kSquares>)},
          sizeof(Shared<kSquares>),
          Size,
          kSquares / value_squares(kSquares)};
}

}  // namespace

const PromptAttention kPromptAttentions[3]{for_heads_of<64>(), for_heads_of<128>(),
                                           for_heads_of<256>()};

}  // namespace bellpull::cuda
