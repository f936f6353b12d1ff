// The number formats of model files, read into one form from which any tile can be written.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "model/spec.h"

namespace bellpull::cpu {

inline float to_float(float value) { return value; }
inline float to_float(Brain value) { return std::bit_cast<float>(uint32_t{value.bits} << 16U); }
inline float to_float(Half value) {
  const uint32_t bits = value.bits;
  return std::bit_cast<float>(((bits & 0x8000U) << 16U) | ((bits & 0x7FFFU) << 13U)) * 0x1p112F;
}

// 32 columns of one row, in the terms of layout.h.
struct Run {
  std::array<uint8_t, kTile> codes;
  std::array<Half, 2> factors;  // the scale, or a header's factors for the scale and the minimum
  std::array<uint8_t, 2> steps;
};

Layout layout_for(TensorType type);
// Throws unless the columns are whole blocks of the type.
size_t row_bytes(TensorType type, int columns);
// Reads a row of the source into `columns / 32` runs of its `held_as` type, which must be coded.
void read_runs(const TensorSource& source, const uint8_t* row, Run* runs);

}  // namespace bellpull::cpu
