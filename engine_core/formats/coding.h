// The one form into which every quantised type is read: integer codes, scales and minimums.
//
// Kernels include this file once per instruction set, so it has no function that they call.
#pragma once

#include <cstdint>

namespace bellpull::formats {

struct Half {
  uint16_t bits;
};
struct Brain {
  uint16_t bits;
};
// A float's exponent and nothing else.
struct Power {
  uint8_t exponent;
};

inline constexpr int kRunColumns = 32;
inline constexpr int kGroupRuns = 8;
inline constexpr int kLevels = 16;

enum class Step : uint8_t {
  Half,
  Power,
  Byte,  // an int8, times a factor that a group of runs shares
};

// weight = value * scale - minimum
struct Coding {
  int bits = 0;  // of a code; 0 for floats
  // value = code - zero. With `levels` it is levels[code], and at least -zero but less than zero.
  int zero = 0;
  int parts = 1;  // 2 where each half of a run has its own scale and minimum
  Step step = Step::Half;
  bool minimum = false;
  bool levels = false;

  bool operator==(const Coding&) const = default;
};

inline constexpr Coding kCode8{.bits = 8, .zero = 128};
inline constexpr Coding kCode5{.bits = 5, .zero = 16};
inline constexpr Coding kCode4{.bits = 4, .zero = 8};
inline constexpr Coding kCode5Min{.bits = 5, .minimum = true};
inline constexpr Coding kGroup6Split{.bits = 6, .zero = 32, .parts = 2, .step = Step::Byte};
inline constexpr Coding kGroup4Split{.bits = 4, .zero = 8, .parts = 2, .step = Step::Byte};
inline constexpr Coding kGroup5Min{.bits = 5, .step = Step::Byte, .minimum = true};
inline constexpr Coding kGroup4Min{.bits = 4, .step = Step::Byte, .minimum = true};
inline constexpr Coding kGroup4SplitMin{.bits = 4, .parts = 2, .step = Step::Byte, .minimum = true};
inline constexpr Coding kLevel{.bits = 4, .zero = 128, .levels = true};
inline constexpr Coding kLevelSplit{.bits = 4, .zero = 16, .parts = 2, .levels = true};
inline constexpr Coding kLevelPower{.bits = 4, .zero = 16, .step = Step::Power, .levels = true};
inline constexpr Coding kGroupLevel{.bits = 4, .zero = 128, .step = Step::Byte, .levels = true};
inline constexpr Coding kGroupLevelSplit{
    .bits = 4, .zero = 128, .parts = 2, .step = Step::Byte, .levels = true};
inline constexpr Coding kCodings[] = {
    kCode8,     kCode5,          kCode4, kCode5Min,   kGroup6Split, kGroup4Split, kGroup5Min,
    kGroup4Min, kGroup4SplitMin, kLevel, kLevelSplit, kLevelPower,  kGroupLevel,  kGroupLevelSplit};

// 32 columns of one row. Only what the coding uses is set.
struct Run {
  uint8_t codes[kRunColumns];
  // For each part, the bits of a Step. The second is for the minimum, as it is of `factors`.
  uint16_t steps[2][2];
  Half factors[2];
};

}  // namespace bellpull::formats
