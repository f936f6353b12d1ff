// The keys of an Indexer, and their scores.
#pragma once

#include "backends/cpu/kernels/kv_page.h"
#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {
namespace {

void store_halves(const float* from, int size, Half* to) {
  for (int d = 0; d < size; d += kLanes) narrow(to + d, finite(from + d));
}

void store_index(const IndexKey& k) {
  auto* own = reinterpret_cast<Half*>(k.page);
  const ptrdiff_t size = k.size;
  store_halves(k.key, k.size, own + (k.token * size));
  if ((k.token + 1) % k.group != 0) return;
  alignas(64) float mean[kMaxHeadSize] = {};
  for (int d = 0; d < k.size; d += kLanes) {
    Floats total{};
    for (int token = k.token + 1 - k.group; token <= k.token; ++token)
      total += widen(own + (token * size) + d);
    store(mean + d, total / static_cast<float>(k.group));
  }
  norm(mean, k.norm, nullptr, k.size, k.epsilon, mean, false);
  rope(mean, k.cos_sin, k.pairs);
  store_halves(mean, k.size, own + ((kPageTokens + (k.token / k.group)) * size));
}

void score_index(const IndexScores& s) {
  const ptrdiff_t size = s.size;
  const int page_groups = kPageTokens / s.group;
  auto key_of = [&](int group) {
    const uint8_t* page = s.index + (s.pages[group / page_groups] * s.page_stride);
    return reinterpret_cast<const Half*>(page) + ((kPageTokens + (group % page_groups)) * size);
  };
  for (int group = 0; group < s.count; ++group) {
    const Half* key = key_of(group);
    const Half* ahead =
        key_of(group + (2 * page_groups) < s.count ? group + (2 * page_groups) : group);
    for (int d = 0; d < s.size; d += 32) prefetch(ahead + d);
    float score = 0;
    for (int head = 0; head < s.heads; ++head) {
      Floats products{};
      for (int d = 0; d < s.size; d += kLanes)
        products = fma(widen(key + d), widen(s.queries + (head * size) + d), products);
      const float product = sum(products);
      score += product > 0 ? product : 0;  // never NaN, which could not be sorted
    }
    s.scores[group] = score;
  }
}

}  // namespace
}  // namespace bellpull::cpu
