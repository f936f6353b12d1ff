// The CUDA back end is a library of its own, which is opened only where a GPU may be used. This is
// all that the rest of the core knows of it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/strip_device.h"
#include "model/expert_backend.h"

namespace bellpull::cuda {

struct Gpu {
  std::string name;
  int capability;  // 75 for 7.5
  int multiprocessors;
  size_t total_bytes;
};

struct ExpertOptions {
  // The CPU's side of an expert cache, whose kernels this library does not have.
  std::function<std::unique_ptr<CachedRouter>(cpu::StripDevice& device,
                                              std::span<const MoESpec> layers,
                                              const ExpertFiles& files, int slots)>
      make_host_router;
};

// Its functions throw, with the reason, where CUDA or a GPU cannot be used.
struct Library {
  std::vector<Gpu> (*gpus)();
  // Once this is called, the process holds some of that GPU's memory.
  size_t (*free_bytes)(int device);
  size_t (*matrix_bytes)(TensorType held_as, int rows, int columns);
  std::unique_ptr<Backend> (*make_backend)(int device, int threads, const ExpertOptions& options);
};

// Library::make_backend. Only the calling thread may use the result. `threads` repack weights.
std::unique_ptr<Backend> make_backend(int device, int threads, const ExpertOptions& options);

}  // namespace bellpull::cuda

extern "C" [[gnu::visibility("default")]] const bellpull::cuda::Library bellpull_cuda;
