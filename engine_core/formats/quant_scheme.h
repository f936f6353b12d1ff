// The one form into which every quantised type is read: integer codes, scales and minimums.
//
// The kernels include this file once per instruction set. It must have no function that they call,
// or the linker might give one set's copy to another.
#pragma once

#include <cstdint>

namespace bellpull::formats {

struct Half {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};
// A power of two, stored as a float's exponent alone: the scale of MXFP4.
struct E8M0 {
  uint8_t exponent;
};

// A run is the columns of a row that are read together, and a group is ggml's super-block.
inline constexpr int kRunColumns = 32;
inline constexpr int kGroupRuns = 8;
inline constexpr int kLevels = 16;

// How a scale or a minimum is stored.
enum class ScaleType : uint8_t {
  Half,
  E8M0,
  Byte,  // an int8, times a factor that a group of runs shares
};

// weight = value * scale - minimum
struct QuantScheme {
  int bits = 0;  // of a code; 0 for floats
  // value = code - zero. With `levels`, value = Codebook::levels[code], which is in [-zero, zero).
  int zero = 0;
  int parts = 1;  // 2 where each half of a run has its own scale and minimum
  ScaleType scale_type = ScaleType::Half;
  bool minimum = false;
  bool levels = false;
};

// 32 columns of one row. Only the fields that its scheme uses are set.
struct Run {
  uint8_t codes[kRunColumns];
  // As [part][scale, minimum], each the bits of a ScaleType.
  uint16_t scales[2][2];
  Half factors[2];  // of its group's scales, and of its minimums
};

}  // namespace bellpull::formats
