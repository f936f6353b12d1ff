// The product of a strip. Compiled once per instruction set, which BELLPULL_SET names.
//
// The next strip is fetched at an even pace that ends with the last block of rows, so that reading
// memory and arithmetic overlap at any number of rows.
#include "backends/cpu/kernels/multiply.h"

#include "backends/cpu/kernels/block.h"

namespace bellpull::cpu {
namespace {

constexpr ptrdiff_t kPasses = kTile / kOutputs;
// Open tiles are made as many at a time as stay in the first-level cache.
constexpr int kOpenTiles = 32;
constexpr int kOpenLines = kPasses == 1 ? 3 : 2;

// In 32 bits, because a 64-bit division takes up to 90 cycles, and a strip only a few thousand.
constexpr ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) {
  return static_cast<uint32_t>(a + b - 1) / static_cast<uint32_t>(b);
}
template <class T>
constexpr T least(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}

template <class L>
constexpr ptrdiff_t kBytesPerTile = L::kGroupBytes / L::kGroupTiles;

// Up to this many blocks of rows go straight from a layout; for more, opening its tiles first was
// measured to pay. Rare codings, and the portable set, are always opened, which saves much code.
template <class L>
constexpr int most_packed_blocks() {
  if constexpr (!L::kCoded || L::kTileBytes > kTile * kTile) {
    return kMostStripRows;
  } else if (!kFuses || (L::kParts == 2 && (L::kLevels || L::kMinimum))) {
    return 0;
  } else if (L::kBits > 4 || L::kParts == 2) {
    return kShortSums ? 2 : 3;
  } else if (L::kGrouped) {
    return kShortSums ? 2 : 6;
  } else {
    return kShortSums ? 4 : kMostStripRows;
  }
}

using BlockKernel = void(const Pass&, int);

void run_passes(BlockKernel* kernel, Pass& pass) {
  for (int output = 0; output < kTile; output += kOutputs) {
    kernel(pass, output);
    pass.ahead += pass.step * static_cast<ptrdiff_t>(pass.count);
  }
}

// Straight from the layout.
template <class L>
void multiply_packed(const StripProduct& p, ptrdiff_t blocks) {
  constexpr ptrdiff_t kBytes = divide_up(kBytesPerTile<L>, kPasses);
  constexpr int kMostLines = divide_up(kBytes, 64);
  Pass pass{.strip = p.strip,
            .tiles = p.strip + L::kLevelBytes,
            .count = static_cast<size_t>(p.tiles),
            .in = nullptr,
            .in_stride = L::kCoded ? p.block_rows : p.tiles * kTile,
            .carried = nullptr,
            .out = nullptr,
            .out_stride = p.out_stride,
            .add = p.add,
            .ahead = p.next,
            .step = divide_up(kBytes, blocks)};
  for (int row = 0; row < p.rows; row += p.block_rows) {
    const int rows = least(p.rows - row, p.block_rows);
    const size_t tile_bytes = L::kCoded ? sizeof(Block) : kTile * sizeof(float);
    pass.in = static_cast<const uint8_t*>(p.in) + (row * pass.count * tile_bytes);
    pass.out = p.out + (row * p.out_stride);
    with_count<kBlockRows>(rows, [&]<int R>(Count<R>) {
      BlockKernel* kernel = multiply_block<L, R, kMostLines>;
      if constexpr (2 * R > kBlockRows) {
        if (blocks > 1) kernel = multiply_block<L, R, divide_up(kMostLines, 2)>;
      }
      if constexpr (R == kBlockRows && most_packed_blocks<L>() >= 8) {
        if (blocks >= 8) kernel = multiply_block<L, R, divide_up(kMostLines, 8)>;
      }
      run_passes(kernel, pass);
    });
    if constexpr (L::kCoded) add_outliers<L>(p, p.strip, kZeroOf<L>, row, row + rows);
  }
}

// What `multiply_open` needs of the layout that it starts from.
struct Packed {
  void (*open)(const uint8_t*, size_t, size_t, uint8_t*, const uint8_t*, ptrdiff_t);
  void (*outliers)(const StripProduct&, const uint8_t*, int, int, int);
  ptrdiff_t bytes_per_tile;
  int zero;
};

template <class O>
[[gnu::noinline]] void multiply_open(const StripProduct& p, ptrdiff_t blocks, Packed packed) {
  alignas(64) uint8_t tiles[kOpenTiles * O::kTileBytes];
  alignas(64) float carried[kMostStripRows * kTile];
  const ptrdiff_t passes = blocks * kPasses;
  const ptrdiff_t step = least(divide_up(packed.bytes_per_tile, passes), 64 * kOpenLines);
  const ptrdiff_t open_step = packed.bytes_per_tile - least(step * passes, packed.bytes_per_tile);
  const auto each = static_cast<int>(divide_up(p.tiles, divide_up(p.tiles, kOpenTiles)));
  for (int first = 0; first < p.tiles; first += each) {
    const int count = least(p.tiles - first, each);
    const bool is_last = first + count == p.tiles;
    const uint8_t* ahead = p.next + (first * packed.bytes_per_tile);
    packed.open(p.strip, first, count, tiles, ahead, open_step);
    Pass pass{.strip = nullptr,
              .tiles = tiles,
              .count = static_cast<size_t>(count),
              .in = nullptr,
              .in_stride = p.block_rows,
              .carried = nullptr,
              .out = nullptr,
              .out_stride = is_last ? p.out_stride : kTile,
              .add = is_last && p.add,
              .ahead = ahead + (open_step * count),
              .step = step};
    for (int row = 0; row < p.rows; row += p.block_rows) {
      const int rows = least(p.rows - row, p.block_rows);
      pass.in = static_cast<const Block*>(p.in) + (row * p.tiles) + (first * p.block_rows);
      pass.carried = first == 0 ? nullptr : carried + (row * kTile);
      pass.out = (is_last ? p.out : carried) + (row * pass.out_stride);
      with_count<kBlockRows>(
          rows, [&]<int R>(Count<R>) { run_passes(multiply_block<O, R, kOpenLines>, pass); });
      if (count == p.tiles) {
        add_outliers<O>(p, tiles, packed.zero, row, row + rows);
      } else if (is_last) {
        packed.outliers(p, p.strip, packed.zero, row, row + rows);
      }
    }
  }
}

template <class L>
void multiply_strip(const StripProduct& p) {
  const ptrdiff_t blocks = divide_up(p.rows, p.block_rows);
  if constexpr (most_packed_blocks<L>() < kMostStripRows) {
    if (blocks > most_packed_blocks<L>()) {
      multiply_open<OpenOf<L>>(p, blocks,
                               {open_tiles<L>, add_outliers<L>, kBytesPerTile<L>, kZeroOf<L>});
      return;
    }
  }
  if constexpr (most_packed_blocks<L>() > 0) multiply_packed<L>(p, blocks);
}

}  // namespace

void BELLPULL_SET::quantize(const Quantization& row) {
  with_layout(row.layout, [&]<class L>(L) {
    if constexpr (L::kCoded) {
      take_outliers<kOutliersOf<L>>(row.in, row.tiles, row.scratch, *row.outliers);
      quantize_row<OpenOf<L>>(row.scratch, row.tiles, kZeroOf<L>, row.out, row.stride);
    }
  });
}

void BELLPULL_SET::multiply(const StripProduct& product) {
  with_layout(product.layout, [&]<class L>(L) { multiply_strip<L>(product); });
}

}  // namespace bellpull::cpu
