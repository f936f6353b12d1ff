// How a token is drawn, and all of that work that needs no logits. Back ends do the rest.
#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace bellpull {

enum class SamplerName : uint8_t {
  kPenalties,
  kDry,
  kTemperature,
  kTopNSigma,
  kTopK,
  kTypical,
  kTopP,
  kMinP,
  kXtc,
};

// Penalises a token that would carry on a repetition of `allowed_length` tokens or more.
struct Dry {
  float multiplier = 0;
  float base = 1;
  int allowed_length = 0;
  // No repetition crosses a breaker: a token of `heads`, then one of the tails of its group.
  // Thousands of tokens end like the start of one string, so the breakers are never listed.
  std::vector<std::pair<int, int>> heads;            // with the index of the group; sorted
  std::vector<std::vector<std::vector<int>>> tails;  // by group
};

struct Sampling {
  uint64_t seed = 0;
  int choice = 0;
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float typical_p = 1;
  float top_n_sigma = 0;
  float xtc_probability = 0;
  float xtc_threshold = 0;
  float repeat_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<std::pair<int, float>> logit_bias;
  int logprobs = -1;  // how many alternatives to report; -1 for no log-probabilities at all
  std::shared_ptr<const Dry> dry = nullptr;
  std::vector<SamplerName> order{
      SamplerName::kPenalties, SamplerName::kDry,  SamplerName::kTemperature,
      SamplerName::kTopNSigma, SamplerName::kTopK, SamplerName::kTypical,
      SamplerName::kTopP,      SamplerName::kMinP, SamplerName::kXtc,
  };
};

// Token t may be drawn if bit t % 32 of word t / 32 is set. No words at all means that the mask
// could not be made.
using Mask = std::vector<uint32_t>;

// One token to take from a row's logits. Several draws may share a row.
struct Draw {
  int row = 0;
  int position = 0;  // of the token being drawn
  Sampling sampling;
  int given = -1;                 // score this token instead of sampling one
  std::vector<int> recent;        // for the repeat penalty
  std::vector<int> generated;     // for the frequency and presence penalties
  std::vector<int> context;       // for DRY
  std::shared_future<Mask> mask;  // made while the window runs

  // Set by `await_masks`.
  std::span<const uint32_t> allowed;  // covers the vocabulary; empty if every token is allowed
  bool is_void = false;               // its mask did not come, so its token means nothing
  int64_t waited_ns = 0;

  int token = 0;
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
  std::vector<float> logits;  // only with Window::keep_logits

  // Whether all the tokens that it names are below `vocabulary`.
  [[nodiscard]] bool is_within(int vocabulary) const;
};

// Call it once the logits are under way. It waits for some milliseconds at most, for all the draws
// together, because a slow grammar must not hold up the other rows.
void await_masks(std::span<Draw> draws, int vocabulary);

struct Adjustment {
  int token = 0;
  float shrink = 1;  // divides a positive logit, and multiplies a negative one
  float add = 0;
};

// Far from overflow, at any temperature.
inline constexpr float kLargestLogit = 1e30F;
// A token that is biased below this counts as banned.
inline constexpr float kBannedLogit = -1e8F;

constexpr float adjusted(float logit, const Adjustment& a) {
  const float moved = (logit > 0 ? logit / a.shrink : logit * a.shrink) + a.add;
  const float limit = kLargestLogit;
  return std::clamp(moved, -limit, limit);
}

// A step works on the tokens that are left, with their probabilities renormalised, and leaves at
// least one. Ties go to the lower token id.
struct Step {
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
  std::vector<Adjustment> adjustments;  // by token, each once
};

// The steps that change anything, in order. They follow the mask, and random.h picks among the
// tokens that they leave.
std::vector<Step> steps_of(const Draw& draw);

}  // namespace bellpull
