#pragma once

#include "backends/cuda/layout.h"
#include "formats/row_reader.h"

namespace bellpull::cuda {

// The view of the source once it is repacked, but without its addresses.
MatrixView view_of(const TensorSource& source);
// What one tile takes, whatever the matrix.
int tile_bytes_of(TensorType held_as);

// Writes strips [first, end) as layout.h describes them.
void repack(const TensorSource& source, const formats::RowReader& reader, int first, int end,
            uint8_t* to);

}  // namespace bellpull::cuda
