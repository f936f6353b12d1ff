// Samples tokens, as model/sampling.h describes. A block takes one output through its SamplerOps,
// each a few passes over the logits. Nothing is sorted. A rank (`rank_of`) orders tokens.
#include "backends/cuda/kernels/common.cuh"
#include "model/random.h"
#include "model/sampling.h"

namespace bellpull::cuda {
namespace {

constexpr int kBatch = 8;  // of the logits that a thread loads at once
constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
constexpr int kGroupBins = kBins / kLanes;
static_assert(kGroupBins == 2 * kLanes);
// Probabilities are multiplied by this and added as integers, which gives one sum in any order.
constexpr float kCertain = 0x1p31F;

struct Shared {
  uint64_t ranks[kLanes];
  float sums[kLanes];
  uint32_t counts[kBins], amounts[kBins];
  int cut;
  uint32_t needed;
};

// The first lane by which a warp's amounts reach `needed`, or else the last. `needed` loses the
// amounts of the lanes before it.
__device__ __forceinline__ int lane_that_reaches(uint32_t amount, uint32_t& needed) {
  uint32_t so_far = amount;
  uint32_t of_part = amount;
#pragma unroll
  for (int flip = 1; flip < kLanes; flip *= 2) {
    const uint32_t other = __shfl_xor_sync(~0U, of_part, flip);
    if ((lane_index() & flip) != 0) so_far += other;
    of_part += other;
  }
  const bool is_passed = so_far < needed && lane_index() < kLanes - 1;
  needed -= over_warp<Sum>(is_passed ? amount : 0);
  return over_warp<Sum>(is_passed ? 1 : 0);
}

class Sampler {
 public:
  __device__ __forceinline__ Sampler(const float* logits, float* scratch, int count, Shared& shared)
      : logits_(logits), scratch_(scratch), count_(count), shared_(shared) {}

  // The rank of the likeliest token under `bound`, or 0.
  [[nodiscard]] __device__ __forceinline__ uint64_t best(uint64_t bound = ~uint64_t{0}) const {
    return largest([&](int token, float logit) {
      const uint64_t rank = rank_of(logit, token);
      return rank < bound ? rank : 0;
    });
  }

  // Finds the peak, for `weight`, and returns the total weight.
  __device__ __forceinline__ float weigh() {
    peak_ = value_of(best());
    return sum([&](float logit) { return weight(logit); });
  }

  __device__ __forceinline__ void mask(const uint32_t* words) {
    keep([&](int token, float) { return ((words[token / 32] >> (token % 32)) & 1U) != 0; });
  }

  __device__ __forceinline__ void apply(const SamplerOpView& op, const Adjustment* adjustments) {
    switch (static_cast<SamplerOp::Kind>(op.kind)) {
      case SamplerOp::Kind::kAdjust: return adjust(adjustments + op.first_adjustment, op.count);
      case SamplerOp::Kind::kTemperature: factor_ /= op.value; return;
      case SamplerOp::Kind::kMinP: return keep_near_peak(-logf(op.value) / factor_);
      case SamplerOp::Kind::kTopNSigma: return keep_near_peak(op.value * deviation());
      case SamplerOp::Kind::kXtc: return xtc(op.value);
      case SamplerOp::Kind::kTopK:
      case SamplerOp::Kind::kTopP:
      case SamplerOp::Kind::kTypical: return keep_first(op);
    }
  }

  __device__ __forceinline__ uint64_t race(uint64_t key) {
    peak_ = value_of(best());
    return largest([&](int token, float logit) -> uint64_t {
      const float own = weight(logit);
      if (own == 0) return 0;
      return rank_of(log1pf(-static_cast<float>(uniform(key, token))) / own, token);
    });
  }

 private:
  // Calls use(batch, first token, logits) for this thread's batches that may have a token left.
  template <class Use>
  __device__ __forceinline__ void for_batches(const Use& use) const {
    const int tokens = kBatch * block_threads();
#pragma unroll 1
    for (int batch = next_live(0); batch * tokens < count_; batch = next_live(batch + 1)) {
      const int first = (batch * tokens) + thread_index();
      float logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + (i * block_threads());
        logits[i] = token < count_ ? logits_[token] : kLowest;
      }
      use(batch, first, logits);
    }
  }

  __device__ __forceinline__ static uint32_t bit_of(int batch) { return 1U << (batch % 32); }

  [[nodiscard]] __device__ __forceinline__ int next_live(int batch) const {
    const uint64_t from_here = ((uint64_t{live_} << 32U) | live_) >> (batch % 32);
    return live_ == 0 ? ceil_div(count_, kBatch * block_threads())
                      : batch + __ffs(static_cast<int>(from_here)) - 1;
  }

  // Calls use(token, logit) for the tokens that are left. One that is out has kLowest, or NaN.
  template <class Use>
  __device__ __forceinline__ void for_each(const Use& use) const {
    for_batches([&](int, int first, const float (&logits)[kBatch]) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (logits[i] > kLowest)
          use(first + (i * block_threads()), clamped(logits[i], kLargestLogit));
      }
    });
  }

  template <class Rank>
  [[nodiscard]] __device__ __forceinline__ uint64_t largest(const Rank& rank) const {
    uint64_t own = 0;
    for_each([&](int token, float logit) { own = Largest()(own, rank(token, logit)); });
    return over_block<Largest>(own, shared_.ranks);
  }

  template <class Term>
  [[nodiscard]] __device__ __forceinline__ float sum(const Term& term) const {
    float own = 0;
    for_each([&](int, float logit) { own += term(logit); });
    return over_block<Sum>(own, shared_.sums);
  }

  // Other outputs may share the logits, so what is kept goes to a copy.
  template <class Stays>
  __device__ __forceinline__ void keep(const Stays& stays) {
    uint32_t live = 0;
    for_batches([&](int batch, int first, const float (&logits)[kBatch]) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + (i * block_threads());
        const float logit = clamped(logits[i], kLargestLogit);
        const bool is_kept = logits[i] > kLowest && stays(token, logit);
        if (token < count_) scratch_[token] = is_kept ? logit : kLowest;
        if (is_kept) live |= bit_of(batch);
      }
    });
    logits_ = scratch_;
    live_ = live;
  }

  // Quickly drops most of the tokens that are not among the `count` likeliest. Each warp finds a
  // logit that its share of that count reaches, so the lowest of those is reached by enough.
  __device__ __forceinline__ void narrow_to_about(int count) {
    if (count > block_threads()) return;
    float own = kLowest;
    for_each([&](int, float logit) { own = fmaxf(own, logit); });
    uint64_t rank = rank_of(own, lane_index());
    uint64_t reached = 0;
    for (int found = 0; found < count; found += block_threads() / kLanes) {
      reached = over_warp<Largest>(rank);
      if (rank == reached) rank = 0;
    }
    const float bar = -over_block<Largest>(-value_of(reached), shared_.sums);
    if (own < bar) live_ = 0;
    keep([&](int, float logit) { return logit >= bar; });
  }

  [[nodiscard]] __device__ __forceinline__ float weight(float logit) const {
    return expf((logit - peak_) * factor_);
  }

  __device__ __forceinline__ void adjust(const Adjustment* adjustments, int count) {
    if (logits_ != scratch_) keep([](int, float) { return true; });
    __syncthreads();
    for (int i = thread_index(); i < count; i += block_threads()) {
      const Adjustment a = adjustments[i];
      float& logit = scratch_[a.token];
      if (logit > kLowest) logit = adjusted(logit * factor_, a) / factor_;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void keep_near_peak(float reach) {
    peak_ = value_of(best());
    keep([&](int, float logit) { return peak_ - logit <= reach; });
  }

  __device__ __forceinline__ float deviation() {
    peak_ = value_of(best());
    auto counts = [&](float logit) { return logit > kBannedLogit || logit == peak_; };
    const float count = sum([&](float logit) { return counts(logit) ? 1.0F : 0; });
    const float mean = sum([&](float logit) { return counts(logit) ? peak_ - logit : 0; }) / count;
    auto square = [&](float logit) {
      return counts(logit) ? (peak_ - logit - mean) * (peak_ - logit - mean) : 0;
    };
    return sqrtf(sum(square) / count);
  }

  __device__ __forceinline__ void xtc(float threshold) {
    const float bar = weigh() * threshold;
    auto is_top = [&](float logit) { return weight(logit) >= bar && weight(logit) > 0; };
    const uint64_t last = ~largest(
        [&](int token, float logit) { return is_top(logit) ? ~rank_of(logit, token) : 0; });
    keep([&](int token, float logit) { return rank_of(logit, token) <= last; });
  }

  // Finds the bin in which the amounts, from the top, reach `needed`, and what is needed of it.
  // With a `share`, that much of all the amounts is needed.
  __device__ __forceinline__ void find_cut(uint32_t needed, float share) const {
    if (warp_index() == 0) {
      const int from_top = kLanes - 1 - lane_index();
      uint32_t group = 0;
      for (int i = 0; i < kGroupBins; ++i) {  // each lane starts in another bank
        group += shared_.amounts[(from_top * kGroupBins) + ((i + from_top) % kGroupBins)];
      }
      const uint32_t all = over_warp<Sum>(group);
      if (share >= 0) needed = static_cast<uint32_t>(ceil(static_cast<double>(all) * share));
      if (needed == 0) needed = 1;
      const int first = (kLanes - 1 - lane_that_reaches(group, needed)) * kGroupBins;
      const uint32_t* pair = &shared_.amounts[first + (2 * from_top)];
      const int lower = first + (2 * (kLanes - 1 - lane_that_reaches(pair[0] + pair[1], needed)));
      const uint32_t upper = shared_.amounts[lower + 1];
      if (lane_index() == 0) {
        shared_.cut = upper < needed ? lower : lower + 1;
        shared_.needed = upper < needed ? needed - upper : needed;
      }
    }
    __syncthreads();
  }

  // top-k, top-p and typical-p: keeps the fewest tokens, by rank, whose amounts (1 each, or their
  // probabilities) are enough. A radix select finds the last of them, kBinBits at a time.
  __device__ __forceinline__ void keep_first(const SamplerOpView& op) {
    const auto kind = static_cast<SamplerOp::Kind>(op.kind);
    const bool by_count = kind == SamplerOp::Kind::kTopK;
    const bool is_typical = kind == SamplerOp::Kind::kTypical;
    if (by_count) narrow_to_about(op.count);
    const float total = by_count ? 1 : weigh();
    // A surprisal differs from the entropy as the logit differs from the mean logit.
    const float mean =
        is_typical ? sum([&](float logit) { return weight(logit) * (logit - peak_); }) / total : 0;
    auto rank = [&](int token, float logit) {
      return rank_of(is_typical ? -fabsf(logit - peak_ - mean) : logit, token);
    };
    const float unit = kCertain / total;
    uint64_t lowest = 0;
    uint32_t needed = op.count;
    float share = by_count ? -1 : op.value;
    for (int shift = 64 - kBinBits; shift > -kBinBits; shift -= kBinBits, share = -1) {
      for (int bin = thread_index(); bin < kBins; bin += block_threads()) {
        shared_.counts[bin] = shared_.amounts[bin] = 0;
      }
      __syncthreads();
      const uint64_t bins = uint64_t{kBins} >> max(-shift, 0);
      for_each([&](int token, float logit) {
        const uint64_t own = rank(token, logit);
        const uint64_t bin = (own - lowest) >> max(shift, 0);
        if (own < lowest || bin >= bins) return;
        const uint32_t amount = by_count ? 1 : static_cast<uint32_t>((weight(logit) * unit) + 0.5F);
        if (amount == 0) return;
        atomicAdd(&shared_.counts[bin], 1U);
        atomicAdd(&shared_.amounts[bin], amount);
      });
      __syncthreads();
      find_cut(needed, share);
      lowest += static_cast<uint64_t>(shared_.cut) << max(shift, 0);
      needed = shared_.needed;
      const bool is_alone = shared_.counts[shared_.cut] <= 1;
      __syncthreads();
      if (is_alone) break;
    }
    keep([&](int token, float logit) { return rank(token, logit) >= lowest; });
  }

  const float* logits_;
  float* scratch_;
  int count_;
  Shared& shared_;
  uint32_t live_ =
      ~0U;            // a bit for this thread's batches, which is clear if all their tokens are out
  float factor_ = 1;  // of the logits, for the temperature
  float peak_ = 0;
};

// The rank of the token, or 0 if every logit is NaN.
__device__ __forceinline__ uint64_t pick(const SampleArgs& a, const OutputView& output,
                                         Sampler& sampler) {
  if (output.first_word >= 0) sampler.mask(a.words + output.first_word);
  for (int index = 0; index < output.ops; ++index) {
    const SamplerOpView op = a.ops[output.first_op + index];
    if (op.kind == static_cast<int>(SamplerOp::Kind::kTopK) && op.count == 1) {
      return sampler.best();
    }
    sampler.apply(op, a.adjustments);
  }
  return sampler.race(output.key);
}

__device__ __forceinline__ int token_of(uint64_t rank) { return rank == 0 ? 0 : index_of(rank); }

__global__ void __launch_bounds__(kMaxThreads) sample(const __grid_constant__ SampleArgs a) {
  __shared__ Shared shared;
  if (!take_turn(a.count)) return;
  const OutputView& output = a.outputs[block_x()];
  const float* logits = a.logits.floats + offset_of(a.logits, output.row, 0);
  Sampler sampler(logits, a.scratch + offset_of(a.logits, block_x(), 0), width_of(a.logits),
                  shared);
  float log_total = 0;
  auto report = [&](int index, int token) {
    if (thread_index() == 0)
      a.scored[output.first_scored + index] = {token, logits[token] - log_total};
  };
  if (output.logprobs >= 0) {
    log_total = value_of(sampler.best()) + logf(sampler.weigh());
    uint64_t rank = ~uint64_t{0};
    for (int index = 1; index <= output.logprobs; ++index) {
      rank = sampler.best(rank);
      report(index, token_of(rank));
    }
  }
  report(0, output.scored_token >= 0 ? output.scored_token : token_of(pick(a, output, sampler)));
}

}  // namespace

const Kernel<SampleArgs> kSample{address_of(sample)};

}  // namespace bellpull::cuda
