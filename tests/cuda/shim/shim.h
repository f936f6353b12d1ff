// What the shim's own files share.
#pragma once

#include <cuda_runtime.h>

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
};

struct Counts {
  long launches = 0, graphs = 0, replays = 0, waits = 0, peer_copies = 0, pinned_bytes = 0;
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<Device> devices;
  int configurations = 0;
  bool has_peer_access = true;
  bool loses_peer_copies = false;
  long fault_at_replay = -1;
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

struct Launch {
  const Kernel* kernel;
  dim3 grid;
  unsigned threads;
  std::vector<std::byte> arguments;
};
void run(const Launch& launch, int device);

// The stacks of a kernel's threads, and the device that it runs on.
extern std::span<char> stacks;
extern int running_device;
// From a kernel's thread: ends the launch.
[[noreturn]] void trap(const char* why);

}  // namespace shim
