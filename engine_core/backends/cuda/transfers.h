#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/queue.h"
#include "model/backend.h"

namespace bellpull::cuda {

// Moves pages and states between the GPU and the host, one at a time, through pinned memory.
class Transfers {
 public:
  explicit Transfers(Queue& queue) : queue_(queue) {}

  Bytes read(const Extents& from) {
    const std::span<uint8_t> host = pinned(bytes_in(from));
    copy(host.data(), from, cudaMemcpyDeviceToHost);
    return {host.begin(), host.end()};
  }

  void write(std::span<const uint8_t> from, const Extents& to) {
    const std::span<uint8_t> host = pinned(from.size());
    std::ranges::copy(from, host.begin());
    copy(host.data(), to, cudaMemcpyHostToDevice);
  }

 private:
  std::span<uint8_t> pinned(size_t bytes) {
    if (pinned_bytes_ < bytes) {
      pinned_ = allocate_pinned(bytes);
      pinned_bytes_ = bytes;
    }
    return {pinned_.get(), bytes};
  }

  void copy(uint8_t* host, const Extents& extents, cudaMemcpyKind direction) {
    queue_.wait();  // the window's copies of pages come first
    const bool is_read = direction == cudaMemcpyDeviceToHost;
    for (const std::span<uint8_t> device : extents) {
      check(cudaMemcpyAsync(is_read ? host : device.data(), is_read ? device.data() : host,
                            device.size(), direction, queue_.stream()));
      host += device.size();
    }
    check(cudaStreamSynchronize(queue_.stream()));
  }

  Queue& queue_;
  PinnedMemory pinned_;
  size_t pinned_bytes_ = 0;
};

}  // namespace bellpull::cuda
