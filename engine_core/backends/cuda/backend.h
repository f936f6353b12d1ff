#pragma once

#include <memory>

#include "backends/cuda/library.h"

namespace bellpull::cuda {

// The calling thread is the one that must use it.
std::unique_ptr<Backend> make_backend(const Settings& settings);

}  // namespace bellpull::cuda
