// Attention over 16-bit pages. A query's sums run in position order, and a position that it does
// not see adds an exact zero, so its neighbours in the block cannot change its bits.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/rowwise.h"
#include "backends/cpu/kernels/simd.h"
#include "model/page.h"

namespace bellpull::cpu {
namespace {

constexpr int kWide = kRegisters / 8;  // vectors per query
constexpr int kStepTokens = kWide * kLanes;
using Weights = float[kSegmentQueries][kSegmentTokens];

void store_token(const float* key, const float* value, int head_size, int token, Half* page) {
  auto finite = [](const float* from) {
    return larger(smaller(widen(from), splat(65504.0F)), splat(-65504.0F));
  };
  Half* values = page + ((kPageTokens + token) * head_size);
  for (int d = 0; d < head_size; d += kLanes) {
    Half keys[kLanes];
    narrow(keys, finite(key + d));
    for (int lane = 0; lane < kLanes; ++lane) page[((d + lane) * kPageTokens) + token] = keys[lane];
    narrow(values + d, finite(value + d));
  }
}

BELLPULL_INLINE const Half* page_at(const Segment& s, int token) {
  return s.head + (s.pages[token / kPageTokens] * s.page_stride);
}

// The keys of one step, and the pages of the step after it.
struct Step {
  static constexpr int kPages = (kStepTokens + kPageTokens - 1) / kPageTokens;
  const Half* keys[kWide];
  const Half* ahead[kPages];
};

BELLPULL_INLINE Step step_at(const Segment& s, int first, int length) {
  // Past the end the last page stands in; those scores are masked afterwards.
  auto page = [&](int token) { return page_at(s, token < length ? token : length - 1); };
  Step step{};
  for (int v = 0; v < kWide; ++v) {
    const int at = first + (v * kLanes);
    step.keys[v] = page(at) + (at % kPageTokens);
  }
  for (int p = 0; p < Step::kPages; ++p)
    step.ahead[p] = page(first + ((Step::kPages + p) * kPageTokens));
  return step;
}

template <int Q>
void score(const Segment& s, int length, Weights& scores) {
  for (int token = 0; token < length; token += kStepTokens) {
    const Step step = step_at(s, token, length);
    Floats sums[Q][kWide] = {};
    for (ptrdiff_t d = 0; d < s.head_size; ++d) {
      Floats key[kWide];
      BELLPULL_UNROLL
      for (int v = 0; v < kWide; ++v) key[v] = widen(step.keys[v] + (d * kPageTokens));
      // One line per dimension covers a page's keys and values.
      BELLPULL_UNROLL
      for (const Half* next : step.ahead) prefetch(next + (d * 2 * kPageTokens));
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        const Floats query = splat(s.queries[q][d]);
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
}

template <int Q, int V>
void weigh(const Segment& s, int length, const Weights& weights, int d, Partial* out) {
  Floats sums[Q][V] = {};
  const ptrdiff_t head_size = s.head_size;
  for (int first = 0; first < length; first += kPageTokens) {
    const Half* values = page_at(s, first) + (kPageTokens * head_size) + d;
    const int end = first + kPageTokens < length ? first + kPageTokens : length;
    for (ptrdiff_t token = first; token < end; ++token, values += head_size) {
      Floats value[V];
      BELLPULL_UNROLL
      for (int v = 0; v < V; ++v) value[v] = widen(values + (v * kLanes));
      BELLPULL_UNROLL
      for (int q = 0; q < Q; ++q) {
        const Floats weight = splat(weights[q][token]);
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

void attend(const Segment& s, Partial* out) {
  int length = 0;
  for (int q = 0; q < s.count; ++q) length = s.visible[q] > length ? s.visible[q] : length;
  const int padded = (length + kTile - 1) / kTile * kTile;
  alignas(64) Weights weights;
  with_count<kSegmentQueries>(s.count, [&]<int Q>(Count<Q>) {
    score<Q>(s, length, weights);
    for (int q = 0; q < Q; ++q) {
      for (int token = s.visible[q]; token < padded; ++token) weights[q][token] = -__builtin_inff();
      const float peak = largest_of(weights[q], padded);
      out[q].peak = peak * s.scale;
      out[q].total = exponentiate(weights[q], padded, peak, s.scale, weights[q]);
    }
    int d = 0;
    for (; d + kStepTokens <= s.head_size; d += kStepTokens)
      weigh<Q, kWide>(s, length, weights, d, out);
    for (; d < s.head_size; d += kLanes) weigh<Q, 1>(s, length, weights, d, out);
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
