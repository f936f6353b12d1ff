// Multiplies the CPU's strips with the CPU's arithmetic, for the hits of an expert cache whose
// misses the CPU computes. A tensor core's rounding is its own, and the CPU could not match it.
// Integer sums are exact, and each float operation here is IEEE's, in the order of
// backends/cpu/kernels/matmul_block.h. So both give the same bits.
//
// A lane has one row of the strip, so a warp reads a plane of 128 bytes at a time.
#include "backends/cpu/strip_reader.h"
#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/strip_kernel.h"

namespace bellpull::cuda {
namespace {

using cpu::Arithmetic;
using cpu::TileRow;

// Adds the products of four unsigned codes and four signed activations.
__device__ __forceinline__ int dot_bytes(uint32_t codes, int activations, int total) {
#ifdef __CUDA_ARCH__
  // Both sides of the intrinsic are signed, so it is given each code less 128.
  constexpr auto kLess128 = static_cast<int>(0x80808080U);
  return __dp4a(static_cast<int>(codes) ^ kLess128, activations, total) -
         __dp4a(kLess128, activations, 0);
#else
  for (int bit = 0; bit < 32; bit += 8)
    total += static_cast<uint8_t>(codes >> bit) * static_cast<int8_t>(activations >> bit);
  return total;
#endif
}

__device__ __forceinline__ float multiply_add(Arithmetic how, float a, float b, float c) {
  return how.is_fused ? fmaf(a, b, c) : (a * b) + c;
}

// With `sums_groups`, a tile's sums are in these units.
template <class L>
__device__ __forceinline__ float unit_of(const TileRow<L>& tile) {
  return L::kMinimum ? tile.factor(0) + cpu::kLeastFactor : tile.factor(0);
}

// weight = (code - L::kZero) * scale + offset
template <class L>
__device__ __forceinline__ float offset_of(Arithmetic how, const TileRow<L>& tile, int part) {
  if (how.sums_groups) {
    const float offset = tile.stored_term(part, 1) * (-tile.factor(1) / unit_of(tile));
    return L::kZero == 0 ? offset : offset + (tile.stored_term(part, 0) * L::kZero);
  }
  const float negated = -tile.term(part, 1);
  return L::kZero == 0 ? negated : multiply_add(how, tile.term(part, 0), float{L::kZero}, negated);
}

// Adds an integer sum, from which the zero has been taken, times its activations' scale.
template <class L>
__device__ __forceinline__ float add_sum(Arithmetic how, const TileRow<L>& tile, int part, int sum,
                                         float scale, float total) {
  if (!how.sums_groups)
    return multiply_add(how, static_cast<float>(sum) * scale, tile.term(part, 0), total);
  const int scaled = sum * static_cast<int>(tile.stored_term(part, 0));
  return multiply_add(how, static_cast<float>(scaled), scale, total);
}

template <class L>
__device__ __forceinline__ float add_tile(Arithmetic how, const TileRow<L>& tile,
                                          const cpu::ActivationBlock& in, float total) {
  constexpr int kOctets = kTile / 8 / L::kParts;
  const auto* activations = reinterpret_cast<const int*>(in.codes);
#pragma unroll
  for (int part = 0; part < L::kParts; ++part) {
    int sum = 0;
    int activations_sum = 0;
#pragma unroll
    for (int j = part * kOctets; j < (part + 1) * kOctets; ++j) {
      const formats::Octet<uint32_t> codes = tile.octet(j);
      const int low = activations[2 * j];
      const int high = activations[(2 * j) + 1];
      sum = dot_bytes(codes.high, high, dot_bytes(codes.low, low, sum));
      activations_sum =
          dot_bytes(formats::kEachByte, high, dot_bytes(formats::kEachByte, low, activations_sum));
    }
    if (how.has_zero_in_bias) {
      const float scaled =
          fmaf(__uint_as_float(cpu::kMagicBits + sum), in.scale, __uint_as_float(in.terms[part]));
      total = multiply_add(how, scaled, tile.term(part, 0), total);
    } else {
      total = add_sum(how, tile, part, sum - (L::kZero * activations_sum), in.scale, total);
    }
    if constexpr (L::kMinimum) {
      total =
          multiply_add(how, offset_of(how, tile, part), __uint_as_float(in.terms[1 - part]), total);
    }
  }
  return total;
}

template <class L>
__device__ __forceinline__ float add_outlier(Arithmetic how, const uint8_t* strip,
                                             const cpu::Outlier& outlier, float total) {
  const TileRow<L> tile(strip, outlier.tile, lane_index());
  const formats::Octet<uint32_t> codes = tile.octet(outlier.quad / 2);
  const int sum = dot_bytes(outlier.quad % 2 == 0 ? codes.low : codes.high, outlier.codes,
                            -L::kZero * cpu::kOutlierCode);
  const int part = outlier.quad * L::kParts / cpu::kQuads;
  float own = add_sum(how, tile, part, sum, outlier.scale, how.sums_groups ? 0 : total);
  if constexpr (L::kMinimum)
    own = multiply_add(how, offset_of(how, tile, part), outlier.scale * cpu::kOutlierCode, own);
  return how.sums_groups ? multiply_add(how, own, unit_of(tile), total) : own;
}

template <class L>
__device__ __forceinline__ float matmul_row(const StripArgs& a, const cpu::RowMatmul& m,
                                            const uint8_t* strip) {
  const Arithmetic how = m.arithmetic;
  float total = 0;
  [[maybe_unused]] float sum = 0;  // of all tiles so far, or with `sums_groups` of the group's
#pragma unroll 1
  for (int index = 0; index < m.tiles; ++index) {
    const TileRow<L> tile(strip, index, lane_index());
    if constexpr (L::kQuantized) {
      sum = add_tile(how, tile, a.blocks[m.in + (static_cast<size_t>(index) * m.in_stride)], sum);
      if (!how.sums_groups) {
        total = sum;
      } else if ((index + 1) % L::kGroupTiles == 0) {
        total = multiply_add(how, sum, unit_of(tile), total);
        sum = 0;
      }
    } else {
      const float* in = a.floats + m.in + (static_cast<size_t>(index) * kTile);
#pragma unroll
      for (int column = 0; column < kTile; ++column)
        total = multiply_add(how, tile.weight(column), in[column], total);
    }
  }
  if constexpr (L::kQuantized) {
#pragma unroll 1
    for (int taken = 0; taken < how.outliers; ++taken)
      total = add_outlier<L>(how, strip, a.outliers[m.outliers].each[taken], total);
  }
  return total;
}

__global__ void __launch_bounds__(kLanes) strips(const __grid_constant__ StripArgs a) {
  take_turn();
  const cpu::RowMatmul m = a.matmuls[block_x()];
  if (block_y() >= m.strip_count) return;
  const uint8_t* strip = m.strips + (block_y() * m.strip_bytes);
  a.results[m.out + (static_cast<size_t>(block_y()) * m.out_stride) + lane_index()] =
      cpu::with_layout(m.type, [&]<class L>(L) { return matmul_row<L>(a, m, strip); });
}

}  // namespace

const Kernel<StripArgs> kStrips{address_of(strips)};

}  // namespace bellpull::cuda
