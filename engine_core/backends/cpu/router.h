#pragma once

#include <memory>
#include <span>

#include "backends/cpu/products.h"

namespace bellpull::cpu {

std::unique_ptr<Router> make_router(Team& team, Products& products,
                                    std::span<const MixtureSpec> layers);

}  // namespace bellpull::cpu
