#include "formats/format.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "formats/block_fields.h"
#include "formats/floats.h"
#include "formats/grid_blocks.h"
#include "formats/k_blocks.h"
#include "formats/simple_blocks.h"

namespace bellpull::formats {
namespace {

using enum TensorType;

constexpr auto kFormats = std::to_array<Format>({
    {F32, "F32", 32, 128},
    {F16, "F16", 32, 64},
    {BF16, "BF16", 32, 64},
    {Q8_0, "Q8_0", 32, 34, kCode8, read_q8_0},
    {Q5_1, "Q5_1", 32, 24, kCode5Min, read_q5_1},
    {Q5_0, "Q5_0", 32, 22, kCode5, read_q5_0},
    {Q4_1, "Q4_1", 32, 20, kCode5Min, read_q4_1},
    {Q4_0, "Q4_0", 32, 18, kCode4, read_q4_0},
    {Q6_K, "Q6_K", 256, 210, kGroup6Split, read_q6_k},
    {Q5_K, "Q5_K", 256, 176, kGroup5Min, read_q5_k},
    {Q4_K, "Q4_K", 256, 144, kGroup4Min, read_q4_k},
    {Q3_K, "Q3_K", 256, 110, kGroup4Split, read_q3_k},
    {Q2_K, "Q2_K", 256, 84, kGroup4SplitMin, read_q2_k},
    {IQ4_NL, "IQ4_NL", 32, 18, kLevel, read_q4_0},
    {IQ4_XS, "IQ4_XS", 256, 136, kGroupLevel, read_iq4_xs},
    {IQ3_S, "IQ3_S", 256, 110, kGroupLevel, read_iq3_s, 2048},
    {IQ3_XXS, "IQ3_XXS", 256, 98, kGroupLevel, read_iq3_xxs, 1024, 0.25F},
    {IQ2_S, "IQ2_S", 256, 82, kGroupLevelSplit, read_iq2_s, 8192, 0.125F},
    {IQ2_XS, "IQ2_XS", 256, 74, kGroupLevelSplit, read_iq2_xs, 4096, 0.125F},
    {IQ2_XXS, "IQ2_XXS", 256, 66, kGroupLevel, read_iq2_xxs, 2048, 0.125F},
    {IQ1_M, "IQ1_M", 256, 56, kGroupLevelSplit, read_iq1_m, 16384, 0.125F},
    {IQ1_S, "IQ1_S", 256, 50, kGroupLevel, read_iq1_s, 16384, 0.125F},
    {MXFP4, "MXFP4", 32, 17, kLevelPower, read_mxfp4},
    {NVFP4, "NVFP4", 64, 36, kLevelSplit, read_nvfp4},
    {TQ2_0, "TQ2_0", 256, 66, kCode4, read_tq2_0},
    {TQ1_0, "TQ1_0", 256, 54, kCode4, read_tq1_0},
});

// Rounds as the Q8_0 and Q4_0 formats' reference quantisers do.
template <class T>
void quantize(const uint8_t* from, TensorType type, Run* run) {
  std::array<float, kRunColumns> values{};
  int32_t peak_bits = 0;  // magnitudes order like their bits, and integer maxima vectorise
  for (size_t i = 0; i < kRunColumns; ++i) {
    values[i] = to_float(read<T>(from + (i * sizeof(T))));
    peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
  }
  const auto peak = std::bit_cast<float>(peak_bits);
  if (!std::isfinite(peak)) throw std::runtime_error("a weight is not a finite number");
  auto signed_peak = [&] {
    return *std::find_if(values.begin(), values.end(),
                         [&](float v) { return std::abs(v) == peak; });
  };
  const float scale = type == Q8_0 ? peak / 127 : signed_peak() / -8;
  const float inverse = peak > 1e-30F ? 1 / scale : 0;
  run->scales[0][0] = to_half(scale).bits;
  if (type == Q8_0) {
    for (size_t i = 0; i < kRunColumns; ++i) {
      const float scaled = values[i] * inverse;
      run->codes[i] =
          static_cast<uint8_t>(128 + static_cast<int>(scaled + std::copysign(0.49999997F, scaled)));
    }
  } else {
    for (size_t i = 0; i < kRunColumns; ++i) {
      run->codes[i] =
          static_cast<uint8_t>(std::min(15, static_cast<int>((values[i] * inverse) + 8.5F)));
    }
  }
}

float step_of(const Format& format, const Run& run, int part, int kind) {
  const uint16_t bits = run.scales[part][kind];
  if (format.scheme.scale_type == ScaleType::Half) return to_float(Half{bits});
  if (format.scheme.scale_type == ScaleType::E8M0)
    return to_float(E8M0{static_cast<uint8_t>(bits)});
  return to_float(run.factors[kind]) * format.unit * to_float(static_cast<int8_t>(bits));
}

}  // namespace

std::span<const Format> all_formats() { return kFormats; }

const Format& format_of(TensorType type) {
  for (const Format& format : kFormats) {
    if (format.type == type) return format;
  }
  throw std::invalid_argument("unknown tensor type");
}

size_t row_bytes(TensorType type, int columns) {
  const Format& format = format_of(type);
  if (columns <= 0 || columns % format.block_columns != 0) {
    throw std::invalid_argument("a matrix has " + std::to_string(columns) +
                                " columns, which is not a multiple of " +
                                std::to_string(format.block_columns));
  }
  return columns / format.block_columns * format.block_bytes;
}

void read_runs(const TensorSource& source, const uint8_t* row, Run* runs) {
  const Format& format = format_of(source.type);
  const uint8_t* grid = source.codebook ? source.codebook->grid.data() : nullptr;
  for (int column = 0; column < source.columns; column += format.block_columns) {
    Run* to = runs + (column / kRunColumns);
    switch (source.type) {
      case F32: quantize<float>(row, source.held_as, to); break;
      case F16: quantize<Half>(row, source.held_as, to); break;
      case TensorType::BF16: quantize<formats::BF16>(row, source.held_as, to); break;
      default: format.read(row, grid, to);
    }
    row += format.block_bytes;
  }
}

float scale_of(const Format& format, const Run& run, int part) {
  return step_of(format, run, part, 0);
}

float minimum_of(const Format& format, const Run& run, int part) {
  return format.scheme.minimum ? step_of(format, run, part, 1) : 0;
}

}  // namespace bellpull::formats
