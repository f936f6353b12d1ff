#pragma once

#include <cmath>
#include <span>

#include "model/spec.h"
#include "model/window.h"

namespace bellpull::cpu {

// Writes a cosine for each of the spec's pairs of dimensions, and then as many sines.
inline void rope_angles(const AttentionSpec& spec, const Span& span, int position, float* cos_sin) {
  const size_t pairs = spec.rope_frequencies.size();
  const RopePosition place = rope_position(span.grids, position);
  for (size_t i = 0; i < pairs; ++i) {
    const int along = spec.rope_axes.empty() ? position : place[spec.rope_axes[i]];
    const float angle = static_cast<float>(along) * spec.rope_frequencies[i];
    cos_sin[i] = std::cos(angle) * spec.rope_scale;
    cos_sin[pairs + i] = std::sin(angle) * spec.rope_scale;
  }
}

inline void grow_queries(const AttentionSpec& spec, int position, std::span<float> queries) {
  if (spec.query_growth == 0) return;
  const int periods = position / spec.growth_period;
  const float factor = 1 + (spec.query_growth * std::log1p(static_cast<float>(periods)));
  for (float& value : queries) value *= factor;
}

}  // namespace bellpull::cpu
