// Operations on one row at a time: activations, rms_norm and layer_norm, RoPE and softmax.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace bellpull::cpu {
namespace {

// top * sigmoid(x)
BELLPULL_INLINE Floats times_sigmoid(Floats top, Floats x) { return top / (1.0F + exp(-x)); }

template <class Activate>
BELLPULL_INLINE void gate_with(const float* gates, const float* ups, int rows, float* out,
                               ptrdiff_t out_stride, const Activate& activate) {
  for (ptrdiff_t at = 0; at < ptrdiff_t{rows} * kTile; at += kTile, out += out_stride) {
    for (int i = 0; i < kTile; i += kLanes) {
      const Floats up = ups == nullptr ? splat(1.0F) : widen(ups + at + i);
      store(out + i, activate(widen(gates + at + i), up));
    }
  }
}

// g times the normal distribution's share below g. Its tail is formula 7.1.26 of Abramowitz and
// Stegun, which is good to 1.5e-7.
BELLPULL_INLINE Floats exact_gelu(Floats g) {
  const Floats t = 1.0F / fma(magnitude(g), splat(0.3275911F * 0.70710678F), splat(1.0F));
  Floats series = fma(t, splat(1.061405429F), splat(-1.453152027F));
  series = fma(series, t, splat(1.421413741F));
  series = fma(series, t, splat(-0.284496736F));
  series = fma(series, t, splat(0.254829592F));
  const Floats tail = series * t * exp(g * g * -0.5F) * 0.5F;
  return g * (g > 0.0F ? 1.0F - tail : tail);
}

void gate(const Gating& gating, const float* gates, const float* ups, int rows, float* out,
          ptrdiff_t out_stride) {
  auto with = [&](const auto& activate) { gate_with(gates, ups, rows, out, out_stride, activate); };
  const Floats limit = splat(gating.limit);
  const float slope = gating.slope;
  switch (gating.activation) {
    case Activation::Silu: with([](Floats g, Floats u) { return times_sigmoid(g, g) * u; }); break;
    case Activation::Gelu:  // (1 + tanh(x)) / 2 = sigmoid(2x)
      with([](Floats g, Floats u) {
        return times_sigmoid(g, g * (1.5957691216F + (g * g * 0.0713548163F))) * u;
      });
      break;
    case Activation::GeluErf: with([](Floats g, Floats u) { return exact_gelu(g) * u; }); break;
    case Activation::Sigmoid: with([](Floats g, Floats u) { return times_sigmoid(u, g); }); break;
    case Activation::ClampedSilu:
      with([&](Floats g, Floats u) {
        g = smaller(g, limit);
        return times_sigmoid(g, g * slope) * (larger(smaller(u, limit), -limit) + 1.0F);
      });
      break;
    case Activation::SoftCap:
      with([&](Floats g, Floats u) {
        return (times_sigmoid(limit * 2.0F, g * 2.0F / limit) - limit) * u;
      });
      break;
  }
}

BELLPULL_INLINE float squares_about(float mean, const float* in, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = widen(in + i) - mean;
    squares = fma(x, x, squares);
  }
  return sum(squares);
}

void norm(const float* in, const float* weight, const float* bias, int width, float epsilon,
          float* out, bool add) {
  Floats total{};
  for (int i = 0; i < width && bias != nullptr; i += kLanes) total += widen(in + i);
  const auto count = static_cast<float>(width);
  const float mean = sum(total) / count;
  const float factor = 1.0F / __builtin_sqrtf((squares_about(mean, in, width) / count) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats x = (widen(in + i) - mean) * factor * widen(weight + i);
    if (bias != nullptr) x += widen(bias + i);
    store(out + i, add ? widen(out + i) + x : x);
  }
}

void rope(float* __restrict head, const float* __restrict cos_sin, int half) {
  for (int i = 0; i < half; ++i) {
    const float x = head[i];
    const float y = head[half + i];
    head[i] = (x * cos_sin[i]) - (y * cos_sin[half + i]);
    head[half + i] = (y * cos_sin[i]) + (x * cos_sin[half + i]);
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
