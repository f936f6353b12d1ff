#pragma once

#include <cstdint>

#include "model/window.h"

namespace bellpull {

// The work of one stage. It is made, used and destroyed on that stage's own thread.
class Stage {
 public:
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  // Takes over the activations that the stage before left in the window.
  virtual void receive(Window& window) = 0;
  virtual void run(Window& window) = 0;
  // Processor time used so far, per thread.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
};

}  // namespace bellpull
