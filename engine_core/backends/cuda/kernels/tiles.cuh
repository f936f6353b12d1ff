// Reads the tiles of layout.h into halves.
#pragma once

#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {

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
        levels_{matrix.levels[0], matrix.levels[1], matrix.levels[2], matrix.levels[3]} {}

  __device__ __forceinline__ void load(const uint8_t* from, Tile<L>& tile) const {
#pragma unroll
    for (int plane = 0; plane < Tile<L>::kPlanes; ++plane) {
      tile.planes[plane] =
          load_once(reinterpret_cast<const uint4*>(from) + (plane * kLanes) + lane_);
    }
    if constexpr (Tile<L>::kBits == 6) {
      tile.high = load_once(reinterpret_cast<const uint2*>(from + kPlaneBytes) + lane_);
    }
    if constexpr (scale_bytes(L) == 4) {
      tile.scales = load_once(reinterpret_cast<const uint4*>(from + scales_at_));
    } else if constexpr (scale_bytes(L) == 2) {
      const uint2 scales = load_once(reinterpret_cast<const uint2*>(from + scales_at_));
      tile.scales = {scales.x, scales.y, 0, 0};
    }
  }

  // The lane's eight columns of one row, before the row's factor.
  __device__ __forceinline__ uint4 halves(const Tile<L>& tile, int quarter) const {
    if constexpr (L == Layout::Halves) {
      return tile.planes[quarter];
    } else {
      const bool has_offset = scale_bytes(L) == 4;
      const uint32_t pair = word(tile.scales, has_offset ? quarter : quarter / 2);
      const uint32_t scale = twice(pair, has_offset ? 0 : quarter % 2);
      const uint32_t offset = has_offset ? twice(pair, 1) : 0;
      const uint4 values = bytes_to_halves(codes(tile, quarter), zero_);
      return {fma_halves(values.x, scale, offset), fma_halves(values.y, scale, offset),
              fma_halves(values.z, scale, offset), fma_halves(values.w, scale, offset)};
    }
  }

 private:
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
      }
      return bytes;
    }
  }

  int lane_;
  int scales_at_;
  uint32_t zero_;
  uint4 levels_;
};

// Calls `use` with the matrix's reader.
template <class Use>
__device__ __forceinline__ void with_reader(const MatrixView& matrix, int lane, const Use& use) {
  switch (matrix.layout) {
    case Layout::Halves: return use(TileReader<Layout::Halves>(matrix, lane));
    case Layout::Code8: return use(TileReader<Layout::Code8>(matrix, lane));
    case Layout::Code6: return use(TileReader<Layout::Code6>(matrix, lane));
    case Layout::Code6Min: return use(TileReader<Layout::Code6Min>(matrix, lane));
    case Layout::Code4: return use(TileReader<Layout::Code4>(matrix, lane));
    case Layout::Code4Min: return use(TileReader<Layout::Code4Min>(matrix, lane));
    case Layout::Level4: return use(TileReader<Layout::Level4>(matrix, lane));
  }
}

__device__ __forceinline__ const uint8_t* strip_at(const MatrixView& matrix, int strip) {
  return matrix.data + (strip * strip_bytes(matrix));
}

__device__ __forceinline__ const uint8_t* tile_at(const MatrixView& matrix, int strip, int tile) {
  return strip_at(matrix, strip) + kFactorBytes + (tile * matrix.tile_bytes);
}

__device__ __forceinline__ float factor_of(const MatrixView& matrix, int row) {
  return reinterpret_cast<const float*>(strip_at(matrix, row / kTile))[row % kTile];
}

}  // namespace bellpull::cuda
