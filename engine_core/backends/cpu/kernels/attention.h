// Paged attention, in integer products. Their sums are exact, and a position that a query does not
// see adds an exact zero, so the other queries of its Segment cannot change its bits.
#pragma once

#include "backends/cpu/kernels/kv_page.h"
#include "backends/cpu/kernels/page_prefetcher.h"
#include "backends/cpu/kernels/rowwise.h"
#include "backends/cpu/kernels/softmax.h"

namespace bellpull::cpu {
namespace {

constexpr int kWide = kRegisters / 8 * sizeof(Ints) / sizeof(PairSums);  // vectors per query
constexpr int kStepTokens = kWide * kLanes;
// The queries lie side by side, so that the inner loop needs one pointer for them all.
using Queries = int16_t[kSegmentQueries][kMaxKeySize];
using Weights = float[kSegmentQueries][kSegmentTokens];

// The weights of one run of the values' dimensions, with those values' scales in them.
struct RoundedWeights {
  alignas(64) int16_t codes[kSegmentQueries][kSegmentTokens];
  float scales[kSegmentQueries];
};

// For a token that no query sees, the nearest page stands in; such scores are masked afterwards.
BELLPULL_INLINE const uint8_t* page_at(const Segment& s, Positions seen, int token) {
  token = token < seen.first ? seen.first : token;
  token = token < seen.end ? token : seen.end - 1;
  return s.head + (s.pages[static_cast<unsigned>(token) / kPageTokens] * s.page_stride);
}

// Adds the products of eight pairs: those at `shared(pair, v)`, and those at `own[q]`.
template <int Q, int V, class Shared>
BELLPULL_INLINE void add_products(PairSums (&sums)[Q][V], const Shared& shared, const int16_t* own,
                                  ptrdiff_t own_stride, PagePrefetcher& prefetcher) {
  BELLPULL_UNROLL
  for (int pair = 0; pair < kChunk / 2; ++pair) {
    Ints codes[V];
    BELLPULL_UNROLL
    for (int v = 0; v < V; ++v) codes[v] = load_pairs(shared(pair, v));
    prefetcher.keep_pace<sizeof(*shared(0, 0)) * kChunk * V * kLanes>(pair);
    BELLPULL_UNROLL
    for (int q = 0; q < Q; ++q) {
      const Ints both = splat(load<int32_t>(own + (q * own_stride) + (2 * pair)));
      BELLPULL_UNROLL
      for (int v = 0; v < V; ++v) sums[q][v] = add_pair_products(sums[q][v], codes[v], both);
    }
  }
}

template <class Code, int Q>
BELLPULL_INLINE void score_step(const Segment& s, const Queries& queries, Positions seen, int token,
                                Weights& scores, PagePrefetcher& prefetcher) {
  constexpr int kPages = (kStepTokens + kPageTokens - 1) / kPageTokens;
  const PageLayout<Code> layout(s.head_size, s.latent > 0);
  const uint8_t* pages[kPages];
  for (int p = 0; p < kPages; ++p) pages[p] = page_at(s, seen, token + (p * kPageTokens));
  const ptrdiff_t within = kStepTokens < kPageTokens ? token % kPageTokens : 0;
  auto page_of = [&](int v) { return pages[v * kLanes / kPageTokens]; };
  auto token_of = [&](int v) { return within + (v * kLanes % kPageTokens); };
  prefetcher.step();  // for the scales
  for (int first = 0; first < s.head_size; first += layout.run) {
    const ptrdiff_t end = first + layout.run < s.head_size ? first + layout.run : s.head_size;
    PairSums sums[Q][kWide] = {};
    for (ptrdiff_t d = first; d < end; d += kChunk) {
      auto keys = [&](ptrdiff_t pair, int v) {
        return reinterpret_cast<const Code*>(page_of(v)) + ((d + (2 * pair)) * kPageTokens) +
               (2 * token_of(v));
      };
      add_products(sums, keys, &queries[0][d], kMaxKeySize, prefetcher);
    }
    BELLPULL_UNROLL
    for (int v = 0; v < kWide; ++v) {
      const uint8_t* scales = page_of(v) + layout.key_scales + layout.scales_of(first);
      const Floats scale =
          widen(reinterpret_cast<const typename PageLayout<Code>::Scale*>(scales) + token_of(v));
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        float* to = &scores[q][token + (v * kLanes)];
        const Floats product = to_floats(end_pairs(sums[q][v]));
        store(to,
              sizeof(Code) == 2 || first == 0 ? product * scale : fma(product, scale, widen(to)));
      }
    }
  }
}

template <class Code, int Q>
BELLPULL_OUTLINE void score(const Segment& s, const Queries& queries, Positions seen,
                            Weights& scores, PagePrefetcher& shared_prefetcher) {
  PagePrefetcher prefetcher = shared_prefetcher;  // in registers
  for (int token = seen.first / kStepTokens * kStepTokens; token < seen.end; token += kStepTokens)
    score_step<Code, Q>(s, queries, seen, token, scores, prefetcher);
  shared_prefetcher = prefetcher;
}

// `offset` is that of one run's scales in a page.
template <class Code>
BELLPULL_INLINE void read_scales(const Segment& s, Positions seen, Positions tiles,
                                 ptrdiff_t offset, float* scales) {
  for (int token = tiles.first; token < tiles.end; token += kPageTokens) {
    const auto* own =
        reinterpret_cast<const typename PageLayout<Code>::Scale*>(page_at(s, seen, token) + offset);
    BELLPULL_UNROLL
    for (int i = 0; i < kPageTokens; i += kLanes) store(scales + token + i, widen(own + i));
  }
}

// Weighs V vectors of dimensions from `d`.
template <class Code, int Q, int V>
BELLPULL_OUTLINE void weigh(const Segment& s, Positions seen, const RoundedWeights& weights, int d,
                            Partial* out, PagePrefetcher& shared_prefetcher) {
  PagePrefetcher prefetcher = shared_prefetcher;
  const uint8_t* head =
      s.head + PageLayout<Code>(s.head_size, false).values + (value_index(0, d) * sizeof(Code));
  PairSums sums[Q][V] = {};
  const int last = (seen.end - 1) / kPageTokens;
  for (int index = seen.first / kPageTokens; index <= last; ++index) {
    const auto* page = reinterpret_cast<const Code*>(head + (s.pages[index] * s.page_stride));
    // Too little of a page is read at a time for the processor to see what comes next. That holds
    // up a full bundle; smaller ones wait for memory, whose prefetches this would crowd out.
    const uint8_t* following = head + (s.pages[index < last ? index + 1 : last] * s.page_stride);
    auto values = [&](int pair, int v) {
      const ptrdiff_t at = value_index(2 * pair, v * kLanes);
      if (Q == kSegmentQueries && at * sizeof(Code) % 64 == 0)
        __builtin_prefetch(following + (at * sizeof(Code)));
      return page + at;
    };
    add_products(sums, values, &weights.codes[0][index * kPageTokens], kSegmentTokens, prefetcher);
  }
  shared_prefetcher = prefetcher;
  BELLPULL_UNROLL
  for (int q = 0; q < Q; ++q) {
    BELLPULL_UNROLL
    for (int v = 0; v < V; ++v) {
      store(out[q].values + d + (v * kLanes), to_floats(end_pairs(sums[q][v])) * weights.scales[q]);
    }
  }
}

template <class Code, int Q>
void weigh_values(const Segment& s, Positions seen, Positions tiles, const Weights& weights,
                  Partial* out, PagePrefetcher& prefetcher) {
  constexpr int kMost = sizeof(Code) == 1 && kStepTokens > kQuantizedRun ? 2 : kWide;
  const PageLayout<Code> layout(s.head_size, false);
  alignas(64) float scales[kSegmentTokens];
  RoundedWeights rounded;
  for (int d = 0; d < s.head_size;) {
    read_scales<Code>(s, seen, tiles, layout.value_scales + layout.scales_of(d), scales);
    for (int q = 0; q < Q; ++q)
      rounded.scales[q] = round_weights<Code>(weights[q], scales, tiles, rounded.codes[q]);
    const int end = d + layout.run < s.head_size ? d + layout.run : s.head_size;
    for (; d + (kMost * kLanes) <= end; d += kMost * kLanes)
      weigh<Code, Q, kMost>(s, seen, rounded, d, out, prefetcher);
    for (; d < end; d += kLanes) weigh<Code, Q, 1>(s, seen, rounded, d, out, prefetcher);
  }
}

// A latent head's values are rows of its keys. A lane has two dimensions of one token, so these are
// floats, and each lane sums over every kLanes-th position.
template <class Code, int Q>
void weigh_latent(const Segment& s, Positions seen, Positions tiles, const Weights& weights,
                  Partial* out) {
  const PageLayout<Code> layout(s.head_size, true);
  const int first = seen.first / kPageTokens * kPageTokens;
  alignas(64) float scales[kSegmentTokens];
  for (int value = 0; value < s.latent; value += 2) {
    const int d = s.head_size - s.latent + value;
    if (value == 0 || d % layout.run == 0)
      read_scales<Code>(s, seen, tiles, layout.key_scales + layout.scales_of(d), scales);
    Floats sums[Q][2] = {};
    for (int token = first; token < seen.end; token += kLanes) {
      const uint8_t* page = s.head + (s.pages[token / kPageTokens] * s.page_stride);
      const Ints pairs = load_pairs(reinterpret_cast<const Code*>(page) +
                                    (ptrdiff_t{d} * kPageTokens) + (2 * (token % kPageTokens)));
      const Floats rows[2] = {to_floats(firsts_of(pairs)) * widen(scales + token),
                              to_floats(seconds_of(pairs)) * widen(scales + token)};
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        const Floats weight = widen(&weights[q][token]);
        sums[q][0] = fma(weight, rows[0], sums[q][0]);
        sums[q][1] = fma(weight, rows[1], sums[q][1]);
      }
    }
    BELLPULL_UNROLL
    for (int q = 0; q < Q; ++q) {
      out[q].values[value] = sum(sums[q][0]);
      out[q].values[value + 1] = sum(sums[q][1]);
    }
  }
}

template <class Code, int Q>
void attend_with(const Segment& s, Partial* out) {
  const Positions seen{s.first[0], s.end[Q - 1]};
  // Whole tiles, so that a position is in the same lane whoever else is in the block.
  const Positions tiles{seen.first / kTile * kTile, (seen.end + kTile - 1) / kTile * kTile};
  alignas(64) Weights weights;
  alignas(64) Queries queries;
  float factors[Q];
  for (int q = 0; q < Q; ++q) {
    const BF16 scale = round_to_codes(s.queries[q], s.head_size, true, queries[q]);
    factors[q] = as<float>(uint32_t{scale.bits} << 16U) * s.scale;
  }
  PagePrefetcher::Starts starts;
  PagePrefetcher prefetcher(s, PageLayout<Code>(s.head_size, s.latent > 0).bytes, starts);
  score<Code, Q>(s, queries, seen, weights, prefetcher);
  for (int q = 0; q < Q; ++q) {
    float* own = weights[q];
    for (int token = tiles.first; token < s.first[q] && token < tiles.end; ++token)
      own[token] = -__builtin_inff();
    for (int token = s.end[q]; token < tiles.end; ++token) own[token] = -__builtin_inff();
    const float peak = largest_of(own + tiles.first, tiles.end - tiles.first);
    out[q].peak = peak * factors[q];
    out[q].total = exponentiate_scores(own, tiles, peak, factors[q]);
  }
  if (s.latent > 0) {
    weigh_latent<Code, Q>(s, seen, tiles, weights, out);
  } else {
    weigh_values<Code, Q>(s, seen, tiles, weights, out, prefetcher);
  }
  prefetcher.finish();
}

void attend(const Segment& s, Partial* out) {
  with_count<kSegmentQueries>(s.count, [&]<int Q>(Count<Q>) {
    s.quantized ? attend_with<int8_t, Q>(s, out) : attend_with<int16_t, Q>(s, out);
  });
}

void merge(Partial& into, const Partial& next, int head_size) {
  const float peak = into.peak > next.peak ? into.peak : next.peak;
  const Floats old_share = exp(splat(into.peak - peak));
  const Floats new_share = exp(splat(next.peak - peak));
  for (int d = 0; d < head_size; d += kLanes) {
    store(into.values + d,
          fma(widen(into.values + d), old_share, widen(next.values + d) * new_share));
  }
  into.total = (into.total * old_share[0]) + (next.total * new_share[0]);
  into.peak = peak;
}

}  // namespace
}  // namespace bellpull::cpu
