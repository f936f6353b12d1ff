#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "model/window.h"

namespace bellpull::cpu {

// Draws tokens, one at a time. Each thread has its own.
//
// The order is bias, penalties, temperature, top-k, top-p, min-p. Log-probabilities are the
// model's own, from before all of those. Ties go to the lower token id.
class Sampler {
 public:
  void draw(const Kernels& kernels, std::span<const float> logits, Draw& draw);

  struct Candidate {
    float weight;
    int token;
  };

 private:
  void adjust(const Draw& draw);
  void keep_best(const Kernels& kernels, int count);
  // These two leave weights relative to the heaviest in `kept_`, and return the total weight.
  double weigh_best(const Kernels& kernels, int count, float factor);
  double weigh_all(const Kernels& kernels, const Sampling& s, float factor);
  void keep_nucleus(double mass, float floor);
  int sample(const Kernels& kernels, const Draw& draw);

  int count_ = 0;  // padded to whole tiles
  Scratch<float> logits_, weights_;
  std::vector<Candidate> kept_;
};

}  // namespace bellpull::cpu
