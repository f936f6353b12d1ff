#pragma once

#include <map>
#include <memory>
#include <vector>

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

class DeviceHandoff;

// One stage's end of its hand-offs. Between GPUs that can reach each other they are peer copies,
// and otherwise they pass through pinned memory.
class Handoffs {
 public:
  Handoffs(int device, Queue& queue) : device_(device), queue_(queue) {}

  std::shared_ptr<Handoff> send(const DeviceRows& rows);
  void receive(const std::shared_ptr<Handoff>& handoff, DeviceRows& to);
  // Lets go of what was received, once the window has run. Returns how long its copies took, by
  // the GPU's clock.
  int64_t finish();

 private:
  bool reaches(DeviceHandoff& sent);
  bool arrives_whole(DeviceHandoff& sent);

  int device_;
  Queue& queue_;
  std::vector<std::shared_ptr<DeviceHandoff>> sent_;  // each is free when nobody else holds it
  std::vector<std::shared_ptr<Handoff>> received_;
  std::map<int, bool> peers_;
  Event started_ = make_event();
  Event arrived_ = make_event();
};

}  // namespace bellpull::cuda
