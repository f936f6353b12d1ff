// How a token is sampled, and all of that work that needs no logits. Back ends do the rest.
// docs/development.md has the steps for adding a sampler.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace bellpull {

// The runs of tokens that no repetition crosses: a token of `heads`, then one of its list of tails.
// Thousands of tokens end like the start of one string, so listing every run would take too much.
struct DryBreakers {
  std::vector<std::pair<int, int>> heads;  // a token and its index in `tails`; sorted
  std::vector<std::vector<std::vector<int>>> tails;
};

// Samplers' indices in `kSamplers`. A repeated name counts once, and an unknown one throws.
std::vector<int> sampler_order(std::span<const std::string> names);
std::vector<int> default_sampler_order();

// See ReasoningBudget in schemas/bellpull_schemas/sampling.py.
struct ReasoningBudget {
  int tokens = 0;
  std::vector<int> opener;
  int closer = 0;
  bool is_open = false;
  bool recurs = false;
};

// See Sampling in schemas/bellpull_schemas/sampling.py.
struct Sampling {
  uint64_t seed = 0;
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float typical_p = 1;
  float top_n_sigma = 0;
  float xtc_probability = 0;
  float xtc_threshold = 0;
  float repeat_penalty = 1;
  int repeat_last_n = 0;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  float dry_multiplier = 0;
  float dry_base = 1;
  int dry_allowed_length = 0;
  int dry_last_n = 0;
  std::shared_ptr<const DryBreakers> dry_breakers;  // null if DRY is off
  std::vector<std::pair<int, float>> logit_bias;
  int min_tokens = 0;
  std::vector<int>
      stop_tokens;  // banned until there are `min_tokens`; the model's own are among them
  std::vector<std::vector<int>> bad_words;
  std::optional<ReasoningBudget> reasoning;
  int logprobs = -1;  // how many alternatives to report; -1 for no log-probabilities at all
  bool has_grammar = false;
  std::vector<int> order = default_sampler_order();
};

// All that decides one token, but for its logits and its grammar's mask.
struct SamplerInput {
  std::shared_ptr<const Sampling> settings;
  int choice = 0;
  int position = 0;  // of the token to sample
  // The tokens just before `position`. Each is empty if its penalty is off.
  std::span<const int> recent{};     // for the repeat penalty
  std::span<const int> generated{};  // for the frequency and presence penalties
  std::span<const int> dry_context{};
  std::span<const int> reply{};  // for `min_tokens`, `bad_words` and `reasoning`

  // Sets those four from the sequence's tokens. Throws if they do not reach `position`.
  void take_history(std::span<const int> history, int prompt_length);
  // Whether all the tokens that it names are below `vocabulary`.
  [[nodiscard]] bool is_within(int vocabulary) const;
  // What `uniform` in random.h makes this token's random numbers from.
  [[nodiscard]] uint64_t random_key() const;
};

// A change to one token's logit, from a bias or a penalty.
struct Adjustment {
  int token = 0;
  float shrink = 1;  // divides a positive logit, and multiplies a negative one
  float add = 0;
};

// Logits are clamped to this, which is far from overflow at any temperature.
inline constexpr float kLargestLogit = 1e30F;
// A token that is biased below this counts as banned.
inline constexpr float kBannedLogit = -1e8F;

constexpr float adjusted(float logit, const Adjustment& a) {
  const float moved = (logit > 0 ? logit / a.shrink : logit * a.shrink) + a.add;
  const float limit = kLargestLogit;
  return std::clamp(moved, -limit, limit);
}

// What a back end does for one sampler. It works on the tokens that are left, with their
// probabilities renormalised, and leaves at least one. Ties go to the lower token id.
struct SamplerOp {
  enum class Kind : uint8_t {
    kAdjust,       // applies `adjustments`
    kTemperature,  // divides the logits by `value`
    kTopK,         // keeps the `count` likeliest
    kTopP,         // keeps the fewest likeliest whose probabilities reach `value`
    kMinP,         // keeps those at least `value` times as likely as the likeliest
    kTypical,      // as kTopP, but in order of |surprisal - entropy|
    kTopNSigma,    // keeps logits within `value` standard deviations of the largest; banned ones
                   // do not count towards the deviation
    kXtc,          // of those with a probability of `value` or more, drops all but the last
  };

  Kind kind = Kind::kAdjust;
  float value = 0;
  int count = 0;
  std::vector<Adjustment> adjustments{};  // by token, each once
};

// The ops that change anything, in order. A back end applies the grammar's mask, then these, and
// then picks among the tokens that are left, as random.h describes.
std::vector<SamplerOp> sampler_ops(const SamplerInput& input);

}  // namespace bellpull
