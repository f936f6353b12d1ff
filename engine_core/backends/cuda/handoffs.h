#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

// Rows on the sender's GPU. It owns all that it needs, because a window may outlive the stage that
// sent it.
class DeviceHandoff final : public Handoff {
 public:
  explicit DeviceHandoff(int sender) : device(sender) {}

  [[nodiscard]] size_t size() const override { return count; }

  // Changes the calling thread's current device.
  std::span<const float> floats() override {
    check(cudaSetDevice(device));
    if (pinned_bytes_ < buffer.bytes) {
      pinned_ = allocate_pinned(buffer.bytes);
      pinned_bytes_ = buffer.bytes;
    }
    check(cudaStreamWaitEvent(stream_.get(), written.get(), 0));
    check(cudaMemcpyAsync(pinned_.get(), buffer.memory.get(), count * sizeof(float),
                          cudaMemcpyDeviceToHost, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
    return {reinterpret_cast<const float*>(pinned_.get()), count};
  }

  int device;
  Buffer buffer;
  size_t count = 0;
  Event written = make_event();

 private:
  PinnedMemory pinned_;
  size_t pinned_bytes_ = 0;
  Stream stream_ = make_stream();  // the sender's own may be busy with the next window
};

// One stage's end of its hand-offs. Between GPUs that can reach each other they are peer copies,
// and otherwise they pass through pinned memory.
class Handoffs {
 public:
  Handoffs(int device, Queue& queue) : device_(device), queue_(queue) {}

  std::shared_ptr<Handoff> send(const DeviceRows& rows) {
    queue_.wait();
    auto found =
        std::find_if(sent_.begin(), sent_.end(), [](auto& h) { return h.use_count() == 1; });
    if (found == sent_.end()) found = sent_.insert(found, std::make_shared<DeviceHandoff>(device_));
    DeviceHandoff& handoff = **found;
    handoff.count = rows.size();
    // The copy runs while the doorbell rings.
    check(cudaMemcpyAsync(queue_.reserve<float>(handoff.buffer, rows.size()), rows.view().floats,
                          rows.size() * sizeof(float), cudaMemcpyDeviceToDevice, queue_.stream()));
    check(cudaEventRecord(handoff.written.get(), queue_.stream()));
    return *found;
  }

  void receive(const std::shared_ptr<Handoff>& handoff, DeviceRows& to) {
    auto* sent = dynamic_cast<DeviceHandoff*>(handoff.get());
    if (sent == nullptr || !reaches(*sent)) {
      const std::span<const float> floats = handoff->floats();
      check(cudaSetDevice(device_));
      const int count = static_cast<int>(floats.size()) / to.width();
      move_rows(queue_, queue_.stage(floats), nullptr, count, to.resize(queue_, count));
      return;
    }
    const int count = static_cast<int>(sent->count) / to.width();
    const RowsView& view = to.resize(queue_, count);
    if (received_.empty()) check(cudaEventRecord(started_.get(), queue_.stream()));
    received_.push_back(handoff);
    check(cudaStreamWaitEvent(queue_.stream(), sent->written.get(), 0));
    check(cudaMemcpyPeerAsync(view.floats, device_, sent->buffer.memory.get(), sent->device,
                              sent->count * sizeof(float), queue_.stream()));
    check(cudaEventRecord(arrived_.get(), queue_.stream()));
    // Moving the rows onto themselves fills in their halves.
    move_rows(queue_, view.floats, nullptr, count, view);
  }

  // Lets go of what was received, once the window has run. Returns how long its copies took, by
  // the GPU's clock.
  int64_t finish() {
    if (received_.empty()) return 0;
    received_.clear();
    return ns_between(started_, arrived_);
  }

 private:
  bool reaches(DeviceHandoff& sent) {
    const int peer = sent.device;
    const auto [found, is_new] = peers_.try_emplace(peer, true);
    if (!is_new || peer == device_) return found->second;
    int can = 0;
    check(cudaDeviceCanAccessPeer(&can, device_, peer));
    // Enabling fails if another stage has already done it, and the copy is right either way.
    if (can != 0 && cudaDeviceEnablePeerAccess(peer, 0) != cudaSuccess) cudaGetLastError();
    return found->second = can != 0 && arrives_whole(sent);
  }

  // Behind some IOMMUs and PCIe bridges, the driver offers peer access and the copies are lost.
  bool arrives_whole(DeviceHandoff& sent) {
    const std::span<const float> expected = sent.floats();
    check(cudaSetDevice(device_));
    const size_t bytes = expected.size_bytes();
    const DeviceMemory copy = queue_.zeroed(bytes);
    const PinnedMemory found = allocate_pinned(bytes);
    check(cudaMemcpyPeerAsync(copy.get(), device_, sent.buffer.memory.get(), sent.device, bytes,
                              queue_.stream()));
    check(cudaMemcpyAsync(found.get(), copy.get(), bytes, cudaMemcpyDeviceToHost, queue_.stream()));
    check(cudaStreamSynchronize(queue_.stream()));
    return std::memcmp(found.get(), expected.data(), bytes) == 0;
  }

  int device_;
  Queue& queue_;
  std::vector<std::shared_ptr<DeviceHandoff>> sent_;  // each is free when nobody else holds it
  std::vector<std::shared_ptr<Handoff>> received_;
  std::map<int, bool> peers_;
  Event started_ = make_event();
  Event arrived_ = make_event();
};

}  // namespace bellpull::cuda
