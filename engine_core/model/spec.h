// What a model is, as data. Python fills it in from a config and tensor names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  // Radians per position, for each of the head_size / 2 pairs.
  std::vector<float> rope_frequencies;

  bool operator==(const AttentionSpec&) const = default;
};

struct LayerSpec {
  AttentionSpec attention;
  std::vector<float> attention_norm;
  TensorSource query, key, value, output;
  std::vector<float> mlp_norm;
  TensorSource gate, up, down;
};

struct ModelSpec {
  float norm_epsilon = 0;
  TensorSource embedding;
  std::vector<LayerSpec> layers;
  std::vector<float> final_norm;
  std::optional<TensorSource> head;  // absent when tied to the embedding
};

}  // namespace bellpull
