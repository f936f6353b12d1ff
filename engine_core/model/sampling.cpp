#include "model/sampling.h"

#include <array>
#include <numeric>
#include <optional>
#include <string_view>

#include "model/dry.h"
#include "model/random.h"
#include "model/require.h"

namespace bellpull {
namespace {

using enum SamplerOp::Kind;
using MaybeOp = std::optional<SamplerOp>;

constexpr float kGreedyBelow = 1e-6F;  // a temperature
constexpr int kXtcCoin = -1;           // a lane of `uniform` that no token has
// Each outweighs the one before it: a request's own bias, a ban, and a token that must come. A
// grammar's mask outweighs them all.
constexpr float kBan = -1e10F;
constexpr float kForce = 1e15F;

// Orders the adjustments by token, and combines those of one token.
std::vector<Adjustment> merged(std::vector<Adjustment> all) {
  std::ranges::sort(all, {}, &Adjustment::token);
  std::vector<Adjustment> result;
  for (const Adjustment& next : all) {
    if (result.empty() || result.back().token != next.token) {
      result.push_back(next);
    } else {
      result.back().add += next.add;
      if (next.shrink != 1) result.back().shrink = next.shrink;
    }
  }
  return result;
}

bool ends_with(std::span<const int> tokens, std::span<const int> end) {
  return tokens.size() >= end.size() && std::ranges::equal(tokens.last(end.size()), end);
}

bool must_stop_reasoning(const ReasoningBudget& budget, std::span<const int> reply) {
  bool is_open = budget.is_open;
  int used = 0;
  for (size_t at = 0; at < reply.size(); ++at) {
    if (!is_open) {
      is_open = ends_with(reply.first(at + 1), budget.opener);
    } else if (reply[at] != budget.closer) {
      ++used;
    } else if (budget.recurs) {
      is_open = false;
    } else {
      return false;
    }
  }
  return is_open && used >= budget.tokens;
}

std::vector<Adjustment> biases(const Sampling& s, std::span<const int> reply) {
  std::vector<Adjustment> all;
  all.reserve(s.logit_bias.size());
  for (auto [token, bias] : s.logit_bias) all.push_back({token, 1, bias});
  if (std::ssize(reply) < s.min_tokens) {
    for (const int token : s.stop_tokens) all.push_back({token, 1, kBan});
  }
  for (const std::span<const int> word : s.bad_words) {
    if (ends_with(reply, word.first(word.size() - 1))) all.push_back({word.back(), 1, kBan});
  }
  if (s.reasoning && must_stop_reasoning(*s.reasoning, reply))
    all.push_back({s.reasoning->closer, 1, kForce});
  return merged(std::move(all));
}

std::vector<Adjustment> penalties(const Sampling& s, const SamplerInput& in) {
  std::vector<Adjustment> all;
  all.reserve(in.recent.size() + in.generated.size());
  for (const int token : in.recent) all.push_back({token, s.repeat_penalty, 0});
  for (const int token : in.generated) all.push_back({token, 1, 1});
  all = merged(std::move(all));
  for (Adjustment& a : all) {
    const float times = a.add;
    if (times > 0) a.add = -((times * s.frequency_penalty) + s.presence_penalty);
  }
  return all;
}

MaybeOp op_if(bool acts, SamplerOp op) { return acts ? MaybeOp(std::move(op)) : std::nullopt; }

MaybeOp adjust(std::vector<Adjustment> all) {
  const bool acts = !all.empty();
  return op_if(acts, {.kind = kAdjust, .adjustments = std::move(all)});
}

struct NamedSampler {
  std::string_view name;  // as in SamplerName, in bellpull_schemas/sampling.py
  MaybeOp (*op)(const Sampling&, const SamplerInput&);
};

// In the default order.
constexpr auto kSamplers = std::to_array<NamedSampler>({
    {"penalties", [](auto& s, auto& in) { return adjust(penalties(s, in)); }},
    {"dry", [](auto& s, auto& in) { return adjust(dry_penalties(s, in.dry_context)); }},
    {"temperature",
     [](auto& s, auto&) {
       if (s.temperature < kGreedyBelow) return MaybeOp({.kind = kTopK, .count = 1});
       return op_if(s.temperature != 1, {kTemperature, s.temperature});
     }},
    {"top_n_sigma",
     [](auto& s, auto&) { return op_if(s.top_n_sigma > 0, {kTopNSigma, s.top_n_sigma}); }},
    {"top_k", [](auto& s, auto&) { return op_if(s.top_k > 0, {.kind = kTopK, .count = s.top_k}); }},
    {"typical_p", [](auto& s, auto&) { return op_if(s.typical_p < 1, {kTypical, s.typical_p}); }},
    {"top_p", [](auto& s, auto&) { return op_if(s.top_p < 1, {kTopP, s.top_p}); }},
    {"min_p", [](auto& s, auto&) { return op_if(s.min_p > 0, {kMinP, s.min_p}); }},
    {"xtc",
     [](auto& s, auto& in) {
       const bool wins_toss = uniform(in.random_key(), kXtcCoin) < s.xtc_probability;
       return op_if(wins_toss && s.xtc_threshold <= 0.5F, {kXtc, s.xtc_threshold});
     }},
});

}  // namespace

std::vector<int> sampler_order(std::span<const std::string> names) {
  std::vector<int> order;
  for (const std::string_view name : names) {
    const auto* found = std::ranges::find(kSamplers, name, &NamedSampler::name);
    require(found != kSamplers.end(), "the order names an unknown sampler");
    const auto index = static_cast<int>(found - kSamplers.begin());
    if (std::ranges::count(order, index) == 0) order.push_back(index);
  }
  return order;
}

std::vector<int> default_sampler_order() {
  std::vector<int> order(kSamplers.size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

void SamplerInput::take_history(std::span<const int> history, int prompt_length) {
  auto last = [&](int64_t count) {
    require(position <= std::ssize(history), "an output is beyond its sequence's tokens");
    return history.first(position).last(std::clamp<int64_t>(count, 0, position));
  };
  const Sampling& s = *settings;
  if (s.repeat_penalty != 1) recent = last(s.repeat_last_n);
  if (s.frequency_penalty != 0 || s.presence_penalty != 0) {
    generated = last(int64_t{position} - prompt_length);
  }
  if (s.dry_breakers) dry_context = last(s.dry_last_n);
  if (s.min_tokens > 0 || !s.bad_words.empty() || s.reasoning)
    reply = last(int64_t{position} - prompt_length);
}

bool SamplerInput::is_within(int vocabulary) const {
  auto is_token = [&](int id) { return 0 <= id && id < vocabulary; };
  auto is_word = [&](const auto& word) { return !word.empty() && is_token(word.back()); };
  return std::ranges::all_of(settings->stop_tokens, is_token) &&
         std::ranges::all_of(settings->bad_words, is_word) &&
         (!settings->reasoning || is_token(settings->reasoning->closer)) &&
         std::ranges::all_of(recent, is_token) && std::ranges::all_of(generated, is_token) &&
         std::ranges::all_of(dry_context, is_token) &&
         std::ranges::all_of(settings->logit_bias, is_token, &std::pair<int, float>::first);
}

uint64_t SamplerInput::random_key() const {
  const uint64_t of_reply = splitmix64(splitmix64(settings->seed) + static_cast<uint64_t>(choice));
  return splitmix64(of_reply + static_cast<uint64_t>(position));
}

std::vector<SamplerOp> sampler_ops(const SamplerInput& input) {
  const Sampling& s = *input.settings;
  std::vector<SamplerOp> ops;
  if (MaybeOp op = adjust(biases(s, input.reply))) ops.push_back(std::move(*op));
  for (const int index : s.order) {
    MaybeOp op = kSamplers[index].op(s, input);
    if (!op) continue;
    ops.push_back(std::move(*op));
    if (ops.back().kind == kTopK && ops.back().count == 1) break;  // one token is left
  }
  return ops;
}

}  // namespace bellpull
