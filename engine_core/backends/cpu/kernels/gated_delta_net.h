// Recurrent layers. Rows advance the state one at a time, so prefill and decode give the same bits.
#pragma once

#include "backends/cpu/kernels/rowwise.h"

namespace bellpull::cpu {
namespace {

void convolve(const float* const* rows, const float* weights, int taps, int channels, float* out) {
  for (int i = 0; i < channels; i += kLanes) {
    Floats total{};
    for (ptrdiff_t tap = 0; tap < taps; ++tap) {
      if (rows[tap] != nullptr)
        total = fma(widen(rows[tap] + i), widen(weights + (tap * channels) + i), total);
    }
    store(out + i, widen(out + i) + times_sigmoid(total, total));
  }
}

void conv1d(const Conv1d& c) {
  const ptrdiff_t last = (c.taps - 1) * c.channels;
  for (float* row = c.rows; row != c.rows + (c.count * c.row_stride); row += c.row_stride) {
    for (int i = 0; i < c.size; i += kLanes) {
      const Floats newest = widen(row + i);
      Floats total = newest * widen(c.weights + last + i);
      for (ptrdiff_t at = i; at < last; at += c.channels) {
        total = fma(widen(c.history + at), widen(c.weights + at), total);
        store(c.history + at, at + c.channels < last ? widen(c.history + at + c.channels) : newest);
      }
      store(row + i, times_sigmoid(total, total));
    }
    if (c.length == 0) continue;
    const float factor = c.length / __builtin_sqrtf(squares_about(0, row, c.size) + 1e-6F);
    for (int i = 0; i < c.size; i += kLanes) store(row + i, widen(row + i) * factor);
  }
}

// V vectors of the state's columns, which stay in the first-level cache for all the rows.
template <int V>
void delta_rule_columns(const DeltaRule& r, int column) {
  float* state = r.state + (ptrdiff_t{column} * r.key_size);
  for (ptrdiff_t row = 0; row < r.count; ++row) {
    const float* keys = r.keys + (row * r.row_stride);
    const float* queries = r.queries + (row * r.row_stride);
    const float* values = r.values + (row * r.row_stride) + column;
    Floats change[V] = {};
    for (ptrdiff_t k = 0; k < r.key_size; ++k) {
      BELLPULL_UNROLL
      for (int v = 0; v < V; ++v) {
        change[v] = fma(widen(state + (((k * V) + v) * kLanes)), splat(keys[k]), change[v]);
      }
    }
    const float kept = r.kept[row];
    BELLPULL_UNROLL
    for (int v = 0; v < V; ++v) {
      change[v] = (widen(values + (v * kLanes)) - (change[v] * kept)) * r.written[row];
    }
    Floats read[V] = {};
    for (ptrdiff_t k = 0; k < r.key_size; ++k) {
      const Floats key = splat(keys[k]);
      const Floats query = splat(queries[k]);
      BELLPULL_UNROLL
      for (int v = 0; v < V; ++v) {
        float* cell = state + (((k * V) + v) * kLanes);
        const Floats next = fma(key, change[v], widen(cell) * kept);
        store(cell, next);
        read[v] = fma(next, query, read[v]);
      }
    }
    BELLPULL_UNROLL
    for (int v = 0; v < V; ++v)
      store(r.out + (row * r.out_stride) + column + (v * kLanes), read[v]);
  }
}

void delta_rule(const DeltaRule& r) {
  constexpr int kAtOnce = 4;
  int column = 0;
  for (; column + (kAtOnce * kLanes) <= r.value_size; column += kAtOnce * kLanes) {
    delta_rule_columns<kAtOnce>(r, column);
  }
  for (; column < r.value_size; column += kLanes) delta_rule_columns<1>(r, column);
}

}  // namespace
}  // namespace bellpull::cpu
