#include "formats/format.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "formats/blocks.h"
#include "formats/floats.h"

namespace bellpull::formats {
namespace {

using enum TensorType;

template <class... Blocks>
constexpr auto formats_of(BlockList<Blocks...> /*list*/) {
  return std::to_array<Format>(
      {{F32, "F32", 32, 128}, {F16, "F16", 32, 64}, {BF16, "BF16", 32, 64}, Blocks::kFormat...});
}
constexpr auto kFormats = formats_of(AllBlocks{});

// A view of a block as it is in a file.
template <class Block>
struct FileBlock : ScalarWords {
  const uint8_t* bytes;
  std::span<const uint8_t> grid;

  [[nodiscard]] uint32_t head() const {
    uint32_t word = 0;
    std::memcpy(&word, bytes + Block::kFormat.head,
                std::min<size_t>(4, Block::kFormat.block_bytes - Block::kFormat.head));
    return word;
  }
  [[nodiscard]] uint32_t word(size_t index) const {
    return read<uint32_t>(bytes + Block::kFormat.body + (4 * index));
  }
  [[nodiscard]] uint32_t point(size_t index) const { return read<uint32_t>(&grid[4 * index]); }
};

template <class Block>
void read_run(const FileBlock<Block>& block, int index, Run& run) {
  constexpr QuantScheme kScheme = Block::kFormat.scheme;
  for (int j = 0; j < kRunColumns / 8; ++j) {
    const auto octet = octet_of<Block>(block, index, j);
    std::memcpy(&run.codes[8 * j], &octet, sizeof octet);
  }
  for (int kind = 0; kind < (kScheme.minimum ? 2 : 1); ++kind) {
    for (int part = 0; part < kScheme.parts; ++part)
      run.scales[part][kind] = Block::scale(block, index, part, kind);
    if constexpr (kScheme.scale_type == ScaleType::Byte)
      run.factors[kind].bits = Block::factors(block) >> (16 * kind);
  }
}

// Rounds as the Q8_0 and Q4_0 formats' reference quantisers do.
template <class T>
void quantize(const uint8_t* from, TensorType type, uint8_t* block) {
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
  const Half half = to_half(scale);
  std::memcpy(block, &half, sizeof half);
  uint8_t* codes = block + sizeof half;
  if (type == Q8_0) {
    for (size_t i = 0; i < kRunColumns; ++i) {
      const float scaled = values[i] * inverse;
      codes[i] =
          static_cast<uint8_t>(static_cast<int>(scaled + std::copysign(0.49999997F, scaled)));
    }
  } else {
    auto code = [&](size_t i) {
      return std::min(15, static_cast<int>((values[i] * inverse) + 8.5F));
    };
    for (size_t i = 0; i < kRunColumns / 2; ++i)
      codes[i] = static_cast<uint8_t>(code(i) | (code(i + (kRunColumns / 2)) << 4));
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

void quantize_row(const TensorSource& source, const uint8_t* row, uint8_t* to) {
  const size_t from_bytes = format_of(source.type).block_bytes;
  const size_t to_bytes = format_of(source.held_as).block_bytes;
  for (int run = 0; run < source.columns / kRunColumns; ++run, row += from_bytes, to += to_bytes) {
    switch (source.type) {
      case F32: quantize<float>(row, source.held_as, to); break;
      case F16: quantize<Half>(row, source.held_as, to); break;
      default: quantize<formats::BF16>(row, source.held_as, to);
    }
  }
}

void read_runs(const TensorSource& source, const uint8_t* row, Run* runs) {
  std::vector<uint8_t> quantized;
  if (source.type != source.held_as) {
    quantized.resize(row_bytes(source.held_as, source.columns));
    quantize_row(source, row, quantized.data());
    row = quantized.data();
  }
  with_block(source.held_as, [&]<class Block>(Block) {
    FileBlock<Block> block{{}, row, {}};
    if (source.codebook) block.grid = source.codebook->grid;
    for (int column = 0; column < source.columns; column += Block::kFormat.block_columns) {
      for (int run = 0; run < Block::kFormat.runs(); ++run) read_run(block, run, *runs++);
      block.bytes += Block::kFormat.block_bytes;
    }
  });
}

float scale_of(const Format& format, const Run& run, int part) {
  return step_of(format, run, part, 0);
}

float minimum_of(const Format& format, const Run& run, int part) {
  return format.scheme.minimum ? step_of(format, run, part, 1) : 0;
}

}  // namespace bellpull::formats
