#pragma once

#include <memory>
#include <span>

#include "backends/cuda/queue.h"
#include "model/backend.h"

namespace bellpull::cuda {

std::unique_ptr<Router> make_router(Queue& queue, std::span<const MoESpec> layers);

}  // namespace bellpull::cuda
