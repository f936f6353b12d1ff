#include "backends/cpu/formats.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace bellpull::cpu {
namespace {

struct Format {
  Layout layout;
  int block_columns;
  size_t block_bytes;
};

Format format_of(TensorType type) {
  switch (type) {
    case TensorType::F32: return {Layout::F32, 32, 128};
    case TensorType::F16: return {Layout::F16, 32, 64};
    case TensorType::BF16: return {Layout::BF16, 32, 64};
    case TensorType::Q8_0: return {Layout::Code8, 32, 34};
    case TensorType::Q5_0: return {Layout::Code5, 32, 22};
    case TensorType::Q4_0: return {Layout::Code4, 32, 18};
    case TensorType::Q4_K: return {Layout::Code4Min, 256, 144};
    case TensorType::Q6_K: return {Layout::Code6Split, 256, 210};
  }
  throw std::invalid_argument("unknown tensor type");
}

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

Half to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(std::min(std::abs(value), 65504.0F) * 0x1p-112F);
  const uint32_t rounded = (bits + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  return {static_cast<uint16_t>(rounded | (std::signbit(value) ? 0x8000U : 0U))};
}

void read_q8_0(const uint8_t* __restrict block, Run* __restrict run) {
  run->factors[0] = read<Half>(block);
  for (int i = 0; i < kTile; ++i) run->codes[i] = block[2 + i] ^ 0x80U;
}

void read_nibbles(const uint8_t* __restrict nibbles, Run* __restrict run) {
  for (int i = 0; i < 16; ++i) {
    run->codes[i] = nibbles[i] & 0x0FU;
    run->codes[16 + i] = nibbles[i] >> 4U;
  }
}

void read_q4_0(const uint8_t* block, Run* run) {
  run->factors[0] = read<Half>(block);
  read_nibbles(block + 2, run);
}

void read_q5_0(const uint8_t* block, Run* run) {
  run->factors[0] = read<Half>(block);
  read_nibbles(block + 6, run);
  for (size_t byte = 0; byte < 4; ++byte) {
    // Bit i of the byte goes to bit 4 of code i, for eight codes at once.
    const uint64_t picked = (block[2 + byte] * 0x0101010101010101ULL) & 0x8040201008040201ULL;
    const uint64_t high = ((picked + 0x7F7F7F7F7F7F7F7FULL) >> 3U) & 0x1010101010101010ULL;
    const uint64_t codes = read<uint64_t>(&run->codes[8 * byte]) | high;
    std::memcpy(&run->codes[8 * byte], &codes, sizeof codes);
  }
}

void read_q4_k(const uint8_t* __restrict block, Run* __restrict runs) {
  const uint8_t* packed = block + 4;  // eight 6-bit scales and eight 6-bit minimums
  for (unsigned r = 0; r < 8; ++r) {
    Run& run = runs[r];
    run.factors = {read<Half>(block), read<Half>(block + 2)};
    for (unsigned kind = 0; kind < 2; ++kind) {
      const unsigned first = packed[(4 * kind) + (r % 4)];
      const unsigned low = (packed[8 + (r % 4)] >> (4 * kind)) & 0x0FU;
      run.steps[kind] = static_cast<uint8_t>(r < 4 ? first & 0x3FU : low | ((first >> 6U) << 4U));
    }
    const uint8_t* nibbles = block + 16 + (r / 2 * kTile);
    for (int i = 0; i < kTile; ++i) run.codes[i] = (nibbles[i] >> (4 * (r % 2))) & 0x0FU;
  }
}

void read_q6_k(const uint8_t* __restrict block, Run* __restrict runs) {
  for (unsigned r = 0; r < 8; ++r) {
    Run& run = runs[r];
    run.factors[0] = read<Half>(block + 208);
    run.steps = {block[192 + (2 * r)], block[193 + (2 * r)]};
    const uint8_t* low = block + (r / 4 * 64) + (r % 2 * kTile);
    const uint8_t* high = block + 128 + (r / 4 * kTile);
    for (int i = 0; i < kTile; ++i) {
      run.codes[i] = static_cast<uint8_t>(((low[i] >> (r % 4 / 2 * 4)) & 0x0FU) |
                                          (((high[i] >> (r % 4 * 2)) & 3U) << 4U));
    }
  }
}

// Rounds as the Q8_0 and Q4_0 formats' reference quantisers do.
template <class T>
void quantize(const uint8_t* from, TensorType type, Run* run) {
  std::array<float, kTile> values{};
  int32_t peak_bits = 0;  // magnitudes order like their bits, and integer maxima vectorise
  for (size_t i = 0; i < kTile; ++i) {
    values[i] = to_float(read<T>(from + (i * sizeof(T))));
    peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
  }
  const auto peak = std::bit_cast<float>(peak_bits);
  if (!std::isfinite(peak)) throw std::runtime_error("a weight is not a finite number");
  auto signed_peak = [&] {
    return *std::find_if(values.begin(), values.end(),
                         [&](float v) { return std::abs(v) == peak; });
  };
  const float scale = type == TensorType::Q8_0 ? peak / 127 : signed_peak() / -8;
  const float inverse = peak > 1e-30F ? 1 / scale : 0;
  run->factors[0] = to_half(scale);
  if (type == TensorType::Q8_0) {
    for (size_t i = 0; i < kTile; ++i) {
      const float scaled = values[i] * inverse;
      run->codes[i] =
          static_cast<uint8_t>(128 + static_cast<int>(scaled + std::copysign(0.49999997F, scaled)));
    }
  } else {
    for (size_t i = 0; i < kTile; ++i) {
      run->codes[i] =
          static_cast<uint8_t>(std::min(15, static_cast<int>((values[i] * inverse) + 8.5F)));
    }
  }
}

}  // namespace

Layout layout_for(TensorType type) { return format_of(type).layout; }

size_t row_bytes(TensorType type, int columns) {
  const Format format = format_of(type);
  if (columns <= 0 || columns % format.block_columns != 0) {
    throw std::invalid_argument("a matrix has " + std::to_string(columns) +
                                " columns, which is not a multiple of " +
                                std::to_string(format.block_columns));
  }
  return columns / format.block_columns * format.block_bytes;
}

void read_runs(const TensorSource& source, const uint8_t* row, Run* runs) {
  const Format format = format_of(source.type);
  for (int column = 0; column < source.columns; column += format.block_columns) {
    Run* to = runs + (column / kTile);
    switch (source.type) {
      case TensorType::F32: quantize<float>(row, source.held_as, to); break;
      case TensorType::F16: quantize<Half>(row, source.held_as, to); break;
      case TensorType::BF16: quantize<Brain>(row, source.held_as, to); break;
      case TensorType::Q8_0: read_q8_0(row, to); break;
      case TensorType::Q5_0: read_q5_0(row, to); break;
      case TensorType::Q4_0: read_q4_0(row, to); break;
      case TensorType::Q4_K: read_q4_k(row, to); break;
      case TensorType::Q6_K: read_q6_k(row, to); break;
    }
    row += format.block_bytes;
  }
}

}  // namespace bellpull::cpu
