// Ends a tiled matmul whose blocks had a slice each.
#include "backends/cuda/kernels/matmul.cuh"
#include "backends/cuda/kernels/norm.cuh"

namespace bellpull::cuda {
namespace {

// For four columns, from `own` on among those of the matmul's block y. Returns what it writes.
template <class Columns>
__device__ __forceinline__ Floats<4> finish(const MatmulArgs& a, const Columns& columns, int row,
                                            int y, int own) {
  const int slices = ceil_div(a.weights[0].tiles, a.slice_tiles);  // that are not empty
  Floats<4> values = columns.before(row);
  values += columns.results(row, [&](int part) {
    const float* first = partials_of(a, row, y, 0) + (part * kThreads / 2) + own;
    Floats<4> each[kWarps] = {};
#pragma unroll
    for (int slice = 0; slice < kWarps; ++slice) {
      if (slice < slices) each[slice] = floats_at<4>(first + (slice * kThreads));
    }
#pragma unroll
    for (int slice = 1; slice < kWarps; ++slice) each[0] += each[slice];
    return each[0];
  });
  columns.write(row, values);
  return values;
}

__global__ void __launch_bounds__(kThreads, 2) add_slices(const __grid_constant__ MatmulArgs a) {
  let_next_start();
  const Work work(a, 1);
  const int own = (thread_index() * 4) & (block_columns(a) - 1);
  const int row = ((block_x() * kThreads) + thread_index()) * 4 / block_columns(a);
  const OutputColumns<4> columns(a, work.matrices, work.matrix_index,
                                 (work.matrix_block * block_columns(a)) + own);
  const bool has_work = columns.exist() && row < *a.in.count;
  wait_for_previous();
  if (has_work) finish(a, columns, row, block_y(), own);
}

__global__ void __launch_bounds__(kMaxThreads)
    add_slices_and_norm(const __grid_constant__ AddSlicesAndNormArgs a) {
  __shared__ float sums[kLanes];
  let_next_start();
  const Norm<false> norm(a.norm, 0);
  const int own = 4 * thread_index();
  auto columns_at = [&](int at) {
    return OutputColumns<4, Finish::Plain>(a.matmul, a.matmul.weights, 0, at);
  };
  const auto columns = columns_at(own);
  if (!take_turn(a.norm.out)) return;
  Floats<4> values{};
  if (columns.exist())
    values = finish(a.matmul, columns, block_x(), own / kThreads, own % kThreads);
#pragma unroll 1
  for (int at = own + (4 * block_threads()); at < a.norm.size; at += 4 * block_threads()) {
    finish(a.matmul, columns_at(at), block_x(), at / kThreads, at % kThreads);
  }
  norm.apply(values, sums);
}

}  // namespace

const Kernel<MatmulArgs> kAddSlices{address_of(add_slices)};
const Kernel<AddSlicesAndNormArgs> kAddSlicesAndNorm{address_of(add_slices_and_norm)};

}  // namespace bellpull::cuda
