#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "model/window.h"

namespace bellpull::cpu {

// Samples tokens, one at a time. Each thread has its own.
//
// It works on the whole row of logits, with vector kernels, until an op drops tokens. From then on
// it works on the candidates, a list of those that are left. Log-probabilities are the model's own,
// from before the mask and all ops.
class Sampler {
 public:
  void run(const Kernels& kernels, std::span<const float> logits, Output& output);

  struct Candidate {
    float logit;
    int token;
    float weight = 0;   // its probability, times some constant
    uint32_t rank = 0;  // the lowest are kept first
  };

 private:
  int sample(const Output& output);
  void mask(std::span<const uint32_t> allowed);
  void adjust(std::span<const Adjustment> adjustments);
  void top_k(int count);
  void top_p(float share, float floor);
  void min_p(float floor);
  void typical_p(float share);
  void top_n_sigma(float sigmas);
  void xtc(float threshold);
  void keep_lowest_ranks(double mass);
  int pick(uint64_t key);

  double weigh_row();
  void keep_heavier(float lightest);
  double weigh_candidates();

  const Kernels* kernels_ = nullptr;
  int count_ = 0;    // padded to whole tiles
  float scale_ = 1;  // 1 / temperature, by which the logits are yet to be multiplied
  bool has_candidates_ = false;
  bool is_weighed_ = false;  // whether the weights are those of the logits as they are now
  Scratch<float> logits_, weights_;
  std::vector<Candidate> candidates_;
};

}  // namespace bellpull::cpu
