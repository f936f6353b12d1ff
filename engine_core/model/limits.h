#pragma once

#include "model/spec.h"
#include "model/window.h"

namespace bellpull {

// What a window must keep to, so that no stage reads or writes outside its memory.
class Limits {
 public:
  Limits(const ModelSpec& spec, const Pools& pools);

  // Throws if it does not.
  void check(const Window& window) const;

 private:
  void check(const Span& span) const;
  void check_draws(const Window& window) const;

  Pools pools_;
  int tokens_;  // the rows of the smallest embedding
  int logits_;
  int window_ = 0;  // of the sliding layers
  bool is_recurrent_ = false;
};

}  // namespace bellpull
