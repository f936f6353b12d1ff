#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "formats/file.h"
#include "formats/packing.h"

namespace bellpull {

// The values are GGML's type ids.
enum class TensorType : uint8_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  TQ1_0 = 34,
  TQ2_0 = 35,
  MXFP4 = 39,
  NVFP4 = 40,
};

// For a type whose codes are not evenly spaced. Python takes it from the gguf package.
struct Codebook {
  std::array<int8_t, 16> levels;  // the value of each code
  std::vector<uint8_t> grid;      // the codes of each point, if the type has a grid
};

// A matrix in a file. The core reads it there, so no second copy is ever resident.
struct TensorSource {
  std::shared_ptr<const formats::File> file;
  int64_t offset = 0;
  TensorType type = TensorType::F32;
  int rows = 0;
  int columns = 0;
  // Differs from `type` when the matrix is quantised at load.
  TensorType held_as = TensorType::F32;
  // If not 0, the head size of a file that stores RoPE's pairs of rows side by side, as GGUF does
  // for Llama. They are put back into two halves.
  int paired_rows = 0;
  // 2 takes every other row.
  int row_step = 1;
  // Over 1 for floats that are stored transposed: the length of what the file calls a row.
  int column_step = 1;
  // MXFP4 in safetensors has its scales in a tensor of their own.
  std::shared_ptr<const formats::File> scales_file = nullptr;
  int64_t scales_offset = 0;
  std::shared_ptr<const Codebook> codebook = nullptr;
  // Multiplies every weight. NVFP4 has one for each matrix, beside the scales of its blocks.
  float factor = 1;
  // If it is set, it says where the weights lie, in place of the offsets and steps above. `type`
  // is then what they are unpacked to.
  std::shared_ptr<const formats::Packing> packing = nullptr;
  // If it is set, the weights are floats made from its: transposed, or with columns of zeros after.
  std::shared_ptr<const TensorSource> inner = nullptr;
  bool transposes_inner = false;
};

}  // namespace bellpull
