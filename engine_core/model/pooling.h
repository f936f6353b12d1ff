#pragma once

#include "model/backend.h"

namespace bellpull {

// Makes a row of `out` for each of the window's outputs, from the rows of its span up to its own.
void pool(Backend& backend, const Window& window, Pooling pooling, const RowBuffer& in, int width,
          RowBuffer& out);

}  // namespace bellpull
