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
#include "model/sizes.h"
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
  // If not 0, no values are stored. A position's value is this many last dimensions of its key.
  int latent = 0;
  // If not 0, those of an Indexer: the size of its keys, and how many positions share one.
  int index_size = 0;
  int index_group = 0;

  [[nodiscard]] int value_size() const { return latent > 0 ? latent : head_size; }
  bool operator==(const KvShape&) const = default;
};

// Chooses the positions that a row attends to. Each whole group of positions has a key: the mean of
// theirs, after rms_norm and the RoPE of its first position. A group's score is the sum over the
// heads of relu(query . key). A row sees the groups that score best, the earlier among equals, and
// the group that is not yet whole.
struct Indexer {
  int heads = 0;
  int groups = 0;  // how many are chosen
  std::vector<float> key_norm;
  float epsilon = 0;
};

struct AttentionSpec {
  int heads = 0;
  float scale = 0;
  // Radians per position. With n of them, dimension i rotates with i + n; those from 2n on stay.
  std::vector<float> rope_frequencies;
  float rope_scale = 1;        // multiplies the dimensions that rotate
  std::vector<float> sinks{};  // attention sinks: by head, the score of a valueless position
  bool causal = true;          // if not, a row sees all of its span
  // Multimodal RoPE: for each frequency, its axis in positions.h. If empty, grids do not matter.
  std::vector<int> rope_axes{};
  bool sees_whole_grids = false;  // whether a row of a grid sees that grid's later rows too
  // Queries are multiplied by 1 + query_growth * log(1 + floor(position / growth_period)).
  float query_growth = 0;
  int growth_period = 1;
  // LongRoPE: the frequencies for a ModelSpec::context of up to `short_context`.
  std::vector<float> short_frequencies{};
  int short_context = 0;
  std::optional<Indexer> indexer{};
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

  // A state does not move on by drafts. It keeps their inputs, and the next span first applies the
  // right ones. So it has: the convolution's last input rows, each value head's matrix, the
  // position that those have reached, and each draft's channels, a and b.
  [[nodiscard]] int64_t matrices_at() const { return int64_t{taps - 1} * channels(); }
  [[nodiscard]] int64_t position_at() const {
    return matrices_at() + (int64_t{value_heads} * key_size * value_size);
  }
  [[nodiscard]] int64_t drafts_at() const { return position_at() + 16; }
  [[nodiscard]] int draft_floats() const { return round_up(channels() + (2 * value_heads), 16); }
  [[nodiscard]] int64_t state_floats() const {
    return drafts_at() + (int64_t{kMaxStateDrafts} * draft_floats());
  }
};

// out += silu(each channel convolved over its last `taps` rows, which lie `dilation` apart)
struct CausalConvSpec {
  int channels = 0;
  int taps = 0;
  int dilation = 0;
  std::vector<float> weights;  // [tap][channel], the oldest row's first

  // Its state is a ring of the last input rows, by position, with room for drafts to be wrong.
  [[nodiscard]] int ring_rows() const { return ((taps - 1) * dilation) + kMaxStateDrafts; }
  [[nodiscard]] int64_t state_floats() const { return int64_t{ring_rows()} * channels; }
};

using RecurrentSpec = std::variant<GatedDeltaNetSpec, CausalConvSpec>;

inline int64_t state_floats(const RecurrentSpec& spec) {
  return std::visit([](const auto& layer) { return layer.state_floats(); }, spec);
}

// Embeddings of the n-grams that end at a row, for n from 2 to the number of multipliers, each with
// an equal share of the heads. A hash is the xor of token * multiplier, from the row's own token
// back. From the first `end_token` before the row, or the sequence's start, all count as that
// token. A head's embedding is row offset + hash % size of the table.
struct NGramSpec {
  std::vector<TensorSource> shards;
  std::vector<uint64_t> multipliers;
  std::vector<int64_t> offsets, sizes;  // by head
  int end_token = 0;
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

// rms_norm, or with a bias layer_norm, of each run of columns on its own. The weights repeat.
struct Norm {
  int in;
  std::vector<float> weight, bias;
  float epsilon;
  int out;
  bool add;
  int run = 0;  // 0 for weight.size()
};

// outs[i] = in * weights[i], or += with `add`.
struct Matmul {
  int in;
  std::vector<Linear> weights;
  std::vector<int> outs;
  bool add;
};

// Each head of `in` times a matrix of its own.
struct HeadMatmul {
  int in;
  std::vector<Linear> weights;
  int out;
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

// Column i of `out` is column columns[i] of the inputs side by side, or 0 where that is -1.
struct Gather {
  std::vector<int> ins;
  std::vector<int> columns;
  int out;
};

struct Clamp {
  int in;
  float least, most;
  int out;
};

// The next three are for hyper-connections, in which a row has several residual streams.

struct MeanOfStreams {
  int in;
  int out;
};

// Stream s of `out` = scale * weights[s] * in, or += with `add`.
struct SpreadToStreams {
  int in, weights;
  float scale;
  int out;
  bool add;
};

// With x = stream s of `a` . that of `b` / sqrt(their width), out[s] = sign(x) sqrt(max(|x|,
// 1e-6)).
struct MatchStreams {
  int a, b;
  int out;
};

struct NGramEmbed {
  NGramSpec spec;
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
  int index_queries = kNoRegister;
  int index_keys = kNoRegister;
};

struct CausalConv {
  CausalConvSpec spec;
  int in;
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
                 step::Attend, step::GatedDeltaNet, step::MoE, step::HeadMatmul, step::Gather,
                 step::Clamp, step::MeanOfStreams, step::SpreadToStreams, step::MatchStreams,
                 step::NGramEmbed, step::CausalConv>;
using Steps = std::vector<AnyStep>;

inline bool is_recurrent(const AnyStep& s) {
  return std::holds_alternative<step::GatedDeltaNet>(s) ||
         std::holds_alternative<step::CausalConv>(s);
}

// Multi-token prediction (MTP): a layer that guesses the token after the next one. Each part works
// on register 0.
struct DraftSpec {
  Steps entry;  // takes what the model's last layer left
  Steps layer;  // its window's tokens are those that follow the rows
  Steps
      exit;  // leaves logits in `output`, and in register 0 what `layer` takes for a further guess
  int output = 0;
};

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
  std::optional<DraftSpec> draft{};
  int context = 0;  // no sequence is longer; 0 if that is not known
};

}  // namespace bellpull
