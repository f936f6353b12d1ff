#pragma once

namespace bellpull {

inline constexpr int kPageTokens = 16;

}  // namespace bellpull
