#pragma once

#include <array>
#include <cstdint>

#include "model/window.h"

namespace bellpull {

// What a window must keep to, so that no stage reads or writes outside its memory.
struct WindowLimits {
  std::array<int, kPools> pool_sizes{};  // by Pool; 0 for one that the model does not use
  int input_vocabulary = 0;
  int output_vocabulary = 0;
  int sliding_window = 0;     // the widest of any layer
  bool returns_rows = false;  // these two are as in ModelSpec
  bool is_encoder = false;
  bool reads_history = false;  // whether a layer needs the tokens before its rows
};

// The work of one stage. It is made, used and destroyed on that stage's own thread.
class Stage {
 public:
  virtual ~Stage() = default;

  [[nodiscard]] virtual WindowLimits limits() const = 0;
  // Takes over the activations that the stage before left in the window.
  virtual void receive(Window& window) = 0;
  virtual void run(Window& window) = 0;
  // Processor time used so far, per thread.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
};

}  // namespace bellpull
