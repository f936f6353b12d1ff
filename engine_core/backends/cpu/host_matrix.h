// The CPU's matrices, and the jobs that multiply by them.
#pragma once

#include <vector>

#include "backends/cpu/matmul.h"

namespace bellpull::cpu {

struct HostMatrix final : Matrix {
  explicit HostMatrix(uint8_t* data) : tiles(data) {}

  void fill(const Linear& linear, ThreadPool& thread_pool) {
    tiles.fill(linear.source, thread_pool);
    padded_bias = linear.bias ? *linear.bias : std::vector<float>();
    padded_bias.resize(round_up<size_t>(padded_bias.size(), kTile));
  }
  [[nodiscard]] const float* bias() const {
    return padded_bias.empty() ? nullptr : padded_bias.data();
  }

  TiledMatrix tiles;
  std::vector<float> padded_bias;
};

// Downcasts. They are safe because a stage only hands back what its own back end made.
inline HostRows& own(RowBuffer& rows) { return static_cast<HostRows&>(rows); }
inline const HostRows& own(const RowBuffer& rows) { return static_cast<const HostRows&>(rows); }
inline const HostMatrix& own(const Matrix& matrix) {
  return static_cast<const HostMatrix&>(matrix);
}

inline MatmulJob plain_job(const Matrix& weights, RowBuffer& out, int first, int rows) {
  return {&own(weights).tiles, nullptr, &own(out), first, rows, own(weights).bias()};
}

inline MatmulJob gated_job(MatmulJob gate, const Matrix& up, const Gating& gating) {
  gate.up = &own(up).tiles;
  gate.up_bias = own(up).bias();
  gate.gating = gating;
  return gate;
}

}  // namespace bellpull::cpu
