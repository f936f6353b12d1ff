#include "backends/cpu/matrix.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/strip_reader.h"

namespace bellpull::cpu {
namespace {

template <class L>
void read_tile(const TileRow<L>& row, float* out) {
  if constexpr (L::kQuantized) {
    for (int j = 0; j < kTile / 8; ++j) {
      const int part = j * L::kParts / 4;
      const float scale = row.term(part, 0);
      const float minimum = L::kMinimum ? row.term(part, 1) : 0;
      for (const int code : std::bit_cast<std::array<uint8_t, 8>>(row.octet(j)))
        *out++ = (static_cast<float>(code - L::kSchemeZero) * scale) - minimum;
    }
  } else {
    for (int column = 0; column < kTile; ++column) out[column] = row.weight(column);
  }
}

}  // namespace

size_t TiledMatrix::bytes_of(const TensorSource& source) {
  return (source.rows + kTile - 1) / kTile * StripPacker::strip_bytes(source);
}

size_t TiledMatrix::bytes_of(TensorType type, int64_t rows, int columns) {
  return (rows + kTile - 1) / kTile * StripPacker::strip_bytes(type, columns);
}

void TiledMatrix::describe(const Linear& linear) {
  const TensorSource& source = linear.source;
  bias_ = linear.bias ? *linear.bias : std::vector<float>();
  bias_.resize(round_up<size_t>(bias_.size(), kTile));
  factor_ = source.factor;
  type_ = source.held_as;
  quantized_ = formats::format_of(type_).scheme.bits > 0;
  strips_ = (source.rows + kTile - 1) / kTile;
  tiles_ = source.columns / kTile;
  strip_bytes_ = StripPacker::strip_bytes(type_, source.columns);
  codebook_ = source.codebook;
}

void TiledMatrix::fill(const Linear& linear, const Kernels& kernels, ThreadPool& thread_pool) {
  describe(linear);
  const StripPacker packer(linear.source);
  thread_pool.run(strips_, [&](int index, int) { packer.pack(kernels, index, strip(index)); });
}

void TiledMatrix::add_adapter(const LowRank& low_rank, Arena& arena) {
  static_assert(kLowRankStrip == kTile);
  auto kept = [&](const std::vector<uint8_t>& codes) {
    return std::ranges::copy(codes, arena.take(codes.size())).out - codes.size();
  };
  adapters_.push_back({low_rank.adapter, low_rank.rank, low_rank.is_int8, kept(low_rank.a),
                       kept(low_rank.b), low_rank.b.size() / strips_, low_rank.units});
}

void TiledMatrix::read_row(int row, float* out) const {
  with_layout(type_, [&]<class L>(L) {
    for (int tile = 0; tile < tiles_; ++tile, out += kTile) {
      read_tile(TileRow<L>(strip(row / kTile), tile, row % kTile), out);
      for (int i = 0; i < kTile; ++i) out[i] *= factor_;
    }
  });
}

}  // namespace bellpull::cpu
