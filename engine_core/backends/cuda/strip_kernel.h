// The kernel of kernels/strips.cu, and its arguments.
#pragma once

#include "backends/cpu/strip_device.h"
#include "backends/cuda/kernels.h"

namespace bellpull::cuda {

// A block is one warp. x is a matmul, and y one of its strips.
struct StripArgs {
  const cpu::RowMatmul* matmuls;
  const cpu::ActivationBlock* blocks;
  const cpu::Outliers* outliers;
  const float* floats;
  float* results;
};
extern const Kernel<StripArgs> kStrips;

}  // namespace bellpull::cuda
