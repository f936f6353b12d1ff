// The matmul for a few rows, whose speed is that of reading the weights.
//
// A warp multiplies one slice of a strip, and the block adds up the slices. Weights are the 16-row
// operand of `mma`, so a lone row of activations is padded to 8 and not to 16.
#include <utility>

#include "backends/cuda/kernels/matmul.cuh"

namespace bellpull::cuda {
namespace {

using Sums = float[2][4];

// A warp's sums take the place of its ring. The padding puts its writes in different banks.
using Partials = float[kFewRows][kTile + 4];
static_assert(sizeof(Partials) <= 16 * kFewestRingPieces);

template <Layout L>
__device__ __forceinline__ void accumulate(const MatmulArgs& a, const Work& work,
                                           TileStream<L> weights, int first, int end, uint4* ring,
                                           Sums& sums) {
  const int step_pieces = a.step_pieces + (min(a.rows, kFewRows) * kInputPieces);
  const int ahead = a.ring_steps * kStepTiles;
  InputStream<kFewRows, kLanes> inputs(a, work, first, end);
  // The weights begin to arrive while the kernels before this one still run.
  uint4* step = ring;
#pragma unroll 1
  for (int tile = first; tile < min(end, first + ahead); tile += kStepTiles, step += step_pieces) {
    weights.copy_step(step);
  }
  wait_for_previous();
  step = ring;
#pragma unroll 1
  for (int tile = first; tile < first + ahead; tile += kStepTiles, step += step_pieces) {
    if (tile < end) inputs.copy_step(step + a.step_pieces);
    commit_copies();
  }
  const uint4* ring_end = std::exchange(step, ring);
#pragma unroll 1
  for (int tile = first; tile < end; tile += kStepTiles) {
    wait_for_copies(a.ring_steps - 1);
    __syncwarp();
    [[maybe_unused]] constexpr int kUnrolled = L == Layout::Compact ? 1 : kStepTiles;
#pragma unroll kUnrolled
    for (int own = 0; own < kStepTiles; ++own) {
      multiply(weights.read(step, tile, own), inputs.read(step + a.step_pieces, own, 0), sums[0],
               sums[1]);
    }
    __syncwarp();
    if (tile + ahead < end) {
      weights.copy_step(step);
      inputs.copy_step(step + a.step_pieces);
    } else {
      let_next_start();
    }
    commit_copies();
    step = step + step_pieces == ring_end ? ring : step + step_pieces;
  }
}

__global__ void __launch_bounds__(kThreads, 2) matmul(const __grid_constant__ MatmulArgs a) {
  const Work work(a, kFewRows);
  if (work.rows <= 0) return take_turn();
  const int ring_pieces = ring_pieces_of(a);
  uint4* rings = dynamic_shared(size_t{16} * kWarps * ring_pieces);
  auto partials = [&](int warp) -> Partials& {
    return *reinterpret_cast<Partials*>(rings + (warp * ring_pieces));
  };
  // A strip's warps, with those of the up projection's strip after a gate's.
  const int strip_warps = a.slices << a.gated;
  const int own = warp_index() & (strip_warps - 1);
  const int strip = ((work.matrix_block * kWarps) + warp_index()) / strip_warps;
  const OutputColumns<1> column(a, work.matrices, work.matrix_index,
                                (strip * kTile) + lane_index());

  const MatrixView& matrix = work.matrices[own < a.slices ? 0 : 1];
  const int first = (own & (a.slices - 1)) * a.slice_tiles;
  const int end = min(first + a.slice_tiles, matrix.tiles);
  Sums sums = {};
  if (strip < strips_of(matrix)) {
    with_reader(matrix, lane_index(), [&]<Layout L>(const TileReader<L>& reader) {
      accumulate(a, work, TileStream<L>(reader, matrix, strip, first, end), first, end,
                 rings + (warp_index() * ring_pieces), sums);
    });
  }
  take_turn();
  const bool has_output = column.exist() && own < work.rows;
  Floats<1> value = has_output ? column.before(work.row(own)) : Floats<1>{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    partials(warp_index())[(lane_index() % 4 * 2) + (i % 2)][(lane_index() / 4) + (i / 2 * 8)] =
        sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int index = own; has_output && index < work.rows; index += strip_warps) {
    if (index != own) value = column.before(work.row(index));
    value += column.results(work.row(index), [&](int part) {
      const int first_warp = warp_index() - own + (part * a.slices);
      Floats<1> sum{};
#pragma unroll
      for (int slice = 0; slice < kWarps; ++slice) {
        if (slice < a.slices) sum.at[0] += partials(first_warp + slice)[index][lane_index()];
      }
      return sum;
    });
    column.write(work.row(index), value);
  }
}

}  // namespace

const Kernel<MatmulArgs> kMatmul{address_of(matmul)};

}  // namespace bellpull::cuda
