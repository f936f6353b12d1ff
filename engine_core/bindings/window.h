// Converts between the msgspec structs of schemas/bellpull_schemas/window.py and the core's own.
#pragma once

#include <memory>

#include "bindings/bindings.h"
#include "model/masks.h"
#include "model/window.h"

namespace bellpull {

// A value of the wrong type raises TypeError. A number that is out of range fails its window.
class WindowConverter {
 public:
  WindowPtr read_window(nb::handle from);
  static Masks read_masks(nb::handle from);
  [[nodiscard]] nb::object write_result(const Window& window) const;

 private:
  NewSequence read_sequence(nb::handle from, const NewSequence* before);
  std::shared_ptr<const Sampling> read_sampling(nb::handle from);
  [[nodiscard]] nb::object write_logprob(const Output& output) const;
  [[nodiscard]] nb::object write_timing(const StageTiming& timing) const;

  nb::module_ contract_ = nb::module_::import_("bellpull_schemas.window");
  nb::module_ messages_ = nb::module_::import_("bellpull_schemas.messages");
  // DRY's breakers may be large, and the replies to one request all have the same list.
  nb::object last_breakers_list_;
  std::shared_ptr<const DryBreakers> last_breakers_;
};

}  // namespace bellpull
