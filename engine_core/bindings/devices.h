#pragma once

#include <functional>
#include <memory>

#include "bindings/bindings.h"
#include "model/backend.h"

namespace bellpull {

// A back end is made later, on the thread of the stage that will use it.
struct BackendMaker {
  std::function<std::unique_ptr<Backend>()> make;
};

void bind_devices(nb::module_& m);

}  // namespace bellpull
