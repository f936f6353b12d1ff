#pragma once

#include <span>
#include <vector>

namespace bellpull {

// One register's rows, between two stages. They may still be on the sender's device.
class Handoff {
 public:
  Handoff() = default;
  Handoff(const Handoff&) = delete;
  Handoff& operator=(const Handoff&) = delete;
  virtual ~Handoff() = default;

  // Waits until they are in host memory.
  virtual std::span<const float> floats() = 0;
};

struct HostHandoff final : Handoff {
  std::span<const float> floats() override { return values; }

  std::vector<float> values;
};

}  // namespace bellpull
