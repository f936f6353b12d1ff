#pragma once

#include <span>
#include <vector>

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

class Sampler {
 public:
  explicit Sampler(Queue& queue) : queue_(queue) {}

  // As Backend::sample. Only tokens and log-probabilities come back, unless the logits are wanted.
  void draw(const DeviceRows& logits, std::span<const int> rows, std::span<Draw> draws,
            bool keep_logits);

 private:
  void draw_batch(const DeviceRows& logits, std::span<const int> rows, std::span<Draw> draws);

  Queue& queue_;
  Buffer scratch_;
};

}  // namespace bellpull::cuda
