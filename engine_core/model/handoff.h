#pragma once

#include <span>
#include <utility>
#include <vector>

namespace bellpull {

// One register's rows, between two stages. They may still be on the sender's device.
class Handoff {
 public:
  virtual ~Handoff() = default;

  // Waits until they are in host memory.
  virtual std::span<const float> floats() = 0;
};

struct HostHandoff final : Handoff {
  explicit HostHandoff(std::vector<float> rows) : values(std::move(rows)) {}
  std::span<const float> floats() override { return values; }

  std::vector<float> values;
};

}  // namespace bellpull
