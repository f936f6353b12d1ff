// Owners of the CUDA runtime's objects. Each is made on the calling thread's device.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace bellpull::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

// Errors are dropped here: after a fault every call fails, and the first has been reported.
template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { static_cast<void>(Release(handle)); }
};
template <class Handle, auto Release>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<Release>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owned<uint8_t*, cudaFree>;
using PinnedMemory = Owned<uint8_t*, cudaFreeHost>;

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return Event(event);
}

// The GPU must have passed both events.
inline int64_t ns_between(const Event& start, const Event& end) {
  float ms = 0;
  check(cudaEventElapsedTime(&ms, start.get(), end.get()));
  return static_cast<int64_t>(ms * 1e6);
}

inline std::string mib(size_t bytes) { return std::to_string((bytes + 0xFFFFF) >> 20U) + " MiB"; }

inline DeviceMemory allocate(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t error = cudaMalloc(&memory, bytes);
  if (error == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total));
    throw std::runtime_error("the GPU has " + mib(free) + " free, and " + mib(bytes) +
                             " more are needed; lower --kv-tokens or --window-tokens, or stop "
                             "what else is using it");
  }
  check(error);
  return DeviceMemory(static_cast<uint8_t*>(memory));
}

inline PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t error = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
  if (error == cudaErrorMemoryAllocation) {
    throw std::runtime_error("cannot pin another " + mib(bytes) +
                             " of host memory; free some, or leave --cpu-moe out");
  }
  check(error);
  return PinnedMemory(static_cast<uint8_t*>(memory));
}

}  // namespace bellpull::cuda
