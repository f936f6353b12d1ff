// Reads the tiles of layout.h into halves.
#pragma once

#include "backends/cuda/kernels/common.cuh"
#include "formats/blocks.h"

namespace bellpull::cuda {

struct TilePlace {
  const uint8_t* bytes;
  int index;  // in its strip
};

// A view (formats/block_fields.h) of one row's block of a compact type.
struct CompactBlock : formats::ScalarWords {
  const uint32_t* body;

  __device__ __forceinline__ uint32_t word(unsigned index) const { return body[index * kTile]; }
};

// One lane's share of a tile.
template <Layout L>
struct Tile {
  static constexpr int kBits = bits_of(L);
  static constexpr int kPlanes = kBits / 4;
  uint4 planes[kPlanes];
  uint2 high;
  uint4 scales;
};

template <Layout L>
class TileReader {
 public:
  __device__ __forceinline__ TileReader(const MatrixView& matrix, int lane)
      : lane_(lane),
        scales_at_(code_bytes(L) + (kQuarters * scale_bytes(L) *
                                    ((lane / 4 * matrix.parts) + (lane % 4 * matrix.parts / 4)))),
        zero_(zero_of_bytes(matrix.zero)),
        levels_{matrix.levels[0], matrix.levels[1], matrix.levels[2], matrix.levels[3]},
        grid_(matrix.grid),
        type_(matrix.type) {}

  __device__ __forceinline__ void load(TilePlace place, Tile<L>& tile) const {
    if constexpr (L == Layout::Compact) {
      formats::with_block_of(formats::CompactBlocks{}, type_, [&]<class Block>(Block) {
#pragma unroll
        for (int quarter = 0; quarter < kQuarters; ++quarter)
          tile.planes[quarter] = decode<Block>(place, quarter);
      });
    } else {
      load_planes(place.bytes, tile);
    }
  }

  // The lane's eight columns of one row, before the row's factor.
  __device__ __forceinline__ uint4 halves(const Tile<L>& tile, int quarter) const {
    if constexpr (Tile<L>::kBits == 16) {
      return tile.planes[quarter];
    } else {
      const bool has_offset = scale_bytes(L) == 4;
      const uint32_t pair = word(tile.scales, has_offset ? quarter : quarter / 2);
      const uint32_t scale = twice(pair, has_offset ? 0 : quarter % 2);
      const uint32_t offset = has_offset ? twice(pair, 1) : 0;
      if constexpr (L == Layout::Code4 || L == Layout::Code4Min) {
        return scaled(nibbles_to_halves(word(tile.planes[0], quarter)), scale, offset);
      } else {
        return scaled(bytes_to_halves(codes(tile, quarter), zero_), scale, offset);
      }
    }
  }

 private:
  __device__ __forceinline__ void load_planes(const uint8_t* from, Tile<L>& tile) const {
#pragma unroll
    for (int plane = 0; plane < Tile<L>::kPlanes; ++plane) {
      tile.planes[plane] = reinterpret_cast<const uint4*>(from)[(plane * kLanes) + lane_];
    }
    if constexpr (Tile<L>::kBits == 6) {
      tile.high = reinterpret_cast<const uint2*>(from + kPlaneBytes)[lane_];
    } else if constexpr (Tile<L>::kBits == 5) {
      tile.high.x = reinterpret_cast<const uint32_t*>(from + kPlaneBytes)[lane_];
    }
    if constexpr (scale_bytes(L) == 4) {
      tile.scales = *reinterpret_cast<const uint4*>(from + scales_at_);
    } else if constexpr (scale_bytes(L) == 2) {
      [[maybe_unused]] const uint2 scales = *reinterpret_cast<const uint2*>(from + scales_at_);
      tile.scales = {scales.x, scales.y, 0, 0};
    }
  }

  template <class Block>
  __device__ __forceinline__ uint4 decode(TilePlace place, int quarter) const {
    constexpr formats::QuantScheme kScheme = Block::kFormat.scheme;
    constexpr int kKinds = kScheme.minimum ? 2 : 1;
    constexpr int kTileWords = (kKinds + Block::kFormat.body_words()) * kTile / formats::kGroupRuns;
    const unsigned run = static_cast<unsigned>(place.index) % formats::kGroupRuns;
    const unsigned octet = static_cast<unsigned>(lane_) % 4;
    const uint32_t* factors = reinterpret_cast<const uint32_t*>(place.bytes) - (run * kTileWords) +
                              (8 * quarter) + (lane_ / 4);
    const CompactBlock block{{}, factors + (kKinds * kTile)};
    uint2 bytes{};
    if constexpr (kScheme.levels) {
      const uint32_t both = formats::grid_codes<Block>(
          block, run, octet, [&](unsigned k) { return grid_[Block::index(block, run, k)]; });
      const uint32_t first = look_up(both);
      const uint32_t second = look_up(both >> 16U);
      bytes = {__byte_perm(first, second, 0x6420U), __byte_perm(first, second, 0x7531U)};
    } else {
      const formats::Octet<uint32_t> codes = formats::octet_of<Block>(block, run, octet);
      bytes = {codes.low, codes.high};
    }
    auto term = [&](int kind, float sign) {
      const auto own = static_cast<int>(Block::scale(block, run, octet * kScheme.parts / 4, kind));
      const float value = __uint_as_float(factors[kind * kTile]) * static_cast<float>(own);
      return twice(round_to_half(sign * value), 0);
    };
    return scaled(bytes_to_halves(bytes, zero_), term(0, 1), kScheme.minimum ? term(1, -1) : 0);
  }

  // As `bytes_to_halves`. The half 0x5400 is 64, plus what its second nibble has.
  __device__ __forceinline__ uint4 nibbles_to_halves(uint32_t nibbles) const {
    auto low = [&](uint32_t bits) {
      return subtract_halves(keep_and_set(bits, 0x000F000FU, 0x64006400U), zero_);
    };
    auto high = [&](uint32_t bits) {
      const uint32_t zero = 0x54005400U | ((zero_ & 0x000F000FU) << 4U);
      return subtract_halves(keep_and_set(bits, 0x00F000F0U, 0x54005400U), zero);
    };
    return {low(nibbles), high(nibbles), low(nibbles >> 8U), high(nibbles >> 8U)};
  }

  __device__ __forceinline__ static uint4 scaled(uint4 values, uint32_t scale, uint32_t offset) {
    return {fma_halves(values.x, scale, offset), fma_halves(values.y, scale, offset),
            fma_halves(values.z, scale, offset), fma_halves(values.w, scale, offset)};
  }

  // A byte for each of the four lowest nibbles.
  __device__ __forceinline__ uint32_t look_up(uint32_t nibbles) const {
    const uint32_t low = __byte_perm(levels_.x, levels_.y, nibbles & 0x7777U);
    const uint32_t high = __byte_perm(levels_.z, levels_.w, nibbles & 0x7777U);
    return __byte_perm(low, high, 0x3210U | ((nibbles & 0x8888U) >> 1U));
  }

  __device__ __forceinline__ uint2 codes(const Tile<L>& tile, int quarter) const {
    if constexpr (L == Layout::Code8) {
      const uint4 plane = tile.planes[quarter / 2];
      return quarter % 2 == 0 ? uint2{plane.x, plane.y} : uint2{plane.z, plane.w};
    } else if constexpr (L == Layout::Level4) {
      const uint32_t nibbles = word(tile.planes[0], quarter);
      return {look_up(nibbles), look_up(nibbles >> 16U)};
    } else {
      const uint32_t nibbles = word(tile.planes[0], quarter);
      uint2 bytes{nibbles & 0x0F0F0F0FU, (nibbles >> 4U) & 0x0F0F0F0FU};
      if constexpr (Tile<L>::kBits == 6) {
        const uint32_t high = (quarter < 2 ? tile.high.x : tile.high.y) >> (quarter % 2 * 4);
        bytes.x |= (high << 4U) & 0x30303030U;
        bytes.y |= (high << 2U) & 0x30303030U;
      } else {
        const uint32_t high = tile.high.x >> (2 * quarter);
        bytes.x |= (high << 4U) & 0x10101010U;
        bytes.y |= (high << 3U) & 0x10101010U;
      }
      return bytes;
    }
  }

  int lane_;
  int scales_at_;
  uint32_t zero_;
  uint4 levels_;
  const uint32_t* grid_;
  TensorType type_;
};

// Calls `use` with the matrix's reader.
template <class Use>
__device__ __forceinline__ void with_reader(const MatrixView& matrix, int lane, const Use& use) {
  switch (matrix.layout) {
    case Layout::Halves: return use(TileReader<Layout::Halves>(matrix, lane));
    case Layout::Code8: return use(TileReader<Layout::Code8>(matrix, lane));
    case Layout::Code6: return use(TileReader<Layout::Code6>(matrix, lane));
    case Layout::Code5: return use(TileReader<Layout::Code5>(matrix, lane));
    case Layout::Code5Min: return use(TileReader<Layout::Code5Min>(matrix, lane));
    case Layout::Code4: return use(TileReader<Layout::Code4>(matrix, lane));
    case Layout::Code4Min: return use(TileReader<Layout::Code4Min>(matrix, lane));
    case Layout::Level4: return use(TileReader<Layout::Level4>(matrix, lane));
    case Layout::Compact: return use(TileReader<Layout::Compact>(matrix, lane));
  }
}

__device__ __forceinline__ const uint8_t* strip_at(const MatrixView& matrix, int strip) {
  return matrix.data + (strip * strip_bytes(matrix));
}

__device__ __forceinline__ TilePlace tile_at(const MatrixView& matrix, int strip, int tile) {
  return {strip_at(matrix, strip) + kFactorBytes + (tile * matrix.tile_bytes), tile};
}

__device__ __forceinline__ const float& factor_of(const MatrixView& matrix, int row) {
  return reinterpret_cast<const float*>(strip_at(matrix, row / kTile))[row % kTile];
}

}  // namespace bellpull::cuda
