#include "backends/cuda/matmul.h"

#include <algorithm>
#include <limits>

namespace bellpull::cuda {
namespace {

constexpr size_t kMaxPartialFloats = 16U << 20U;
constexpr int kSystemSharedBytes = 1024;  // that each block takes besides

int step_pieces_of(int tile_bytes) { return kStepTiles * tile_bytes / 16; }

// With about this much of a block's weights on their way, the memory is busy. Any more would only
// hold up the small kernels that run meanwhile.
int useful_ring_steps(const MatmulArgs& args) {
  constexpr int kBytesInFlight = 72 * 1024;
  return std::clamp(1 + (kBytesInFlight / (16 * kWarps * args.step_pieces)), 4, kMaxRingSteps);
}

// How many steps a tiled kernel's rings can have. It needs two.
int tiled_ring_steps(const Hardware& gpu, const MatmulArgs& args, int rows, bool adds_slices) {
  if (rows > gpu.most_tiled_rows || totals_bytes(rows) > gpu.shared_bytes) return 0;
  const int room = gpu.shared_bytes - (adds_slices ? totals_bytes(rows) : 0);
  return std::min(room / tiled_step_bytes(args, rows), useful_ring_steps(args));
}

// Roughly an H100's clock cycles for some blocks, each of which has so many tiles in so many
// slices.
int64_t cycles(const Hardware& gpu, int rows, int ring_steps, int blocks, int tiles, int slices) {
  constexpr int kStart = 3000;
  const int tile = std::max({rows * 5, 330, 1000 / (ring_steps - 1)});
  return int64_t{ceil_div(blocks, gpu.multiprocessors)} *
         (kStart + (tiles * tile) + (rows * (30 + (16 * slices))));
}

size_t partial_floats(const MatmulArgs& args) {
  return size_t{kThreads} * args.blocks * args.slices * args.rows;
}

int64_t cycles_to_add_slices(const MatmulArgs& args) {
  return 3000 + (static_cast<int64_t>(partial_floats(args)) / 400);
}

struct Tiling {
  const TiledMatmul* kernel = nullptr;
  int slices = 1;  // that have blocks of their own
  int64_t cycles = std::numeric_limits<int64_t>::max();
};

// Blocks with fewer rows, or with one slice each, fill the GPU where large ones are too few.
Tiling quickest_tiling(const Hardware& gpu, const MatmulArgs& args) {
  const int tiles = args.weights[0].tiles;
  const int slices = ceil_div(tiles, args.slice_tiles);  // that are not empty
  auto is_in_fours = [](const RowsView& out) { return out.stride % 4 == 0; };
  const bool can_split = slices > 1 && partial_floats(args) <= kMaxPartialFloats &&
                         std::ranges::all_of(args.outs, is_in_fours);
  Tiling best;
  auto consider = [&](const Tiling& other) { best = other.cycles < best.cycles ? other : best; };
  for (const TiledMatmul& tiled : kTiledMatmuls) {
    const int blocks = ceil_div(args.rows, tiled.rows) * args.blocks;
    if (const int ring = tiled_ring_steps(gpu, args, tiled.rows, args.slices > 1); ring >= 2) {
      consider({&tiled, 1, cycles(gpu, tiled.rows, ring, blocks, tiles, slices)});
    }
    if (const int ring = tiled_ring_steps(gpu, args, tiled.rows, false); ring >= 2 && can_split) {
      const int64_t own = cycles(gpu, tiled.rows, ring, blocks * slices, args.slice_tiles, 1);
      consider({&tiled, slices, own + cycles_to_add_slices(args)});
    }
  }
  return best;
}

}  // namespace

int batch_rows(const Hardware& gpu, int tile_bytes, int pairs) {
  MatmulArgs args{};
  args.step_pieces = step_pieces_of(tile_bytes);
  int rows = kFewRows;
  for (const TiledMatmul& tiled : kTiledMatmuls) {
    if (pairs > rows * 3 / 4 && tiled_ring_steps(gpu, args, tiled.rows, true) > 2)
      rows = tiled.rows;
  }
  return rows;
}

// The slices decide the order of the sums, so they depend on the matrices' shapes alone: there are
// enough for one row to keep the largest GPUs busy, each with a few tiles.
void MatmulLaunch::cut_into_slices(int used) {
  constexpr int kEnoughWarps = 768;
  constexpr int kFewestTiles = 4;
  const int tiles = args_.weights[0].tiles;
  int strips = 0;
  for (const MatrixView& matrix : std::span(args_.weights).first(count_ + args_.gated)) {
    strips += strips_of(matrix);
    args_.step_pieces = std::max(args_.step_pieces, step_pieces_of(matrix.tile_bytes));
  }
  int slices = 1;
  while (slices << args_.gated < kWarps && strips * used * slices < kEnoughWarps &&
         tiles >= 2 * slices * kFewestTiles) {
    slices *= 2;
  }
  args_.slices = slices;
  args_.slice_tiles = round_up(ceil_div(tiles, slices), kStepTiles);
}

// Returns how many there are.
int MatmulLaunch::lay_out_blocks(int block_strips) {
  int blocks = 0;
  for (int index = 0; index < count_; ++index) {
    args_.ends[index] = blocks += ceil_div(strips_of(args_.weights[index]), block_strips);
  }
  return args_.blocks = blocks;
}

// A multiprocessor with two blocks would finish last, so where there are enough of them for a block
// each, a block takes more than half of the shared memory. Otherwise two hide each other's pauses.
void MatmulLaunch::launch_few(Queue& queue, int row_blocks) {
  const Hardware& gpu = queue.hardware();
  const int blocks = lay_out_blocks(kWarps / (args_.slices << args_.gated));
  const bool is_alone = row_blocks * blocks <= gpu.multiprocessors;
  const int half = (gpu.shared_bytes / 2) - kSystemSharedBytes;
  auto bytes = [&] { return 16 * kWarps * ring_pieces_of(args_); };
  args_.ring_steps = useful_ring_steps(args_);
  while (args_.ring_steps > 1 && bytes() > (is_alone ? gpu.shared_bytes : half)) --args_.ring_steps;
  queue.launch(kMatmul, dim3(row_blocks, blocks), kThreads, args_,
               std::max(bytes(), is_alone ? half + (2 * kSystemSharedBytes) : 0));
}

void MatmulLaunch::launch_tiled(Queue& queue, const TiledMatmul& tiled, int row_blocks,
                                int slices) {
  const bool adds_slices = slices == 1 && args_.slices > 1;
  args_.ring_steps = tiled_ring_steps(queue.hardware(), args_, tiled.rows, adds_slices);
  const int rings = args_.ring_steps * tiled_step_bytes(args_, tiled.rows);
  const int totals = totals_bytes(tiled.rows);
  const int blocks = lay_out_blocks(kWarps >> args_.gated);
  queue.launch(tiled.kernel, dim3(row_blocks, blocks, slices), kThreads, args_,
               adds_slices ? rings + totals : std::max(rings, totals));
}

void MatmulLaunch::launch_batches(Queue& queue, int batches, int rows, int used) {
  cut_into_slices(used);
  args_.rows = std::min(args_.rows, rows);
  if (rows == kFewRows) launch_few(queue, batches);
  for (const TiledMatmul& tiled : kTiledMatmuls) {
    if (rows == tiled.rows) launch_tiled(queue, tiled, batches, 1);
  }
}

void MatmulLaunch::launch(Queue& queue, Buffer& partials) {
  cut_into_slices(1);
  lay_out_blocks(kWarps >> args_.gated);
  // Turing has too little shared memory for a tiled kernel with some types.
  const Tiling tiling = args_.rows > kFewRows ? quickest_tiling(queue.hardware(), args_) : Tiling{};
  if (tiling.kernel == nullptr) {
    launch_few(queue, ceil_div(args_.rows, kFewRows));
    return;
  }
  if (tiling.slices > 1) args_.partials = queue.reserve<float>(partials, partial_floats(args_));
  launch_tiled(queue, *tiling.kernel, ceil_div(args_.rows, tiling.kernel->rows), tiling.slices);
  if (tiling.slices == 1) return;
  const dim3 grid(ceil_div(args_.rows, 4 << args_.gated), args_.blocks);
  queue.launch(kAddSlices, grid, kThreads, args_);
}

}  // namespace bellpull::cuda
