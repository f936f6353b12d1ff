#include "backends/cuda/queue.h"

#include <bit>
#include <utility>

#include "backends/cuda/slabs.h"

namespace bellpull::cuda {
namespace {

constexpr size_t kChunkBytes = 1U << 20U;

}  // namespace

Queue::Place Queue::Mirror::take(size_t bytes) {
  // Rounded up, so that a growing list seldom moves those after it, whose addresses are in graphs.
  bytes = std::bit_ceil(std::max(bytes, kAlignment));
  auto chunk = std::find_if(chunks_.begin(), chunks_.end(),
                            [&](const Chunk& c) { return c.taken + bytes <= c.bytes; });
  if (chunk == chunks_.end()) {
    const size_t size = std::max(bytes, kChunkBytes);
    chunk = chunks_.insert(chunk, {allocate_pinned(size), allocate(size), size});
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

void Queue::wait() {
  if (launches_.empty()) return;
  const Launches launches = std::exchange(launches_, {});
  check(cudaEventRecord(started_.get(), stream()));
  inputs_.send(cudaMemcpyHostToDevice, stream());
  if (std::exchange(repeats_, false)) {
    graphs_.run(launches, stream());
  } else {
    run(launches, stream());
  }
  outputs_.send(cudaMemcpyDeviceToHost, stream());
  check(cudaEventRecord(ended_.get(), stream()));
  check(cudaStreamSynchronize(stream()));
  busy_ns_ += ns_between(started_, ended_);
  outgrown_.clear();
}

void Queue::end_window() {
  wait();
  inputs_.clear();
  outputs_.clear();
}

}  // namespace bellpull::cuda
