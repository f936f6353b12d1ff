#pragma once

#include <span>
#include <utility>
#include <vector>

namespace bellpull {

// One register's rows, between two stages. They may still be on the sender's device.
class Handoff {
 public:
  virtual ~Handoff() = default;

  [[nodiscard]] virtual size_t size() const = 0;  // in floats
  // Waits until they are in host memory.
  virtual std::span<const float> floats() = 0;
};

struct HostHandoff final : Handoff {
  explicit HostHandoff(std::vector<float> rows) : values(std::move(rows)) {}
  [[nodiscard]] size_t size() const override { return values.size(); }
  std::span<const float> floats() override { return values; }

  std::vector<float> values;
};

}  // namespace bellpull
