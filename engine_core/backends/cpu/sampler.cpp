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

constexpr float kOut = std::numeric_limits<float>::lowest();  // the logit of a masked token

bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
}

float peak_of(const std::vector<Candidate>& candidates) {
  float peak = kOut;
  for (const Candidate& c : candidates) peak = std::max(peak, c.logit);
  return peak;
}

// Floats that are not negative have the order of their bits.
uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

// Picks a token by the Gumbel-max trick, which model/random.h explains.
class Race {
 public:
  explicit Race(uint64_t key) : key_(key) {}

  void enter(int token, float weight) {
    const double u = uniform(key_, token);
    // -log(1 - u) is at least u, which rules out nearly every token without a logarithm.
    if (!(u < first_ * weight)) return;
    if (const double time = -std::log1p(-u) / weight; time < first_) {
      first_ = time;
      winner_ = token;
    }
  }

  [[nodiscard]] int winner() const { return winner_; }

 private:
  uint64_t key_;
  double first_ = std::numeric_limits<double>::max();
  int winner_ = 0;
};

}  // namespace

void Sampler::mask(std::span<const uint32_t> allowed) {
  static_assert(kTile == 32);
  for (int first = 0; first < count_; first += kTile) {
    float* tile = logits_.data() + first;
    const uint32_t word = allowed[first / kTile];
    if (word == 0) {
      std::fill_n(tile, kTile, kOut);
      continue;
    }
    for (uint32_t out = ~word; out != 0; out &= out - 1) tile[std::countr_zero(out)] = kOut;
  }
}

void Sampler::adjust(std::span<const Adjustment> adjustments) {
  auto apply = [&](float& logit, const Adjustment& a) {
    if (logit > kOut) logit = adjusted(logit * scale_, a) / scale_;
  };
  is_weighed_ = false;
  if (!has_candidates_) {
    for (const Adjustment& a : adjustments) apply(logits_.data()[a.token], a);
    return;
  }
  for (Candidate& c : candidates_) {
    const auto found = std::ranges::lower_bound(adjustments, c.token, {}, &Adjustment::token);
    if (found != adjustments.end() && found->token == c.token) apply(c.logit, *found);
  }
}

double Sampler::weigh_row() {
  const float* logits = logits_.data();
  is_weighed_ = true;
  return kernels_->exponentiate(logits, count_, kernels_->largest(logits, count_), scale_,
                                weights_.data());
}

// Makes candidates of a weighed row, in which the heaviest token weighs 1.
void Sampler::keep_heavier(float lightest) {
  const float* logits = logits_.data();
  const float* weights = weights_.data();
  candidates_.clear();
  for (int first = 0; first < count_; first += kTile) {
    if (kernels_->largest(weights + first, kTile) < lightest) continue;
    for (int token = first; token < first + kTile; ++token) {
      if (weights[token] >= lightest && logits[token] > kOut) {
        candidates_.push_back({logits[token], token, weights[token]});
      }
    }
  }
  has_candidates_ = true;
}

// Makes every token that is left a candidate with a weight, and returns their total.
double Sampler::weigh_candidates() {
  if (!has_candidates_) {
    weigh_row();
    keep_heavier(0);
  }
  if (!is_weighed_) {
    const float peak = peak_of(candidates_);
    for (Candidate& c : candidates_) c.weight = std::exp((c.logit - peak) * scale_);
    is_weighed_ = true;
  }
  double total = 0;
  for (const Candidate& c : candidates_) total += c.weight;
  return total;
}

// On a whole row, most tiles are skipped after one comparison with the lowest logit kept so far.
void Sampler::top_k(int count) {
  auto trim = [&] {
    if (std::ssize(candidates_) <= count) return;
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end(),
                     likelier);
    candidates_.resize(count);
  };
  if (!has_candidates_) {
    const float* logits = logits_.data();
    candidates_.clear();
    float bar = kOut;
    for (int first = 0; first < count_ && count > 0; first += kTile) {
      if (kernels_->largest(logits + first, kTile) <= bar) continue;
      for (int token = first; token < first + kTile; ++token) {
        if (logits[token] > bar) candidates_.push_back({logits[token], token});
      }
      if (std::ssize(candidates_) >= 2L * count) {
        trim();
        bar = candidates_.back().logit;
      }
    }
    has_candidates_ = true;
    is_weighed_ = false;
  }
  trim();
}

// Keeps the fewest candidates, by rank, whose weights reach `mass`. A histogram over the ranks'
// leading bits finds the cut, and only the bin that it falls in is sorted.
void Sampler::keep_lowest_ranks(double mass) {
  auto bin_of = [](const Candidate& c) { return c.rank >> 20U; };
  std::array<double, 2048> bins{};
  for (const Candidate& c : candidates_) bins[bin_of(c)] += c.weight;
  size_t cut = 0;
  for (; cut + 1 < bins.size() && (bins[cut] == 0 || bins[cut] < mass); ++cut) mass -= bins[cut];
  std::erase_if(candidates_, [&](const Candidate& c) { return bin_of(c) > cut; });
  auto edge = std::partition(candidates_.begin(), candidates_.end(),
                             [&](const auto& c) { return bin_of(c) < cut; });
  std::sort(edge, candidates_.end(), [](const Candidate& a, const Candidate& b) {
    return a.rank != b.rank ? a.rank < b.rank : a.token < b.token;
  });
  while (edge != candidates_.end()) {
    mass -= (edge++)->weight;
    if (mass <= 0) break;
  }
  candidates_.erase(edge, candidates_.end());
}

// `floor` is a min-p that follows, so that what it would drop never becomes a candidate.
void Sampler::top_p(float share, float floor) {
  const double total = has_candidates_ ? weigh_candidates() : weigh_row();
  // All the weights under this bar together are less than what the nucleus leaves out.
  if (!has_candidates_)
    keep_heavier(std::max(floor, static_cast<float>(total * (1 - share) / count_)));
  for (Candidate& c : candidates_) c.rank = bits_of(1) - bits_of(std::min(1.0F, c.weight));
  keep_lowest_ranks(total * share);
}

void Sampler::min_p(float floor) {
  if (!has_candidates_) {
    weigh_row();
    keep_heavier(floor);
    return;
  }
  const float bar = peak_of(candidates_) + (std::log(floor) / scale_);
  std::erase_if(candidates_, [&](const Candidate& c) { return c.logit < bar; });
}

// A surprisal differs from the entropy as the logit differs from the mean logit.
void Sampler::typical_p(float share) {
  const double total = weigh_candidates();
  std::erase_if(candidates_, [](const Candidate& c) { return c.weight < 1e-30F; });
  double mean = 0;
  for (const Candidate& c : candidates_) mean += c.weight / total * c.logit;
  for (Candidate& c : candidates_) c.rank = bits_of(static_cast<float>(c.logit - mean));
  keep_lowest_ranks(total * share);
}

void Sampler::top_n_sigma(float sigmas) {
  weigh_candidates();
  const float peak = peak_of(candidates_);
  double count = 0;
  double sum = 0;
  double squares = 0;
  for (const Candidate& c : candidates_) {
    if (c.logit <= kBannedLogit && c.logit < peak) continue;
    const double gap = peak - c.logit;
    count += 1;
    sum += gap;
    squares += gap * gap;
  }
  const double reach = sigmas * std::sqrt(std::max(0.0, (squares - (sum * sum / count)) / count));
  std::erase_if(candidates_, [&](const Candidate& c) { return peak - c.logit > reach; });
}

void Sampler::xtc(float threshold) {
  const double bar = weigh_candidates() * threshold;
  auto is_top = [&](const Candidate& c) { return c.weight >= bar && c.weight > 0; };
  const Candidate* last = nullptr;
  for (const Candidate& c : candidates_) {
    if (is_top(c) && (last == nullptr || likelier(*last, c))) last = &c;
  }
  if (last == nullptr) return;
  const int survivor = last->token;
  std::erase_if(candidates_, [&](const Candidate& c) { return is_top(c) && c.token != survivor; });
}

int Sampler::pick(uint64_t key) {
  Race race(key);
  if (has_candidates_) {
    weigh_candidates();
    for (const Candidate& c : candidates_) race.enter(c.token, c.weight);
  } else {
    weigh_row();
    for (int token = 0; token < count_; ++token) {
      if (logits_.data()[token] > kOut) race.enter(token, weights_.data()[token]);
    }
  }
  return race.winner();
}

int Sampler::sample(const Output& output) {
  using enum SamplerOp::Kind;
  if (output.allowed) mask(*output.allowed);
  const std::vector<SamplerOp> ops = sampler_ops(output.sampler);
  for (auto op = ops.begin(); op != ops.end(); ++op) {
    const auto next = op + 1;
    switch (op->kind) {
      case kAdjust: adjust(op->adjustments); break;
      case kTemperature:
        scale_ /= op->value;
        is_weighed_ = false;
        break;
      case kTopK:
        if (op->count < count_) top_k(op->count);
        break;
      case kTopP:
        top_p(op->value, next != ops.end() && next->kind == kMinP ? next->value : 0);
        break;
      case kMinP: min_p(op->value); break;
      case kTypical: typical_p(op->value); break;
      case kTopNSigma: top_n_sigma(op->value); break;
      case kXtc: xtc(op->value); break;
    }
  }
  return pick(output.sampler.random_key());
}

void Sampler::run(const Kernels& kernels, std::span<const float> logits, Output& output) {
  kernels_ = &kernels;
  count_ = round_up(static_cast<int>(logits.size()), kTile);
  scale_ = 1;
  has_candidates_ = false;
  float* copy = logits_.reserve(count_);
  weights_.reserve(count_);
  std::fill(std::copy(logits.begin(), logits.end(), copy), copy + count_, kOut);
  float log_total = 0;
  if (output.sampler.settings->logprobs >= 0) {
    log_total = kernels.largest(copy, count_) + std::log(static_cast<float>(weigh_row()));
    top_k(output.sampler.settings->logprobs);
    std::sort(candidates_.begin(), candidates_.end(), likelier);
    for (const Candidate& c : candidates_) output.top.emplace_back(c.token, c.logit - log_total);
    has_candidates_ = false;
  }
  output.token = output.scored >= 0 ? output.scored : sample(output);
  output.logprob = logits[output.token] - log_total;
}

}  // namespace bellpull::cpu
