#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "backends/cuda/runtime.h"

namespace bellpull::cuda {

struct Launch {
  const void* kernel;
  dim3 grid;
  int threads;
  int shared_bytes;
  uint16_t argument_bytes;
  uint16_t overlaps;  // whether it may start before the previous one ends
};

// Launches, each followed by its arguments. Two lists that have the same bytes do the same.
using Launches = std::string;

void note(Launches& launches, const Launch& launch, const void* arguments);
void run(const Launches& launches, cudaStream_t stream);

// Runs lists of launches. A list that has been seen before is replayed as a CUDA graph.
class Graphs {
 public:
  void run(const Launches& launches, cudaStream_t stream);

 private:
  struct Known {
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
    int64_t last_run = 0;
  };

  std::unordered_map<Launches, Known> known_;
  int64_t runs_ = 0;
};

}  // namespace bellpull::cuda
