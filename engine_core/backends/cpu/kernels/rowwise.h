// Operations on one row at a time.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

void gate(const float* gates, const float* ups, int rows, float* out, ptrdiff_t out_stride) {
  for (int row = 0; row < rows; ++row, gates += kTile, ups += kTile, out += out_stride) {
    for (int i = 0; i < kTile; i += kLanes) {
      const Floats x = widen(gates + i);
      store(out + i, x / (1.0F + exp(-x)) * widen(ups + i));
    }
  }
}

void norm(const float* in, const float* weight, int width, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) squares = fma(widen(in + i), widen(in + i), squares);
  const float factor = 1.0F / __builtin_sqrtf((sum(squares) / static_cast<float>(width)) + epsilon);
  for (int i = 0; i < width; i += kLanes)
    store(out + i, widen(in + i) * factor * widen(weight + i));
}

void rotate(float* __restrict head, const float* __restrict turn, int head_size) {
  const int half = head_size / 2;
  for (int i = 0; i < half; ++i) {
    const float x = head[i];
    const float y = head[half + i];
    head[i] = (x * turn[i]) - (y * turn[half + i]);
    head[half + i] = (y * turn[i]) + (x * turn[half + i]);
  }
}

float largest_of(const float* in, int count) {
  Floats even = splat(-__builtin_inff());
  Floats odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = larger(widen(in + i), even);
    odd = larger(widen(in + i + kLanes), odd);
  }
  return largest(larger(even, odd));
}

float exponentiate(const float* in, int count, float peak, float factor, float* out) {
  Floats totals{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp((widen(in + i) - peak) * factor);
    store(out + i, weights);
    totals += weights;
  }
  return sum(totals);
}

}  // namespace
}  // namespace bellpull::cpu
