#pragma once

#include <memory>
#include <span>

#include "backends/cpu/matmul.h"

namespace bellpull::cpu {

std::unique_ptr<Router> make_router(ThreadPool& thread_pool, MatmulRunner& matmul,
                                    std::span<const MoESpec> layers);

}  // namespace bellpull::cpu
