#pragma once

#include <functional>
#include <memory>

#include "bindings/bindings.h"
#include "model/backend.h"

namespace bellpull {

// A back end is made on its stage's thread.
struct BackendMaker {
  std::function<std::unique_ptr<Backend>()> make;
};

void bind_devices(nb::module_& m);

}  // namespace bellpull
