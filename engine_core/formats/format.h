// What each tensor type is made of, for any back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/quant_scheme.h"
#include "model/tensor.h"

namespace bellpull::formats {

// Reads one block of a file. `grid` is the codebook's.
using ReadBlock = void(const uint8_t* __restrict block, const uint8_t* __restrict grid,
                       Run* __restrict runs);

struct Format {
  TensorType type;
  const char* name;
  int block_columns;
  size_t block_bytes;
  QuantScheme scheme{};
  ReadBlock* read = nullptr;
  size_t grid_bytes = 0;
  float unit = 1;  // multiplies the scales; kept apart since a Half factor would lose bits
};

std::span<const Format> all_formats();
const Format& format_of(TensorType type);

// Throws unless the columns are whole blocks of the type.
size_t row_bytes(TensorType type, int columns);

// Reads a source's row into `columns / 32` runs of its `held_as` type, which must be quantized.
void read_runs(const TensorSource& source, const uint8_t* row, Run* runs);

// weight = (its code less the zero, or its level) * scale_of - minimum_of
float scale_of(const Format& format, const Run& run, int part);
float minimum_of(const Format& format, const Run& run, int part);

}  // namespace bellpull::formats
