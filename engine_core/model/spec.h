// What a model is, as data. Python fills it in from a config and tensor names.
#pragma once

#include <array>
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

// out = down * (silu(gate * in) * (up * in))
inline constexpr size_t kGate = 0;
inline constexpr size_t kUp = 1;
inline constexpr size_t kDown = 2;
inline constexpr size_t kMlpParts = 3;
using ExpertSpec = std::array<TensorSource, kMlpParts>;

struct LayerSpec {
  AttentionSpec attention;
  std::vector<float> attention_norm;
  TensorSource query, key, value, output;
  std::vector<float> mlp_norm;
  // One MLP, or with a router the experts, of which each row uses `experts_used`.
  std::vector<ExpertSpec> mlps;
  std::optional<TensorSource> router;
  int experts_used = 0;
};

struct ModelSpec {
  float norm_epsilon = 0;
  TensorSource embedding;
  std::vector<LayerSpec> layers;
  std::vector<float> final_norm;
  std::optional<TensorSource> head;  // absent when tied to the embedding
  float embedding_scale = 1;
};

}  // namespace bellpull
