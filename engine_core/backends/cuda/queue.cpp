#include "backends/cuda/queue.h"

#include <array>
#include <bit>
#include <utility>

#include "backends/cuda/slabs.h"

namespace bellpull::cuda {
namespace {

constexpr size_t kChunkBytes = 1U << 20U;
// So many launches are submitted at once, and keep the GPU busy while the others are noted.
constexpr int kHeadStart = 32;

cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

Hardware hardware_of(int device) {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, device));
  // These depend on what the kernels were compiled for, which may be older than the GPU.
  int most_tiled_rows = 0;
  for (const TiledMatmul& tiled : kTiledMatmuls) {
    if (attributes_of(tiled.kernel.address).maxThreadsPerBlock >= kThreads)
      most_tiled_rows = tiled.rows;
  }
  return {gpu.multiProcessorCount, static_cast<int>(gpu.sharedMemPerBlockOptin), most_tiled_rows,
          attributes_of(kMatmul.address).ptxVersion >= 90};
}

}  // namespace

Queue::Queue(int device) : hardware_(hardware_of(device)) {}

void Queue::add(Launch launch, const void* arguments) {
  if (launch.shared_bytes > 0 && allowed_.insert(launch.kernel).second) {
    // All of it, since the limit is shared with any other stage on this GPU.
    const auto fixed = static_cast<int>(attributes_of(launch.kernel).sharedSizeBytes);
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               hardware_.shared_bytes - fixed));
  }
  launch.overlaps = hardware_.overlaps && !launches_.empty() ? 1 : 0;
  note(launches_, launch, arguments);
  last_kernel_ = launch.kernel;
  if (++noted_ == kHeadStart) submit(true);
}

Queue::Place Queue::Mirror::take(size_t count, size_t size) {
  // Rounded up, so that a growing list seldom moves those after it, whose addresses are in graphs.
  const size_t bytes = round_up(std::bit_ceil(count) * size, kAlignment);
  auto chunk = std::find_if(chunks_.begin(), chunks_.end(),
                            [&](const Chunk& c) { return c.taken + bytes <= c.bytes; });
  if (chunk == chunks_.end()) {
    const size_t room = std::max(bytes, kChunkBytes);
    chunk = chunks_.insert(chunk, {allocate_pinned(room), allocate(room), room});
  }
  const size_t at = std::exchange(chunk->taken, chunk->taken + bytes);
  return {chunk->host.get() + at, chunk->device.get() + at};
}

void Queue::Mirror::send(cudaMemcpyKind direction, cudaStream_t stream) {
  for (Chunk& chunk : chunks_) {
    if (chunk.sent == chunk.taken) continue;
    uint8_t* to = chunk.device.get() + chunk.sent;
    uint8_t* from = chunk.host.get() + chunk.sent;
    if (direction == cudaMemcpyDeviceToHost) std::swap(to, from);
    check(cudaMemcpyAsync(to, from, chunk.taken - chunk.sent, direction, stream));
    chunk.sent = chunk.taken;
  }
}

void Queue::Mirror::clear() {
  for (Chunk& chunk : chunks_) chunk.taken = chunk.sent = 0;
}

const int* Queue::stage_count(int count) {
  const int*& staged = counts_[count];
  if (staged == nullptr) staged = stage(std::array{count});
  return staged;
}

void Queue::grow(Buffer& buffer, size_t bytes) {
  bytes = round_up(bytes, std::max(kAlignment, std::bit_floor(bytes) / 2));
  outgrown_.push_back(std::exchange(buffer.memory, zeroed(bytes)));
  buffer.bytes = bytes;
}

DeviceMemory Queue::zeroed(size_t bytes) const {
  DeviceMemory memory = allocate(bytes);
  check(cudaMemsetAsync(memory.get(), 0, bytes, stream()));
  return memory;
}

void Queue::copy(const void* from, void* to, size_t bytes) {
  const size_t pieces = (bytes + 15) / 16;
  launch(kCopy, (pieces + kThreads - 1) / kThreads, kThreads, {from, to, pieces});
}

void Queue::submit(bool is_first) {
  if (launches_.empty()) return;
  const Launches launches = std::exchange(launches_, {});
  if (is_first) check(cudaEventRecord(started_.get(), stream()));
  inputs_.send(cudaMemcpyHostToDevice, stream());
  if (repeats_) {
    graphs_.run(launches, stream());
  } else {
    run(launches, stream());
  }
}

void Queue::wait() {
  if (noted_ == 0) return;
  submit(std::exchange(noted_, 0) < kHeadStart);
  repeats_ = false;
  outputs_.send(cudaMemcpyDeviceToHost, stream());
  check(cudaEventRecord(ended_.get(), stream()));
  check(cudaStreamSynchronize(stream()));
  busy_ns_ += ns_between(started_, ended_);
  outgrown_.clear();
}

void Queue::end_window() {
  wait();
  counts_.clear();
  inputs_.clear();
  outputs_.clear();
}

}  // namespace bellpull::cuda
