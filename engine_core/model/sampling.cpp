#include "model/sampling.h"

#include <chrono>

#include "model/dry.h"
#include "model/random.h"

namespace bellpull {
namespace {

constexpr auto kMaskPatience = std::chrono::milliseconds(10);
constexpr float kGreedyBelow = 1e-6F;  // a temperature
constexpr int kXtcCoin = -1;           // a lane of `uniform` that no token has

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

std::vector<Adjustment> biases(const Sampling& s) {
  std::vector<Adjustment> all;
  all.reserve(s.logit_bias.size());
  for (auto [token, bias] : s.logit_bias) all.push_back({token, 1, bias});
  return merged(std::move(all));
}

std::vector<Adjustment> penalties(const Draw& draw) {
  const Sampling& s = draw.sampling;
  std::vector<Adjustment> all;
  all.reserve(draw.recent.size() + draw.generated.size());
  for (const int token : draw.recent) all.push_back({token, s.repeat_penalty, 0});
  for (const int token : draw.generated) all.push_back({token, 1, 1});
  all = merged(std::move(all));
  for (Adjustment& a : all) {
    const float times = a.add;
    if (times > 0) a.add = -((times * s.frequency_penalty) + s.presence_penalty);
  }
  return all;
}

bool tosses_xtc(const Draw& draw) {
  const Sampling& s = draw.sampling;
  return uniform(draw_key(s.seed, s.choice, draw.position), kXtcCoin) < s.xtc_probability;
}

}  // namespace

bool Draw::is_within(int vocabulary) const {
  auto is_token = [&](int id) { return 0 <= id && id < vocabulary; };
  return given < vocabulary && std::ranges::all_of(recent, is_token) &&
         std::ranges::all_of(generated, is_token) && std::ranges::all_of(context, is_token) &&
         std::ranges::all_of(sampling.logit_bias, is_token, &std::pair<int, float>::first);
}

void await_masks(std::span<Draw> draws, int vocabulary) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + kMaskPatience;
  for (Draw& draw : draws) {
    if (!draw.mask.valid()) continue;
    const auto began = Clock::now();
    const bool has_come = draw.mask.wait_until(deadline) == std::future_status::ready;
    draw.waited_ns = std::chrono::nanoseconds(Clock::now() - began).count();
    draw.is_void = !has_come || std::ssize(draw.mask.get()) * 32 < vocabulary;
    if (!draw.is_void) draw.allowed = draw.mask.get();
  }
}

std::vector<Step> steps_of(const Draw& draw) {
  using enum Step::Kind;
  const Sampling& s = draw.sampling;
  std::vector<Step> steps;
  auto adjust = [&](std::vector<Adjustment> adjustments) {
    if (!adjustments.empty()) steps.push_back({kAdjust, 0, 0, std::move(adjustments)});
  };
  auto add_if = [&](bool acts, Step::Kind kind, float value, int count = 0) {
    if (acts) steps.push_back({kind, value, count, {}});
  };
  adjust(biases(s));
  for (const SamplerName name : s.order) {
    switch (name) {
      case SamplerName::kPenalties: adjust(penalties(draw)); break;
      case SamplerName::kDry:
        if (s.dry) adjust(dry_penalties(*s.dry, draw.context));
        break;
      case SamplerName::kTemperature:
        if (s.temperature < kGreedyBelow) {
          steps.push_back({kTopK, 0, 1, {}});
          return steps;
        }
        add_if(s.temperature != 1, kTemperature, s.temperature);
        break;
      case SamplerName::kTopNSigma: add_if(s.top_n_sigma > 0, kTopNSigma, s.top_n_sigma); break;
      case SamplerName::kTopK: add_if(s.top_k > 0, kTopK, 0, s.top_k); break;
      case SamplerName::kTypical: add_if(s.typical_p < 1, kTypical, s.typical_p); break;
      case SamplerName::kTopP: add_if(s.top_p < 1, kTopP, s.top_p); break;
      case SamplerName::kMinP: add_if(s.min_p > 0, kMinP, s.min_p); break;
      case SamplerName::kXtc:
        add_if(s.xtc_threshold <= 0.5F && tosses_xtc(draw), kXtc, s.xtc_threshold);
        break;
    }
  }
  return steps;
}

}  // namespace bellpull
