// What a model is, as data: steps that read and write numbered registers of activations.
// Python fills it in from a config and tensor names.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "model/gating.h"
#include "model/low_rank.h"
#include "model/tensor.h"

namespace bellpull {

// A matrix of weights, and the bias that is added to its matmul's results.
struct Linear {
  TensorSource source;
  std::shared_ptr<const std::vector<float>> bias{};        // one for each row, or null
  std::vector<std::shared_ptr<const LowRank>> adapters{};  // in order of their numbers
};

enum class CacheType : uint8_t { F16, Q8_0 };

// The sizes of a stage's KV cache and of its pool of recurrent states.
struct Pools {
  int pages = 0;
  int sliding_pages = 0;
  int states = 0;
  CacheType type = CacheType::F16;
};

// The keys and values of one layer, which later layers may read too.
struct KvShape {
  int kv_heads = 0;
  int head_size = 0;
  int sliding_window = 0;  // if not 0, a row sees only this many positions
};

struct AttentionSpec {
  int heads = 0;
  float scale = 0;
  // Radians per position. With n of them, dimension i rotates with i + n; those from 2n on stay.
  std::vector<float> rope_frequencies;
  float rope_scale = 1;        // multiplies the dimensions that rotate
  std::vector<float> sinks{};  // attention sinks: by head, the score of a valueless position
  bool causal = true;          // if not, a row sees all of its span
};

// Gated DeltaNet. A row holds the key heads' queries, their keys, and then the values.
//
// Each channel is convolved over the last `taps` rows and passes through SiLU. Queries and keys are
// divided by sqrt(their sum of squares + 1e-6), and queries by sqrt(key_size) too. Then, for each
// value head, whose state S is [key_size][value_size]:
//   S *= exp(decay * softplus(a + decay_bias));  S += k (v - k S) sigmoid(b);  out = q S
struct GatedDeltaNetSpec {
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int taps = 0;
  // Whether value head h has key head h % key_heads, and not h / (value_heads / key_heads).
  bool cycles_keys = false;
  std::vector<float> convolution;  // [tap][channel], the oldest row's first
  std::vector<float> decay, decay_bias;

  [[nodiscard]] int channels() const {
    return (2 * key_heads * key_size) + (value_heads * value_size);
  }
};

// out = down * activation(gate * in, up * in)
inline constexpr size_t kGate = 0;
inline constexpr size_t kUp = 1;
inline constexpr size_t kDown = 2;
inline constexpr size_t kMlpParts = 3;
using ExpertSpec = std::array<Linear, kMlpParts>;

// DeepSeek's routing. An expert's weight is the sigmoid of its logit, and its rank is by that plus
// its bias. Only experts of the best groups are used, where a group counts as its best two ranks.
struct SigmoidRouting {
  std::vector<float> bias;
  int groups = 1;
  int groups_used = 1;
};

// A row uses the experts with the largest logits, weighted by a softmax, unless `sigmoid` is given.
struct MoESpec {
  std::vector<ExpertSpec> experts;
  int used = 0;
  bool renormalise = true;      // whether the chosen ones' weights are made to add up to 1
  std::vector<float> scales{};  // if any, a factor for each expert's weight
  Gating gating{};
  std::optional<SigmoidRouting> sigmoid{};
};

// What picks a row of an embedding table. A row's segment is 1 in the second text of a pair.
enum class EmbedBy : uint8_t { Token, Position, Segment };

// Which of a text's rows make its vector.
enum class Pooling : uint8_t { First, Last, Mean };

inline constexpr int kNoRegister = -1;

namespace step {

// A row of the table for each of the window's rows.
struct Embed {
  TensorSource table;
  float scale;
  int out;
  EmbedBy by = EmbedBy::Token;
};

// Writes the window's embeddings over some rows of `out`, or over all if no step has written it.
struct InputEmbeddings {
  int out;
};

// rms_norm, or with a bias layer_norm, of each run of weight.size() columns on its own.
struct Norm {
  int in;
  std::vector<float> weight, bias;
  float epsilon;
  int out;
  bool add;
};

// outs[i] = in * weights[i], or += with `add`.
struct Matmul {
  int in;
  std::vector<Linear> weights;
  std::vector<int> outs;
  bool add;
};

// out = activation(in * gate, in * up)
struct GatedMatmul {
  int in;
  Linear gate, up;
  Gating gating;
  int out;
};

// out = activation(gate, up). `gate` may be one column wide, and an absent `up` counts as 1.
struct Activate {
  int gate;
  int up;
  Gating gating;
  int out;
};

// Columns [first, first + size) of every `period` columns.
struct Slice {
  int in;
  int first, size, period;
  int out;
};

// out = out * kept + in * added
struct ScaleAdd {
  int in;
  float kept, added;
  int out;
};

// Puts as many consecutive rows side by side as fill a row of `out`.
struct Reshape {
  int in;
  int out;
};

// A row for each of the window's outputs, from the rows of its span up to its own. Only in an exit.
struct Pool {
  int in;
  Pooling pooling;
  int out;
};

// RoPE and paged attention. Without keys and values, it reads those that an earlier step stored.
struct Attend {
  AttentionSpec spec;
  int cache;  // in ModelSpec::caches
  int queries, keys, values;
  int out;
};

struct GatedDeltaNet {
  GatedDeltaNetSpec spec;
  int in, a, b;
  int out;
};

// A mixture of experts. `logits` are the router's.
struct MoE {
  MoESpec spec;
  int in, logits;
  int out;
  bool add;
};

}  // namespace step

using AnyStep =
    std::variant<step::Embed, step::InputEmbeddings, step::Norm, step::Matmul, step::GatedMatmul,
                 step::Activate, step::Slice, step::ScaleAdd, step::Reshape, step::Pool,
                 step::Attend, step::GatedDeltaNet, step::MoE>;
using Steps = std::vector<AnyStep>;

struct ModelSpec {
  std::vector<int> widths;  // of the registers
  int carried = 1;          // how many registers, from the first, pass from layer to layer
  std::vector<KvShape> caches;
  Steps entry;
  std::vector<Steps> layers;
  Steps exit;  // reads register 0
  int output = 0;
  bool returns_rows = false;  // whether the output is returned whole, or is logits to sample from
  // An encoder's span is a whole input, whose keys and values are not needed after the window.
  bool is_encoder = false;
};

}  // namespace bellpull
