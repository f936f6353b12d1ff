// The matmul for many rows.
//
// A block multiplies eight strips by its rows, a step of 64 columns at a time. With a gate, the
// first four warps have its strips, and the others those of the up projection.
#include "backends/cuda/kernels/matmul.cuh"

namespace bellpull::cuda {
namespace {

template <int Rows>
using Sums = float[2][Rows / 8][4];

// A block's sums in shared memory. Columns swap places, for a warp's writes to fall in different
// banks.
class Totals {
 public:
  __device__ __forceinline__ explicit Totals(uint4* at) : all_(reinterpret_cast<float*>(at)) {}

  [[nodiscard]] __device__ __forceinline__ float& at(int row, int column) const {
    return all_[(row * kThreads) + (column ^ ((row & 6) * 4))];
  }

  // Calls use(sum, its total) for each of this lane's.
  template <int Rows, class Use>
  __device__ __forceinline__ void for_sums(Sums<Rows>& sums, const Use& use) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float* first = &at((lane_index() % 4 * 2) + (i % 2),
                         (warp_index() * kTile) + (lane_index() / 4) + (i / 2 * 8));
#pragma unroll
      for (int octet = 0; octet < Rows / 8; ++octet) {
        use(sums[i / 4][octet][i % 4], first[octet * 8 * kThreads]);
      }
    }
  }

 private:
  float* all_;
};

// ptxas would put a plain move between two `warpgroup_mma`s, and then run them all one by one.
__device__ __forceinline__ void copy_by_arithmetic(Fragments& weights) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint4& v = weights.of[i / 2][i % 2];
    v = {subtract_halves(v.x, 0), subtract_halves(v.y, 0), subtract_halves(v.z, 0),
         subtract_halves(v.w, 0)};
  }
}

// On Hopper it only starts the work.
template <int Rows>
__device__ __forceinline__ void multiply_tile(Fragments& weights,
                                              const InputStream<Rows, kThreads>& inputs,
                                              const uint4* step, int tile, Sums<Rows>& sums) {
  if (has_warpgroups()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pin(weights.of[i % 2][i / 2]);
    begin_warpgroup_mmas();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      warpgroup_mma(sums[i % 2], weights.of[i % 2][i / 2], step + (tile * 4) + (i / 2 * 2));
    }
    commit_warpgroup_mmas();
  } else {
#pragma unroll
    for (int octet = 0; octet < Rows / 8; ++octet) {
      multiply(weights, inputs.read(step, tile, octet), sums[0][octet], sums[1][octet]);
    }
  }
}

// Keeps the rings full, and multiplies what arrives in them.
template <int Rows, Layout L>
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const MatmulArgs& a, const Work& work, TileStream<L> weights,
                                      int first, int end, uint4* shared)
      : a_(a), weights_(weights), inputs_(a, work, first, end), shared_(shared), end_(end) {
    const int ahead = a.ring_steps - 1;
    // The weights begin to arrive while the kernels before this one still run.
#pragma unroll 1
    for (int step = 0; step < ahead && first + (step * kStepTiles) < end; ++step) {
      weights_.copy_step(weights_at(step));
    }
    wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) {
      if (first + (step * kStepTiles) < end) inputs_.copy_step(inputs_at(step));
      commit_copies();
    }
    free_ = ahead;
    begin_step(first);
  }

  // On Hopper, the sums are not complete when it returns.
  __device__ __forceinline__ void step(int tile, Sums<Rows>& sums) {
    wait_for_warpgroup_mmas<0>();
    block_barrier();
    multiply_tile<Rows>(first_, inputs_, inputs_at(own_), 0, sums);
    Fragments second = read(tile, 1);
    multiply_tile<Rows>(second, inputs_, inputs_at(own_), 1, sums);
    if (tile + ((a_.ring_steps - 1) * kStepTiles) < end_) {
      inputs_.copy_step(inputs_at(free_));
      weights_.copy_step(weights_at(free_));
    } else {
      let_next_start();
    }
    commit_copies();
    wait_for_warpgroup_mmas<1>();
    free_ = own_;
    own_ = own_ + 1 == a_.ring_steps ? 0 : own_ + 1;
    begin_step(tile + kStepTiles);
  }

 private:
  // The tensor cores still work on the step before.
  __device__ __forceinline__ void begin_step(int tile) {
    wait_for_copies(a_.ring_steps - 2);
    publish_to_warpgroups();
    __syncwarp();
    first_ = read(tile, 0);
  }

  [[nodiscard]] __device__ __forceinline__ uint4* inputs_at(int place) const {
    return shared_ + (place * Rows * kInputPieces);
  }
  [[nodiscard]] __device__ __forceinline__ uint4* weights_at(int place) const {
    return inputs_at(a_.ring_steps) + (((place * kWarps) + warp_index()) * a_.step_pieces);
  }
  [[nodiscard]] __device__ __forceinline__ Fragments read(int tile, int own) const {
    Fragments fragments = weights_.read(weights_at(own_), tile, own);
    if constexpr (bits_of(L) == 16) copy_by_arithmetic(fragments);
    return fragments;
  }

  const MatmulArgs& a_;
  TileStream<L> weights_;
  InputStream<Rows, kThreads> inputs_;
  uint4* shared_;
  int end_;
  Fragments first_;
  int own_ = 0, free_;  // places in the rings
};

template <int Rows, Layout L>
__device__ __forceinline__ void accumulate(const MatmulArgs& a, Pipeline<Rows, L> pipeline,
                                           int first, int end, const Totals& totals) {
#pragma unroll 1
  for (int slice = first; slice < end; slice += a.slice_tiles) {
    Sums<Rows> sums = {};
    totals.for_sums<Rows>(sums, [](float& sum, float&) { pin(sum); });
#pragma unroll 1
    for (int tile = slice; tile < min(slice + a.slice_tiles, end); tile += kStepTiles) {
      pipeline.step(tile, sums);
    }
    wait_for_warpgroup_mmas<0>();
    totals.for_sums<Rows>(sums, [](float& sum, float&) { pin(sum); });
    if (slice == first) {
      block_barrier();  // the totals may take the place of the rings
      totals.for_sums<Rows>(sums, [](float sum, float& total) { total = sum; });
    } else {
      totals.for_sums<Rows>(sums, [](float sum, float& total) { total += sum; });
    }
  }
}

// A thread has `Count` columns of every so many rows.
template <int Count, Finish kFinish>
__device__ __forceinline__ void write_outputs(const MatmulArgs& a, const Work& work,
                                              const Totals& totals) {
  constexpr int kAtOnce = kFinish == Finish::Any ? 1 : 8;
  const int own = (thread_index() * Count) & (block_columns(a) - 1);
  const int apart = Count << a.gated;
  const OutputColumns<Count, kFinish> columns(a, work.matrices, work.matrix_index,
                                              (work.matrix_block * block_columns(a)) + own);
  __syncthreads();
  if (!columns.exist()) return;
#pragma unroll 1
  for (int first = thread_index() * Count / block_columns(a); first < work.rows;
       first += kAtOnce * apart) {
    int rows[kAtOnce];
    Floats<Count> values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) rows[i] = work.row(min(first + (i * apart), work.rows - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = columns.before(rows[i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      values[i] += columns.results(rows[i], [&](int part) {
        const int index = min(first + (i * apart), work.rows - 1);
        return floats_at<Count>(&totals.at(index, own + (part * kThreads / 2)));
      });
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + (i * apart) < work.rows) columns.write(rows[i], values[i]);
    }
  }
}

__device__ __forceinline__ void write_partials(const MatmulArgs& a, int first_row, int rows,
                                               const Totals& totals) {
  const int own = thread_index() * 4 % kThreads;
  __syncthreads();
#pragma unroll 4
  for (int index = thread_index() * 4 / kThreads; index < rows; index += 4) {
    *reinterpret_cast<Floats<4>*>(partials_of(a, first_row + index, block_y(), block_z()) + own) =
        floats_at<4>(&totals.at(index, own));
  }
}

template <int Rows>
__device__ __forceinline__ void run_block(const MatmulArgs& a) {
  const Work work(a, Rows);
  if (work.rows <= 0) return take_turn();
  const int strips = kWarps >> a.gated;
  const MatrixView& matrix = work.matrices[warp_index() < strips ? 0 : 1];
  // A warp with no strip repeats the last one, since its warpgroup needs it.
  const int strip =
      min((work.matrix_block * strips) + (warp_index() & (strips - 1)), strips_of(matrix) - 1);
  const int first = block_z() * a.slice_tiles;
  const int end = a.partials == nullptr ? matrix.tiles : min(first + a.slice_tiles, matrix.tiles);
  const int ring_bytes = a.ring_steps * tiled_step_bytes(a, Rows);
  const int totals_at = a.partials == nullptr && a.slices > 1 ? ring_bytes : 0;
  uint4* shared = dynamic_shared(max(ring_bytes, totals_at + totals_bytes(Rows)));
  const Totals totals(shared + (totals_at / 16));
  with_reader(matrix, lane_index(), [&]<Layout L>(const TileReader<L>& reader) {
    const TileStream<L> weights(reader, matrix, strip, first, end);
    accumulate(a, Pipeline<Rows, L>(a, work, weights, first, end, shared), first, end, totals);
  });
  if (a.partials != nullptr) return write_partials(a, work.first_row, work.rows, totals);
  if (width_of(a.outs[work.matrix_index]) % 4 != 0)
    return write_outputs<1, Finish::Any>(a, work, totals);
  switch (finish_of(a, work)) {
    case Finish::Plain: return write_outputs<4, Finish::Plain>(a, work, totals);
    case Finish::Silu: return write_outputs<4, Finish::Silu>(a, work, totals);
    case Finish::Any: return write_outputs<4, Finish::Any>(a, work, totals);
  }
}

// Without warpgroups, the largest blocks need too many registers. Their kernel is then empty, which
// the host can tell by the threads that it takes.
constexpr bool is_compiled(int rows) { return rows <= 64 || kMayHaveWarpgroups; }

template <int Rows>
__global__ void __launch_bounds__(is_compiled(Rows) ? kThreads : kLanes, 1)
    tiled_matmul(const __grid_constant__ MatmulArgs a) {
  if constexpr (is_compiled(Rows)) run_block<Rows>(a);
}

}  // namespace

const TiledMatmul kTiledMatmuls[3]{{{address_of(tiled_matmul<32>)}, 32},
                                   {{address_of(tiled_matmul<64>)}, 64},
                                   {{address_of(tiled_matmul<128>)}, 128}};

}  // namespace bellpull::cuda
