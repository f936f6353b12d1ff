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

  bool operator==(const QuantScheme&) const = default;
};

inline constexpr QuantScheme kCode8{.bits = 8, .zero = 128};
inline constexpr QuantScheme kCode5{.bits = 5, .zero = 16};
inline constexpr QuantScheme kCode4{.bits = 4, .zero = 8};
inline constexpr QuantScheme kCode5Min{.bits = 5, .minimum = true};
inline constexpr QuantScheme kGroup6Split{
    .bits = 6, .zero = 32, .parts = 2, .scale_type = ScaleType::Byte};
inline constexpr QuantScheme kGroup4Split{
    .bits = 4, .zero = 8, .parts = 2, .scale_type = ScaleType::Byte};
inline constexpr QuantScheme kGroup5Min{.bits = 5, .scale_type = ScaleType::Byte, .minimum = true};
inline constexpr QuantScheme kGroup4Min{.bits = 4, .scale_type = ScaleType::Byte, .minimum = true};
inline constexpr QuantScheme kGroup4SplitMin{
    .bits = 4, .parts = 2, .scale_type = ScaleType::Byte, .minimum = true};
inline constexpr QuantScheme kLevel{.bits = 4, .zero = 128, .levels = true};
inline constexpr QuantScheme kLevelSplit{.bits = 4, .zero = 16, .parts = 2, .levels = true};
inline constexpr QuantScheme kLevelPower{
    .bits = 4, .zero = 16, .scale_type = ScaleType::E8M0, .levels = true};
inline constexpr QuantScheme kGroupLevel{
    .bits = 4, .zero = 128, .scale_type = ScaleType::Byte, .levels = true};
inline constexpr QuantScheme kGroupLevelSplit{
    .bits = 4, .zero = 128, .parts = 2, .scale_type = ScaleType::Byte, .levels = true};
inline constexpr QuantScheme kQuantSchemes[] = {
    kCode8,     kCode5,          kCode4, kCode5Min,   kGroup6Split, kGroup4Split, kGroup5Min,
    kGroup4Min, kGroup4SplitMin, kLevel, kLevelSplit, kLevelPower,  kGroupLevel,  kGroupLevelSplit};

// 32 columns of one row. Only the fields that its scheme uses are set.
struct Run {
  uint8_t codes[kRunColumns];
  // As [part][scale, minimum], each the bits of a ScaleType.
  uint16_t scales[2][2];
  Half factors[2];  // of its group's scales, and of its minimums
};

}  // namespace bellpull::formats
