// The CPU's matrices, and the jobs that multiply by them.
#pragma once

#include <vector>

#include "backends/cpu/products.h"

namespace bellpull::cpu {

struct HostMatrix final : Matrix {
  explicit HostMatrix(uint8_t* data) : tiles(data) {}

  void fill(const Linear& linear, Team& team) {
    tiles.fill(linear.source, team);
    padded_bias = linear.bias ? *linear.bias : std::vector<float>();
    padded_bias.resize(round_up<size_t>(padded_bias.size(), kTile));
  }
  [[nodiscard]] const float* bias() const {
    return padded_bias.empty() ? nullptr : padded_bias.data();
  }

  TiledMatrix tiles;
  std::vector<float> padded_bias;
};

// The decoder only ever hands back what this back end made.
inline HostRows& own(Rows& rows) { return static_cast<HostRows&>(rows); }
inline const HostRows& own(const Rows& rows) { return static_cast<const HostRows&>(rows); }
inline const HostMatrix& own(const Matrix& matrix) {
  return static_cast<const HostMatrix&>(matrix);
}

using Job = Products::Job;

inline Job plain_job(const Matrix& weights, Rows& out, int first, int rows) {
  return {&own(weights).tiles, nullptr, &own(out), first, rows, own(weights).bias()};
}

inline Job gated_job(Job gate, const Matrix& up, const Gating& gating) {
  gate.up = &own(up).tiles;
  gate.up_bias = own(up).bias();
  gate.gating = gating;
  return gate;
}

}  // namespace bellpull::cpu
