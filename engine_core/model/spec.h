// What a model is, as data. Python fills it in from a config and tensor names.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "model/tensor.h"

namespace bellpull {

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
