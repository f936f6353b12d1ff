// Paged attention. A query's sums run in position order, and a position that it does not see adds
// an exact zero, so the other queries of its Segment cannot change its bits.
#pragma once

#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {
namespace {

constexpr int kWide = kRegisters / 8;  // vectors per query
constexpr int kStepTokens = kWide * kLanes;
constexpr float kLargestHalf = 65504.0F;
// The queries lie side by side, so that the inner loop needs one pointer for them all.
using Queries = float[kSegmentQueries][kMaxKeySize];
using Weights = float[kSegmentQueries][kSegmentTokens];

BELLPULL_INLINE Floats finite(const float* from) {
  return larger(smaller(widen(from), splat(kLargestHalf)), splat(-kLargestHalf));
}

// The scales of a run of dimensions in an int8 page. The keys' runs come first, then the values'.
template <class Byte>
BELLPULL_INLINE Byte* scales_of(Byte* head, ptrdiff_t head_size, bool is_latent, ptrdiff_t run) {
  return head + (((is_latent ? head_size : 2 * head_size) + (2 * run)) * kPageTokens);
}
// Not `runs_in`, whose one copy in the program may be compiled for another instruction set.
BELLPULL_INLINE int runs_of(int head_size) {
  return (head_size + kQuantizedRun - 1) / kQuantizedRun;
}

// Writes one token's dimensions `stride` elements apart.
void store_halves(const float* from, int head_size, Half* to, ptrdiff_t stride) {
  for (int d = 0; d < head_size; d += kLanes) {
    Half halves[kLanes];
    narrow(halves, finite(from + d));
    for (int lane = 0; lane < kLanes; ++lane) to[(d + lane) * stride] = halves[lane];
  }
}

void store_codes(const float* from, int head_size, int8_t* to, ptrdiff_t stride, Half* scales) {
  for (int first = 0; first < head_size; first += kQuantizedRun, scales += kPageTokens) {
    const int end = first + kQuantizedRun < head_size ? first + kQuantizedRun : head_size;
    Floats peaks{};
    for (int d = first; d < end; d += kLanes) peaks = larger(magnitude(finite(from + d)), peaks);
    const float peak = largest(peaks);
    Half scale[kLanes];
    narrow(scale, splat(peak / 127));
    *scales = scale[0];
    const float factor = peak > 1e-20F ? 127 / peak : 0;
    for (int d = first; d < end; d += kLanes) {
      int8_t codes[kLanes];
      narrow(codes, nearest(finite(from + d) * factor));
      for (int lane = 0; lane < kLanes; ++lane) to[(d + lane) * stride] = codes[lane];
    }
  }
}

void store_kv(const float* key, const float* value, int head_size, int token, bool quantized,
              uint8_t* head) {
  const ptrdiff_t values = ptrdiff_t{kPageTokens + token} * head_size;
  if (!quantized) {
    auto* halves = reinterpret_cast<Half*>(head);
    store_halves(key, head_size, halves + token, kPageTokens);
    if (value != nullptr) store_halves(value, head_size, halves + values, 1);
    return;
  }
  auto* codes = reinterpret_cast<int8_t*>(head);
  auto scales = [&](int run) {
    return reinterpret_cast<Half*>(scales_of(head, head_size, value == nullptr, run)) + token;
  };
  store_codes(key, head_size, codes + token, kPageTokens, scales(0));
  if (value != nullptr)
    store_codes(value, head_size, codes + values, 1, scales(runs_of(head_size)));
}

// The positions that any of a segment's queries sees.
struct Seen {
  int first;
  int end;
};

// For a token outside `seen`, the nearest page stands in; such scores are masked afterwards.
BELLPULL_INLINE const uint8_t* page_at(const Segment& s, Seen seen, int token) {
  token = token < seen.first ? seen.first : token;
  return s.head +
         (s.pages[(token < seen.end ? token : seen.end - 1) / kPageTokens] * s.page_stride);
}

template <class Element, int Q>
BELLPULL_INLINE void score_step(const Segment& s, const Queries& queries, Seen seen, int token,
                                Weights& scores) {
  constexpr bool kQuantized = sizeof(Element) == 1;
  constexpr int kPages = (kStepTokens + kPageTokens - 1) / kPageTokens;
  const uint8_t* pages[kWide];
  const uint8_t* ahead[kPages];
  for (int v = 0; v < kWide; ++v) pages[v] = page_at(s, seen, token + (v * kLanes));
  for (int p = 0; p < kPages; ++p)
    ahead[p] = page_at(s, seen, token + ((kPages + p) * kPageTokens));
  auto row_of = [&]<class T>(const T* start, int v) {
    return widen(start + ((token + (v * kLanes)) % kPageTokens));
  };
  const int ahead_stride = (kQuantized ? 17 : 32) * (s.latent > 0 ? 1 : 2);
  Floats sums[Q][kWide] = {};
  [[maybe_unused]] Floats scales[kWide] = {};
  for (ptrdiff_t d = 0; d < s.head_size; ++d) {
    Floats key[kWide];
    BELLPULL_UNROLL
    for (int v = 0; v < kWide; ++v) {
      key[v] = row_of(reinterpret_cast<const Element*>(pages[v]) + (d * kPageTokens), v);
      if constexpr (kQuantized) {
        if (d % kQuantizedRun == 0) {
          scales[v] = row_of(reinterpret_cast<const Half*>(
                                 scales_of(pages[v], s.head_size, s.latent > 0, d / kQuantizedRun)),
                             v);
        }
        key[v] *= scales[v];
      }
    }
    // Over all dimensions, these strides cover the next page's keys and values.
    BELLPULL_UNROLL
    for (const uint8_t* next : ahead) prefetch(next + (d * ahead_stride));
    BELLPULL_UNROLL
    for (int q = 0; q < Q; ++q) {
      const Floats query = splat(queries[q][d]);
      BELLPULL_UNROLL
      for (int v = 0; v < kWide; ++v) sums[q][v] = fma(query, key[v], sums[q][v]);
    }
  }
  BELLPULL_UNROLL
  for (int q = 0; q < Q; ++q) {
    BELLPULL_UNROLL
    for (int v = 0; v < kWide; ++v) store(&scores[q][token + (v * kLanes)], sums[q][v]);
  }
}

// Reads the values' scales for V vectors of dimensions from `d`.
template <int V>
BELLPULL_INLINE void read_value_scales(const uint8_t* page, int head_size, int d,
                                       float (&scales)[V][kPageTokens]) {
  for (int v = 0; v < V; ++v) {
    const int run = runs_of(head_size) + ((d + (v * kLanes)) / kQuantizedRun);
    const auto* halves = reinterpret_cast<const Half*>(scales_of(page, head_size, false, run));
    for (int i = 0; i < kPageTokens; i += kLanes) store(&scales[v][i], widen(halves + i));
  }
}

template <class Element, int Q, int V>
void weigh(const Segment& s, Seen seen, const Weights& weights, int d, Partial* out) {
  constexpr bool kQuantized = sizeof(Element) == 1;
  Floats sums[Q][V] = {};
  const ptrdiff_t head_size = s.head_size;
  for (int start = seen.first / kPageTokens * kPageTokens; start < seen.end; start += kPageTokens) {
    const uint8_t* page = page_at(s, seen, start);
    [[maybe_unused]] alignas(64) float scales[V][kPageTokens];
    if constexpr (kQuantized) read_value_scales(page, s.head_size, d, scales);
    const Element* values = reinterpret_cast<const Element*>(page) + (kPageTokens * head_size) + d;
    const int count = start + kPageTokens < seen.end ? kPageTokens : seen.end - start;
    for (ptrdiff_t token = 0; token < count; ++token, values += head_size) {
      Floats value[V];
      BELLPULL_UNROLL
      for (int v = 0; v < V; ++v) {
        value[v] = widen(values + (v * kLanes));
        if constexpr (kQuantized) value[v] *= scales[v][token];
      }
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        const Floats weight = splat(weights[q][start + token]);
        BELLPULL_UNROLL
        for (int v = 0; v < V; ++v) sums[q][v] = fma(weight, value[v], sums[q][v]);
      }
    }
  }
  BELLPULL_UNROLL
  for (int q = 0; q < Q; ++q) {
    BELLPULL_UNROLL
    for (int v = 0; v < V; ++v) store(out[q].values + d + (v * kLanes), sums[q][v]);
  }
}

// A latent head's values are rows of its keys, so a lane sums over every kLanes-th position.
template <class Element, int Q>
void weigh_latent(const Segment& s, Seen seen, const Weights& weights, Partial* out) {
  constexpr int kRows = kRegisters / 8;
  const int first = seen.first / kPageTokens * kPageTokens;
  for (int value = 0; value < s.latent; value += kRows) {
    const ptrdiff_t d = s.head_size - s.latent + value;
    Floats sums[Q][kRows] = {};
    for (int token = first; token < seen.end; token += kLanes) {
      const uint8_t* page = s.head + (s.pages[token / kPageTokens] * s.page_stride);
      const Element* keys =
          reinterpret_cast<const Element*>(page) + (d * kPageTokens) + (token % kPageTokens);
      Floats rows[kRows];
      BELLPULL_UNROLL
      for (ptrdiff_t r = 0; r < kRows; ++r) {
        rows[r] = widen(keys + (r * kPageTokens));
        if constexpr (sizeof(Element) == 1) {
          const uint8_t* scales = scales_of(page, s.head_size, true, d / kQuantizedRun);
          rows[r] *= widen(reinterpret_cast<const Half*>(scales) + (token % kPageTokens));
        }
      }
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        const Floats weight = widen(&weights[q][token]);
        BELLPULL_UNROLL
        for (int r = 0; r < kRows; ++r) sums[q][r] = fma(weight, rows[r], sums[q][r]);
      }
    }
    BELLPULL_UNROLL
    for (int q = 0; q < Q; ++q) {
      BELLPULL_UNROLL
      for (int r = 0; r < kRows; ++r) out[q].values[value + r] = sum(sums[q][r]);
    }
  }
}

template <class Element, int Q>
void attend_with(const Segment& s, Partial* out) {
  const Seen seen{s.first[0], s.end[Q - 1]};
  // Whole tiles, so that a position is in the same lane whoever else is in the block.
  const int first = seen.first / kTile * kTile;
  const int end = (seen.end + kTile - 1) / kTile * kTile;
  alignas(64) Weights weights;
  alignas(64) Queries queries;
  for (int q = 0; q < Q; ++q) {
    for (int d = 0; d < s.head_size; d += kLanes) store(&queries[q][d], widen(s.queries[q] + d));
  }
  for (int token = first / kStepTokens * kStepTokens; token < seen.end; token += kStepTokens) {
    score_step<Element, Q>(s, queries, seen, token, weights);
  }
  for (int q = 0; q < Q; ++q) {
    float* own = weights[q];
    for (int token = first; token < s.first[q] && token < end; ++token)
      own[token] = -__builtin_inff();
    for (int token = s.end[q]; token < end; ++token) own[token] = -__builtin_inff();
    const float peak = largest_of(own + first, end - first);
    out[q].peak = peak * s.scale;
    out[q].total = exponentiate(own + first, end - first, peak, s.scale, own + first);
  }
  if (s.latent > 0) {
    weigh_latent<Element, Q>(s, seen, weights, out);
    return;
  }
  int d = 0;
  for (; d + kStepTokens <= s.head_size; d += kStepTokens)
    weigh<Element, Q, kWide>(s, seen, weights, d, out);
  for (; d < s.head_size; d += kLanes) weigh<Element, Q, 1>(s, seen, weights, d, out);
}

void attend(const Segment& s, Partial* out) {
  with_count<kSegmentQueries>(s.count, [&]<int Q>(Count<Q>) {
    s.quantized ? attend_with<int8_t, Q>(s, out) : attend_with<Half, Q>(s, out);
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
