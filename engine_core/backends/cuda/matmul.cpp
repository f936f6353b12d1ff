#include "backends/cuda/matmul.h"

#include <algorithm>
#include <limits>
#include <tuple>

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

int64_t cycles_to_add(size_t partial_floats) {
  return 3000 + (static_cast<int64_t>(partial_floats) / 400);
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
  if (rows == kFewRows) return launch_few(queue, batches);
  launch_tiled(queue, *std::ranges::find(kTiledMatmuls, rows, &TiledMatmul::rows), batches, 1);
}

void MatmulLaunch::launch(Queue& queue, Buffer& partials) {
  cut_into_slices(1);
  if (args_.rows <= kFewRows) return launch_few(queue, ceil_div(args_.rows, kFewRows));
  const Hardware& gpu = queue.hardware();
  const int blocks = lay_out_blocks(kWarps >> args_.gated);
  const int tiles = args_.weights[0].tiles;
  const int slices = ceil_div(tiles, args_.slice_tiles);  // that are not empty
  const size_t floats = size_t{kThreads} * blocks * args_.slices * args_.rows;

  auto is_in_fours = [](const RowsView& out) { return out.stride % 4 == 0; };
  const bool can_split =
      slices > 1 && floats <= kMaxPartialFloats && std::ranges::all_of(args_.outs, is_in_fours);

  // Blocks with fewer rows, or with one slice each, fill the GPU where large ones are too few.
  const TiledMatmul* best = nullptr;
  int64_t fewest = std::numeric_limits<int64_t>::max();
  bool is_split = false;
  for (const TiledMatmul& tiled : kTiledMatmuls) {
    for (const bool splits : {false, true}) {
      const int ring = tiled_ring_steps(gpu, args_, tiled.rows, !splits && args_.slices > 1);
      if (ring < 2 || (splits && !can_split)) continue;
      const int all = ceil_div(args_.rows, tiled.rows) * blocks;
      const int64_t own = splits
                              ? cycles(gpu, tiled.rows, ring, all * slices, args_.slice_tiles, 1) +
                                    cycles_to_add(floats)
                              : cycles(gpu, tiled.rows, ring, all, tiles, slices);
      if (own < fewest) std::tie(best, fewest, is_split) = std::tuple(&tiled, own, splits);
    }
  }
  // Turing has too little shared memory for some types.
  if (best == nullptr) return launch_few(queue, ceil_div(args_.rows, kFewRows));
  if (is_split) args_.partials = queue.reserve<float>(partials, floats);
  launch_tiled(queue, *best, ceil_div(args_.rows, best->rows), is_split ? slices : 1);
  if (!is_split) return;
  queue.launch(kAddSlices, dim3(ceil_div(args_.rows, 4 << args_.gated), blocks), kThreads, args_);
}

}  // namespace bellpull::cuda
