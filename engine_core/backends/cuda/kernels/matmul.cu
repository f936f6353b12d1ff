// Every matmul, for prefill and decode alike: one kernel, so that both give a row the same bits.
//
// A warp multiplies one strip's slice, which is every so many tiles, by up to 32 rows. Weights are
// the 16-row operand of `mma`, so a lone row of activations is padded to 8 and not to 16. The
// slices' sums are then added in order.
#include "backends/cuda/kernels/tiles.cuh"

namespace bellpull::cuda {
namespace {

constexpr int kOctets = kBlockRows / 8;
constexpr int kSumsStride = kTile + 4;  // which puts a warp's writes in different banks

// How many tiles a warp loads ahead, which keeps memory busy: as many as fit in the registers of
// two blocks.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kCodedAhead = 2;
#else
constexpr int kCodedAhead = 3;
#endif

using Sums = float[kOctets][2][4];

// Where a lane reads its activations: eight columns of one row of each octet.
struct Inputs {
  const uint4* start;
  uint32_t offsets[kOctets];
  int rows;
};

// Both operands give a lane's first four columns to one `mma` and the rest to the next. That is not
// the order that `mma` documents, but it pairs the same columns, so the sum is the same.
template <Layout L>
__device__ __forceinline__ void accumulate(const TileReader<L>& reader, const MatrixView& matrix,
                                           int strip, int slice, int slices, const Inputs& in,
                                           Sums& sums) {
  // A compact tile is decoded as it is loaded, and most of its words are in the cache by then.
  constexpr int kPlainAhead = L == Layout::Halves ? 2 : kCodedAhead;
  constexpr int kAhead = L == Layout::Compact ? 1 : kPlainAhead;
  Tile<L> ahead[kAhead];
  TilePlace next = tile_at(matrix, strip, slice);
  const int step = slices * matrix.tile_bytes;
  auto advance = [&] { next = {next.bytes + step, next.index + slices}; };
  const uint4* columns = in.start + (slice * 4);
  int left = ceil_div(matrix.tiles - slice, slices);
#pragma unroll
  for (int i = 0; i < kAhead; ++i, advance()) {
    if (i < left) reader.load(next, ahead[i]);
  }
#pragma unroll 1
  while (left > 0) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i, --left, advance(), columns += slices * 4) {
      if (left <= 0) break;
      uint4 b[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet * 8 < in.rows) b[octet] = columns[in.offsets[octet]];
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 upper = reader.halves(ahead[i], 2 * half);
        const uint4 lower = reader.halves(ahead[i], (2 * half) + 1);
        if (half == 1 && left > kAhead) reader.load(next, ahead[i]);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          if (octet * 8 >= in.rows) break;
          mma(sums[octet][half], {upper.x, lower.x, upper.y, lower.y}, {b[octet].x, b[octet].y});
          mma(sums[octet][half], {upper.z, lower.z, upper.w, lower.w}, {b[octet].z, b[octet].w});
        }
      }
    }
  }
}

// What one block works on.
struct Work {
  const MatrixView* matrices;
  const int* pairs;  // or null
  int matrix_index;
  int first_row, rows;
  int first_strip;
  int slices;
  int strip_warps;  // of one strip, or of a gate's strip and the up projection's together

  [[nodiscard]] __device__ __forceinline__ int row(int index) const {
    return pairs == nullptr ? first_row + index : pairs[first_row + index];
  }
};

__device__ __forceinline__ Work find_work(const MatmulArgs& a) {
  Work work{};
  while (block_y() >= a.ends[work.matrix_index]) ++work.matrix_index;
  work.slices = a.slices[work.matrix_index];
  work.strip_warps = work.slices * (a.gated != 0 ? 2 : 1);
  const int first_block = work.matrix_index == 0 ? 0 : a.ends[work.matrix_index - 1];
  work.first_strip = (block_y() - first_block) * (kWarps / work.strip_warps);
  if (a.batches == nullptr) {
    work.matrices = &a.weights[work.matrix_index];
    work.first_row = block_x() * kBlockRows;
    work.rows = min(kBlockRows, a.rows - work.first_row);
  } else {
    const Batch batch = a.batches[block_x()];
    work.matrices = a.experts + (batch.expert * kExpertParts);
    work.pairs = a.pairs;
    work.first_row = batch.first;
    work.rows = work.matrices->data == nullptr ? 0 : batch.count;
  }
  return work;
}

using Partials = float[kWarps][kBlockRows][kSumsStride];

__device__ __forceinline__ void matmul_slice(const MatmulArgs& a, const Work& work,
                                             Partials& partials) {
  const int warp = warp_index();
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const MatrixView& matrix = work.matrices[warp % work.strip_warps / work.slices];
  const int strip = work.first_strip + (warp / work.strip_warps);
  if (strip >= strips_of(matrix)) return;

  Inputs in{reinterpret_cast<const uint4*>(a.in.halves) + t, {}, work.rows};
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = work.row(min((octet * 8) + g, work.rows - 1)) / a.pairs_per_row;
    in.offsets[octet] = row * (width_of(a.in) / 8);
  }
  Sums sums = {};
  with_reader(matrix, lane_index(), [&](const auto& reader) {
    accumulate(reader, matrix, strip, warp % work.slices, work.slices, in, sums);
  });
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (octet * 8 >= work.rows) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      partials[warp][(octet * 8) + (2 * t) + (i % 2)][g + (i / 2 * 8)] = sums[octet][i / 4][i % 4];
    }
  }
}

// A warp takes one row of one strip at a time, with an output for each lane.
__device__ __forceinline__ void add_slices(const MatmulArgs& a, const Work& work,
                                           const Partials& partials) {
  const RowsView& out = a.outs[work.matrix_index];
  for (int item = warp_index(); item < kWarps / work.strip_warps * work.rows; item += kWarps) {
    const int strip = item / work.rows;
    const int index = item % work.rows;
    const int column = ((work.first_strip + strip) * kTile) + lane_index();
    if (column >= width_of(out)) continue;
    const int row = work.row(index);
    auto total = [&](int part) {
      const MatrixView& matrix = work.matrices[part];
      const int first = (strip * work.strip_warps) + (part * work.slices);
      float sum = 0;
      for (int slice = 0; slice < work.slices; ++slice) {
        sum += partials[first + slice][index][lane_index()];
      }
      sum *= factor_of(matrix, column) * kHalfUnit;
      if (matrix.bias != nullptr) sum += matrix.bias[column];
      const float* addends = a.addends[work.matrix_index + part];
      return addends == nullptr ? sum : sum + addends[offset_of(out, row, column)];
    };
    float value = total(0);
    if (a.gated != 0) value = activate(a.gating, value, total(1));
    if (a.add != 0) value += get(out, row, column);
    put(out, row, column, value);
  }
}

__global__ void __launch_bounds__(kThreads, 2) matmul(const __grid_constant__ MatmulArgs a) {
  __shared__ Partials partials;
  {
    const Work work = find_work(a);
    if (work.rows == 0) return;
    matmul_slice(a, work, partials);
  }
  __syncthreads();
  add_slices(a, find_work(a), partials);  // found anew, which spares the loop some registers
}

}  // namespace

const Kernel<MatmulArgs> kMatmul{address_of(matmul)};

}  // namespace bellpull::cuda
