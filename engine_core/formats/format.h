// What each tensor type is made of, for any back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/quant_scheme.h"
#include "model/tensor.h"

namespace bellpull::formats {

struct Format {
  TensorType type;
  const char* name;
  int block_columns;
  size_t block_bytes;
  QuantScheme scheme{};
  // Where a block's head and its body begin (see block_fields.h). One of the two is 0.
  int head = 0;
  int body = 0;
  size_t grid_bytes = 0;
  float unit = 1;  // multiplies the scales; kept apart since a Half factor would lose bits

  [[nodiscard]] constexpr int runs() const { return block_columns / kRunColumns; }
  [[nodiscard]] constexpr int body_words() const {
    return (body == 0 ? head : static_cast<int>(block_bytes) - body) / 4;
  }
  // Under 4 bits a weight, only the file's own encoding is as small as the file.
  [[nodiscard]] constexpr bool is_compact() const {
    return 2 * block_bytes < static_cast<size_t>(block_columns);
  }
};

std::span<const Format> all_formats();
const Format& format_of(TensorType type);

// Throws unless the columns are whole blocks of the type.
size_t row_bytes(TensorType type, int columns);

// Rounds a source's row of floats to blocks of its `held_as` type.
void quantize_row(const TensorSource& source, const uint8_t* row, uint8_t* to);

// Reads a source's row into `columns / 32` runs of its `held_as` type, which must be quantized.
void read_runs(const TensorSource& source, const uint8_t* row, Run* runs);

// weight = (its code less the zero, or its level) * scale_of - minimum_of
float scale_of(const Format& format, const Run& run, int part);
float minimum_of(const Format& format, const Run& run, int part);

}  // namespace bellpull::formats
