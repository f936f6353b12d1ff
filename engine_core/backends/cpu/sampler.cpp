#include "backends/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "model/random.h"

namespace bellpull::cpu {
namespace {

using Candidate = Sampler::Candidate;

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kHighest = std::numeric_limits<float>::max();

bool better(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

// Calls use(token, times) for each distinct token.
template <class Use>
void tally(std::vector<int> tokens, const Use& use) {
  std::sort(tokens.begin(), tokens.end());
  for (auto at = tokens.begin(); at != tokens.end();) {
    const auto end = std::upper_bound(at, tokens.end(), *at);
    use(*at, static_cast<float>(end - at));
    at = end;
  }
}

double mass_of(const std::vector<Candidate>& candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.weight;
  return mass;
}

}  // namespace

void Sampler::adjust(const Draw& draw) {
  const Sampling& s = draw.sampling;
  float* logits = logits_.data();
  for (auto [token, bias] : s.logit_bias) logits[token] += bias;
  tally(draw.recent, [&](int token, float) {
    float& logit = logits[token];
    logit = std::clamp(logit > 0 ? logit / s.repeat_penalty : logit * s.repeat_penalty, kLowest / 2,
                       kHighest / 2);
  });
  tally(draw.generated, [&](int token, float times) {
    logits[token] -= (times * s.frequency_penalty) + s.presence_penalty;
  });
}

// Leaves the largest logits in `kept_`, in order. Most tiles are passed over after one comparison.
void Sampler::keep_best(const Kernels& kernels, int count) {
  const float* logits = logits_.data();
  kept_.clear();
  float bar = kLowest;
  for (int first = 0; first < count_ && count > 0; first += kTile) {
    if (kernels.largest(logits + first, kTile) <= bar) continue;
    for (int token = first; token < first + kTile; ++token) {
      if (logits[token] > bar) kept_.push_back({logits[token], token});
    }
    if (std::ssize(kept_) >= 2L * count) {
      std::nth_element(kept_.begin(), kept_.begin() + count - 1, kept_.end(), better);
      kept_.resize(count);
      bar = kept_.back().weight;
    }
  }
  std::sort(kept_.begin(), kept_.end(), better);
  if (std::ssize(kept_) > count) kept_.resize(count);
}

// Keeps the fewest heaviest candidates whose weights reach `mass`, and none under `floor`.
// A histogram over the weights' leading bits finds the cut; only the bin that it falls in is
// sorted.
void Sampler::keep_nucleus(double mass, float floor) {
  std::erase_if(kept_, [&](const Candidate& c) { return c.weight < floor; });
  if (mass_of(kept_) <= mass) return;
  auto bin_of = [](const Candidate& c) { return std::bit_cast<uint32_t>(c.weight) >> 20U; };
  std::array<double, 2048> bins{};
  for (const Candidate& candidate : kept_) bins[bin_of(candidate)] += candidate.weight;
  size_t cut = bins.size() - 1;
  for (; cut > 0 && (bins[cut] == 0 || bins[cut] < mass); --cut) mass -= bins[cut];
  std::erase_if(kept_, [&](const Candidate& c) { return bin_of(c) < cut; });
  auto edge = std::partition(kept_.begin(), kept_.end(),
                             [&](const Candidate& c) { return bin_of(c) > cut; });
  std::sort(edge, kept_.end(), better);
  while (edge != kept_.end()) {
    mass -= (edge++)->weight;
    if (mass <= 0) break;
  }
  kept_.erase(edge, kept_.end());
}

double Sampler::weigh_best(const Kernels& kernels, int count, float factor) {
  keep_best(kernels, count);
  const float peak = kept_.empty() ? 0 : kept_[0].weight;
  for (Candidate& c : kept_) c.weight = c.weight == peak ? 1 : std::exp((c.weight - peak) * factor);
  return mass_of(kept_);
}

double Sampler::weigh_all(const Kernels& kernels, const Sampling& s, float factor) {
  const float* logits = logits_.data();
  float* weights = weights_.data();
  const double total =
      kernels.exponentiate(logits, count_, kernels.largest(logits, count_), factor, weights);
  // All the weights under this bar together are less than what top-p leaves out.
  const float bar = std::max(s.min_p, static_cast<float>(total * (1 - s.top_p) / count_));
  kept_.clear();
  for (int token = 0; token < count_; ++token) {
    if (weights[token] >= bar && weights[token] > 0 && logits[token] > kLowest) {
      kept_.push_back({weights[token], token});
    }
  }
  return total;
}

int Sampler::sample(const Kernels& kernels, const Draw& draw) {
  const Sampling& s = draw.sampling;
  const float factor = 1 / s.temperature;
  const int top_k = std::isfinite(factor) ? s.top_k : 1;
  const double total = top_k > 0 && top_k < count_ ? weigh_best(kernels, top_k, factor)
                                                   : weigh_all(kernels, s, factor);
  keep_nucleus(s.top_p < 1 ? total * s.top_p : kHighest, s.min_p);
  double left = uniform(s.seed, s.choice, draw.position) * mass_of(kept_);
  for (const Candidate& candidate : kept_) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return kept_.empty() ? 0 : kept_.front().token;
}

void Sampler::draw(const Kernels& kernels, std::span<const float> logits, Draw& draw) {
  count_ = round_up(static_cast<int>(logits.size()), kTile);
  float* copy = logits_.reserve(count_);
  weights_.reserve(count_);
  std::fill(std::copy(logits.begin(), logits.end(), copy), copy + count_, kLowest);
  float log_total = 0;
  if (draw.sampling.logprobs >= 0) {
    const float peak = kernels.largest(copy, count_);
    log_total = peak + std::log(kernels.exponentiate(copy, count_, peak, 1, weights_.data()));
    keep_best(kernels, draw.sampling.logprobs);
    for (const Candidate& c : kept_) draw.top.emplace_back(c.token, c.weight - log_total);
  }
  draw.token = draw.given;
  if (draw.given < 0) {
    adjust(draw);
    draw.token = sample(kernels, draw);
  }
  draw.logprob = logits[draw.token] - log_total;
}

}  // namespace bellpull::cpu
