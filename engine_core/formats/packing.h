// How a matrix lies in an FP8, AWQ or GPTQ folder:  weight = (code - zero) * scale
//
// Codes, zeros and scales are tensors of their own, and each format has its own order for them. In
// all of them, an element's position is a term for its row plus a term for its column.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "formats/file.h"

namespace bellpull::formats {

// U4 and U8 stand for signed integers: they count from -8 and from -128.
enum class Element : uint8_t { U4, U8, I8, F8_E4M3, F8_E5M2, F8_E8M0, F16, BF16, F32 };

// The term for a row or a column of the matrix, in elements.
struct Axis {
  int64_t stride = 1;        // from one word to the next
  int block = 1;             // how many rows or columns share an element
  int per_word = 1;          // how many neighbours are packed side by side
  bool interleaved = false;  // AWQ orders a word's eight as 0, 2, 4, 6, 1, 3, 5, 7
};

struct PackedPart {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  Element element = Element::F32;
  Axis rows, columns;
  // GPTQ's first format takes 1 from each zero, by a subtraction from the whole 32-bit word.
  uint32_t added_to_words = 0;
};

// GPTQ's g_idx: an int32 for each column, which stands in for it in the scales and the zeros.
struct ColumnGroups {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  int count = 0;  // of groups
};

struct Selection {
  int64_t first = 0;
  int64_t step = 1;
};

struct Packing {
  PackedPart codes, scales;
  std::optional<PackedPart> zeros;
  std::optional<ColumnGroups> groups;
  // Those of the stored matrix that the source has. If `transposed`, they swap roles in it.
  Selection rows, columns;
  bool transposed = false;
};

}  // namespace bellpull::formats
