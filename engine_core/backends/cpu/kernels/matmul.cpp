// The matmul of one strip. Compiled once per instruction set, which BELLPULL_SET names.
//
// The next strip is fetched at an even pace that ends with the last block of rows, so that reading
// memory and arithmetic overlap at any number of rows.
#include "backends/cpu/kernels/matmul.h"

#include "backends/cpu/kernels/matmul_streams.h"

namespace bellpull::cpu {
namespace {

// Prefill unpacks as many tiles at a time as stay in the first-level cache. Narrow vectors are fed
// as fast from the second, and outliers are quicker with a whole strip unpacked.
constexpr int kUnpackedTiles = kPasses == 2 ? 64 : 32;
constexpr int kUnpackedLines = kPasses == 1 ? 3 : 2;

// In 32 bits, because a 64-bit division takes up to 90 cycles, and a strip only a few thousand.
constexpr ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) {
  return static_cast<uint32_t>(a + b - 1) / static_cast<uint32_t>(b);
}
template <class T>
constexpr T least(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}

template <class L>
constexpr ptrdiff_t kBytesPerTile = L::kGroupBytes / L::kGroupTiles;

// Layouts that are slow to unpack take `matmul_decode` for a lone row only, which saves much code.
template <class L>
constexpr bool is_slow_to_unpack() {
  if constexpr (L::kQuantized) return L::kCompact || (L::kParts == 2 && L::kLevels);
  return false;
}

// Up to this many blocks of rows take `matmul_decode`; for more, `matmul_prefill` was measured to
// be faster. Floats and 8-bit codes need no unpacking, so they always take `matmul_decode`. The
// portable set always takes `matmul_prefill`.
template <class L>
constexpr int max_decode_blocks() {
  if constexpr (!L::kQuantized || L::kTileBytes > kTile * kTile) {
    return kMaxStripRows;
  } else if (!kHasFma) {
    return 0;
  } else if (is_slow_to_unpack<L>()) {
    return 1;
  } else if (L::kBits > 4 || L::kParts == 2) {
    return kSumsIn16Bits ? 2 : 3;
  } else if (L::kGrouped) {
    return kSumsIn16Bits ? 2 * kPasses : 6;
  } else {
    return kSumsIn16Bits ? 4 : kMaxStripRows;
  }
}

using BlockKernel = void(const Pass&, int);

void run_passes(BlockKernel* kernel, Pass& pass) {
  for (int output = 0; output < kTile; output += kOutputs) {
    kernel(pass, output);
    pass.ahead += pass.step * static_cast<ptrdiff_t>(pass.count);
  }
}

// For few rows: it reads the weights as they are packed, again for each block of rows.
template <class L>
void matmul_decode(const StripMatmul& p, ptrdiff_t blocks) {
  constexpr ptrdiff_t kBytes = ceil_div(kBytesPerTile<L>, kPasses);
  constexpr int kMaxLines = ceil_div(kBytes, 64);
  constexpr int kBlock = L::kQuantized ? kBlockRows : kFloatBlockRows;
  constexpr int kMostRows = is_slow_to_unpack<L>() ? 1 : kBlock;
  Pass pass{.strip = p.strip,
            .tiles = p.strip + L::kLevelBytes,
            .count = static_cast<size_t>(p.tiles),
            .in = nullptr,
            .in_stride = L::kQuantized ? p.block_rows : p.tiles * kTile,
            .carried = nullptr,
            .out = nullptr,
            .out_stride = p.out_stride,
            .add = p.add,
            .ahead = p.next,
            .step = ceil_div(kBytes, p.prefetches_half ? 2 * blocks : blocks)};
  for (int row = 0; row < p.rows; row += p.block_rows) {
    const int rows = least(p.rows - row, p.block_rows);
    const size_t tile_bytes = L::kQuantized ? sizeof(ActivationBlock) : kTile * sizeof(float);
    pass.in = static_cast<const uint8_t*>(p.in) + (row * pass.count * tile_bytes);
    pass.out = p.out + (row * p.out_stride);
    with_count<kMostRows>(rows, [&]<int R>(Count<R>) {
      BlockKernel* kernel = matmul_block<L, R, kMaxLines>;
      if constexpr (2 * R > kBlock) {
        if (blocks > 1) kernel = matmul_block<L, R, ceil_div(kMaxLines, 2)>;
      }
      if constexpr (R == kBlock && max_decode_blocks<L>() >= 8) {
        if (blocks >= 8) kernel = matmul_block<L, R, ceil_div(kMaxLines, 8)>;
      }
      run_passes(kernel, pass);
    });
    if constexpr (L::kQuantized) add_outliers<L>(p, p.strip, kZeroOf<L>, row, row + rows);
  }
}

// What `matmul_prefill` needs of the weights' own layout.
struct Packed {
  void (*unpack)(const uint8_t*, size_t, size_t, uint8_t*, const uint8_t*, ptrdiff_t);
  void (*outliers)(const StripMatmul&, const uint8_t*, int, int, int);
  ptrdiff_t bytes_per_tile;  // to prefetch
  int zero;
};

// For many rows: it unpacks the weights once, into layout O, for all the rows to share.
template <class O>
BELLPULL_OUTLINE void matmul_prefill(const StripMatmul& p, ptrdiff_t blocks, Packed packed) {
  alignas(64) uint8_t tiles[kUnpackedTiles / O::kGroupTiles * O::kGroupBytes];
  alignas(64) float carried[kMaxStripRows * kTile];
  const ptrdiff_t passes = blocks * kPasses;
  const ptrdiff_t step = least(ceil_div(packed.bytes_per_tile, passes), 64 * kUnpackedLines);
  const ptrdiff_t unpack_step = packed.bytes_per_tile - least(step * passes, packed.bytes_per_tile);
  const ptrdiff_t groups = ceil_div(p.tiles / O::kGroupTiles, ceil_div(p.tiles, kUnpackedTiles));
  const auto each = static_cast<int>(groups * O::kGroupTiles);
  for (int first = 0; first < p.tiles; first += each) {
    const int count = least(p.tiles - first, each);
    const bool is_last = first + count == p.tiles;
    const uint8_t* ahead = p.next + (first * packed.bytes_per_tile);
    packed.unpack(p.strip, first, count, tiles, ahead, unpack_step);
    Pass pass{.strip = nullptr,
              .tiles = tiles,
              .count = static_cast<size_t>(count),
              .in = nullptr,
              .in_stride = p.block_rows,
              .carried = nullptr,
              .out = nullptr,
              .out_stride = is_last ? p.out_stride : kTile,
              .add = is_last && p.add,
              .ahead = ahead + (unpack_step * count),
              .step = step};
    for (int row = 0; row < p.rows; row += p.block_rows) {
      const int rows = least(p.rows - row, p.block_rows);
      pass.in =
          static_cast<const ActivationBlock*>(p.in) + (row * p.tiles) + (first * p.block_rows);
      pass.carried = first == 0 ? nullptr : carried + (row * kTile);
      pass.out = (is_last ? p.out : carried) + (row * pass.out_stride);
      with_count<kBlockRows>(
          rows, [&]<int R>(Count<R>) { run_passes(matmul_block<O, R, kUnpackedLines>, pass); });
      if (count == p.tiles) {
        add_outliers<O>(p, tiles, packed.zero, row, row + rows);
      } else if (is_last) {
        packed.outliers(p, p.strip, packed.zero, row, row + rows);
      }
    }
  }
}

// Up to this many rows wait for memory, and were measured to be faster with `stream_strips`.
template <class L>
constexpr int max_streamed_rows() {
  if constexpr (!kHasFma || is_slow_to_unpack<L>()) {
    return 0;
  } else if constexpr (L::kQuantized) {
    return L::kBits == 8 ? kMaxStreamedRows : 2;
  } else {
    return 2;
  }
}

template <class L>
void matmul_strip(const StripMatmul& p) {
  const ptrdiff_t blocks = ceil_div(p.rows, p.block_rows);
  if constexpr (max_decode_blocks<L>() < kMaxStripRows) {
    if ((is_slow_to_unpack<L>() ? p.rows : blocks) > max_decode_blocks<L>()) {
      const ptrdiff_t ahead = p.prefetches_half ? kBytesPerTile<L> / 2 : kBytesPerTile<L>;
      matmul_prefill<UnpackedOf<L>>(p, blocks,
                                    {unpack_tiles<L>, add_outliers<L>, ahead, kZeroOf<L>});
      return;
    }
  }
  if constexpr (max_decode_blocks<L>() > 0) matmul_decode<L>(p, blocks);
}

}  // namespace

Arithmetic BELLPULL_SET::arithmetic_of(TensorType type) {
  return with_layout(type, []<class L>(L) -> Arithmetic {
    // With no zero left to take off, the bias is exact, as it is without this.
    if constexpr (L::kQuantized)
      return {kHasFma, kZeroInBias<L> && kZeroOf<L> != 0, kSumsGroups<L>, kOutliersOf<L>};
    return {kHasFma, false, false, 0};
  });
}

void BELLPULL_SET::quantize(const Quantization& row) {
  with_layout(row.type, [&]<class L>(L) {
    if constexpr (L::kQuantized) {
      take_outliers<kOutliersOf<L>>(row.in, row.tiles, row.scratch, *row.outliers);
      quantize_row<UnpackedOf<L>>(row.scratch, row.tiles, kZeroOf<L>, row.out, row.stride);
    }
  });
}

int BELLPULL_SET::streamed_rows(TensorType type) {
  return with_layout(type, []<class L>(L) { return max_streamed_rows<L>(); });
}

void BELLPULL_SET::matmul_streams(const StripMatmul* strips, int count) {
  with_layout(strips->type, [&]<class L>(L) {
    if constexpr (max_streamed_rows<L>() > 0) {
      with_count<max_streamed_rows<L>()>(
          strips->rows, [&]<int R>(Count<R>) { stream_strips<L, R>(strips, count); });
    }
  });
}

void BELLPULL_SET::matmul(const StripMatmul& operands) {
  with_layout(operands.type, [&]<class L>(L) { matmul_strip<L>(operands); });
}

}  // namespace bellpull::cpu
