// Makes the mistake that its argument names, for test_shim.py. It prints CUDA's first complaint, or
// else the number that the work came to.
#include <cstdio>
#include <string_view>

#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/runtime.h"

using namespace bellpull::cuda;

namespace {

struct Args {
  int* numbers;  // 64 of them
  int last;
  bool has_barrier;
  unsigned shuffling;
  bool waits_for_previous;
  int pending_copies;
};

// Each thread passes its index to one in the other warp.
__global__ void swap(const Args a) {
  __shared__ int passed[64];
  passed[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (a.has_barrier) __syncthreads();
  int own = passed[63 - threadIdx.x];
  if (threadIdx.x < a.shuffling) own = __shfl_xor_sync(~0U, own, 1);
  a.numbers[threadIdx.x == 63 ? a.last : threadIdx.x] = own;
}

// Each thread copies its number onto itself, by way of shared memory.
__global__ void follow(const Args a) {
  uint4* own = dynamic_shared(64 * sizeof(uint4)) + threadIdx.x;
  if (a.waits_for_previous) wait_for_previous();
  copy_async(own, reinterpret_cast<const uint4*>(a.numbers) + (threadIdx.x / 4), false);
  commit_copies();
  wait_for_copies(a.pending_copies);
  const int number = reinterpret_cast<const int*>(own)[threadIdx.x % 4];
  wait_for_copies(0);
  __syncthreads();
  a.numbers[threadIdx.x] = number;
}

void launch_overlapping(void* arguments, size_t shared_bytes, cudaStream_t stream) {
  const void* kernel = address_of(follow);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 1024));
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization, {1}};
  const cudaLaunchConfig_t config{1, 64, shared_bytes, stream, &overlap, 1};
  check(cudaLaunchKernelExC(&config, kernel, &arguments));
}

int sum_with(std::string_view mistake) {
  constexpr size_t kBytes = 64 * sizeof(int);
  check(cudaSetDevice(mistake == "other device" ? 1 : 0));
  DeviceMemory memory = allocate(kBytes);
  check(cudaSetDevice(0));
  const PinnedMemory pinned = allocate_pinned(kBytes);
  const Stream first = make_stream();
  const Stream second = make_stream();
  const Event event = make_event();
  uint8_t* device = memory.get();
  uint8_t* given = mistake == "host pointer" ? pinned.get() : device;
  Args args{reinterpret_cast<int*>(given + (mistake == "misaligned" ? 2 : 0)),
            mistake == "overrun" ? 64 : 63,
            mistake != "no barrier",
            mistake == "parted" ? 40U : 64,
            mistake != "too early",
            mistake == "copy pending" ? 1 : 0};
  void* arguments = &args;
  if (mistake == "freed") memory.reset();
  const dim3 grid(1, mistake == "large grid" ? 65536 : 1);
  check(cudaLaunchKernel(address_of(swap), grid, 64, &arguments, 0, first.get()));
  launch_overlapping(arguments, mistake == "little shared" ? 512 : 1024, first.get());
  check(cudaEventRecord(event.get(), first.get()));
  if (mistake == "freed" || mistake == "other device") check(cudaEventSynchronize(event.get()));
  if (mistake != "no event") check(cudaStreamWaitEvent(second.get(), event.get(), 0));
  int pageable[64];
  void* to = mistake == "pageable" ? static_cast<void*>(pageable) : pinned.get();
  check(cudaMemcpyAsync(to, device, kBytes, cudaMemcpyDeviceToHost, second.get()));
  if (mistake != "no wait") check(cudaStreamSynchronize(second.get()));
  const auto* numbers =
      reinterpret_cast<const int*>(mistake == "host read" ? device : pinned.get());
  int sum = 0;
  for (int i = 0; i < 64; ++i) sum += numbers[i];
  return sum;
}

}  // namespace

int main(int /*count*/, char** arguments) {
  try {
    std::printf("%d\n", sum_with(arguments[1]));
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
}
