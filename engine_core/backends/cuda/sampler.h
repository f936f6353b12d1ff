#pragma once

#include <span>
#include <vector>

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

class Sampler {
 public:
  explicit Sampler(Queue& queue) : queue_(queue) {}

  // As Backend::sample. Only tokens and log-probabilities come back, unless the logits are wanted.
  void run(const DeviceRows& logits, std::span<const int> rows, std::span<Output> outputs,
           bool keep_logits);

 private:
  void run_batch(const DeviceRows& logits, std::span<const int> rows, std::span<Output> outputs);

  Queue& queue_;
  Buffer scratch_;
};

}  // namespace bellpull::cuda
