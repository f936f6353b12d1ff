#pragma once

#include <cstdint>
#include <string>

namespace bellpull {

// The values are GGML's type ids.
enum class TensorType : uint8_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q5_0 = 6,
  Q8_0 = 8,
  Q4_K = 12,
  Q6_K = 14,
  BF16 = 30,
};

// A row-major matrix in a file. The core reads it there, so no second copy is ever resident.
struct TensorSource {
  std::string path;
  int64_t offset = 0;
  TensorType type = TensorType::F32;
  int rows = 0;
  int columns = 0;
  // Differs from `type` when the matrix is quantised at load.
  TensorType held_as = TensorType::F32;
  // If not 0, each run of this many rows is stored as RoPE pairs and is put back into halves.
  int paired_rows = 0;
};

}  // namespace bellpull
