#pragma once

#include <stdexcept>

namespace bellpull {

inline void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

}  // namespace bellpull
