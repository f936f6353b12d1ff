// What the shim's own files share.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/kernels/ptx.cuh"

namespace shim {

struct Device {
  size_t total_bytes = 0;
  int capability = 0;
  size_t used_bytes = 0;
  std::string fault;  // as on a GPU, every later call fails with it
  std::map<const void*, size_t> allowed_shared_bytes;  // by kernel

  [[nodiscard]] size_t most_shared_bytes() const {
    if (capability == 90 || capability == 100) return 227U << 10U;
    return (capability == 80 ? 163U : capability == 75 ? 64U : 99U) << 10U;
  }
};

struct Counts {
  long launches = 0, graphs = 0, replays = 0, waits = 0, peer_copies = 0, pinned_bytes = 0;
  long copies = 0, kernels = 0;  // kernels are those that ran, in graphs too
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<Device> devices;
  int configurations = 0;
  bool has_peer_access = true;
  bool loses_peer_copies = false;
  long fault_at_replay = -1;
  int multiprocessors = 0;
  std::mt19937 random;
  Counts counts;
};
Machine& machine();

struct Refusal {
  std::string why;
  cudaError_t code = cudaErrorInvalidValue;
};

inline void require(bool holds, const char* why) {
  if (!holds) throw Refusal{why};
}

cudaError_t report(const Refusal& refusal);

// Runs the body of an API call.
template <class Body>
cudaError_t call(const Body& body) {
  const std::scoped_lock lock(machine().mutex);
  try {
    body();
    return cudaSuccess;
  } catch (const Refusal& refusal) {
    return report(refusal);
  }
}

// The calling thread's device. There is no default, and a faulted one is refused.
int current_device();
void require_sound(int device);

inline constexpr int kPinned = -1;
// Whether one live allocation of that device, or of pinned memory, has all of these bytes.
bool holds(int device, const void* start, size_t bytes);
// From a kernel's thread: checks a load of 16-byte pieces that the shim makes for it.
void check_load(const void* from, size_t bytes);

struct Launch {
  const Kernel* kernel;
  dim3 grid;
  unsigned threads;
  std::vector<std::byte> arguments;
  size_t shared_bytes;
  bool overlaps = false;  // whether it may start before the previous kernel has ended
};
void run(const Launch& launch, int device);

// The stacks of a kernel's threads, and the device that it runs on.
extern std::span<char> stacks;
extern int running_device;
// Kernels that may overlap one another have the same number.
extern uint32_t running_chain;
// Whether the running thread may be ahead of the previous kernel.
bool is_early();
// The running warp's `mma`. For several octets, the second operand is in shared memory.
void multiply(float (*sums)[4], int octets, uint4 a, uint2 b, const uint4* shared_b, int line);
// For a new block, which has so many bytes of it.
void clear_dynamic_shared(size_t bytes);
// For a thread that ends.
void require_nothing_pending();
// From a kernel's thread: ends the launch.
[[noreturn]] void trap(const char* why);

}  // namespace shim
