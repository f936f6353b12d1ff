// The steps for hyper-connections; see model/spec.h.
#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {
namespace {

__global__ void mean_of_streams(const __grid_constant__ StreamsArgs a) {
  if (!take_turn(a.out)) return;
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  float sum = 0;
  for (int at = column; at < width_of(a.a); at += width_of(a.out)) sum += get(a.a, block_x(), at);
  put(a.out, block_x(), column, sum * a.scale);
}

__global__ void spread_to_streams(const __grid_constant__ StreamsArgs a) {
  if (!take_turn(a.out)) return;
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  const float weight = get(a.b, row, column / width_of(a.a)) * a.scale;
  const float before = a.add != 0 ? get(a.out, row, column) : 0;
  put(a.out, row, column, before + (get(a.a, row, column % width_of(a.a)) * weight));
}

__global__ void match_streams(const __grid_constant__ StreamsArgs a) {
  __shared__ float sums[kLanes];
  if (!take_turn(a.out)) return;
  const int row = block_x();
  const int width = width_of(a.a) / width_of(a.out);
  float sum = 0;
  for (int at = thread_index(); at < width; at += kThreads) {
    sum += get(a.a, row, (block_y() * width) + at) * get(a.b, row, (block_y() * width) + at);
  }
  const float x = over_block<Sum>(sum, sums) / sqrtf(static_cast<float>(width));
  const float root = x == 0 ? 0 : sqrtf(fmaxf(fabsf(x), 1e-6F));
  if (thread_index() == 0) put(a.out, row, block_y(), x < 0 ? -root : root);
}

}  // namespace

const Kernel<StreamsArgs> kMeanOfStreams{address_of(mean_of_streams)};
const Kernel<StreamsArgs> kSpreadToStreams{address_of(spread_to_streams)};
const Kernel<StreamsArgs> kMatchStreams{address_of(match_streams)};

}  // namespace bellpull::cuda
