// Operations on one row at a time.
#include "backends/cuda/kernels/tiles.cuh"

namespace bellpull::cuda {
namespace {

__global__ void move(const __grid_constant__ MoveArgs a) {
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  const float* from = a.in + ((a.rows == nullptr ? row : a.rows[row]) * a.in_stride);
  float value = from[(column / a.size * a.period) + a.first + (column % a.size)] * a.added;
  if (a.kept != 0) value += get(a.out, row, column) * a.kept;
  if (a.out.halves == nullptr) {
    a.out.floats[offset_of(a.out, row, column)] = value;
  } else {
    put(a.out, row, column, value);
  }
}

__global__ void copy(const __grid_constant__ CopyArgs a) {
  const size_t piece = (size_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (piece < a.pieces) static_cast<uint4*>(a.to)[piece] = static_cast<const uint4*>(a.from)[piece];
}

__global__ void embed(const __grid_constant__ EmbedArgs a) {
  const int first = column_index() * 8;
  if (first >= width_of(a.out)) return;
  const int token = a.tokens[block_x()];
  const int lane = (token % 8 * 4) + (first % kTile / 8);
  uint4 halves{};
  with_reader(a.table, lane, [&]<Layout L>(const TileReader<L>& reader) {
    Tile<L> tile;
    reader.load(tile_at(a.table, token / kTile, first / kTile), tile);
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      if (quarter == token % kTile / 8) halves = reader.halves(tile, quarter);
    }
  });
  const float factor = factor_of(a.table, token) * a.scale;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto half = static_cast<uint16_t>(word(halves, i / 2) >> (i % 2 * 16));
    put(a.out, block_x(), first + i, from_half(half) * factor);
  }
}

__global__ void __launch_bounds__(kMaxThreads) norm(const __grid_constant__ NormArgs a) {
  __shared__ float sums[kLanes];
  const int row = block_x();
  const int first = block_y() * a.size;
  const float* in = a.in.floats + offset_of(a.in, row, first);
  auto mean_of = [&](const auto& term) {
    float sum = 0;
#pragma unroll 4
    for (int i = thread_index(); i < a.size; i += block_threads()) sum += term(in[i]);
    return over_block<Sum>(sum, sums) / static_cast<float>(a.size);
  };
  const float mean = a.bias == nullptr ? 0 : mean_of([](float x) { return x; });
  const float factor =
      1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + a.epsilon);
  for (int i = thread_index(); i < a.size; i += block_threads()) {
    float value = (in[i] - mean) * factor * a.weight[(first % a.weights) + i];
    if (a.bias != nullptr) value += a.bias[(first % a.weights) + i];
    if (a.add != 0) value += get(a.out, row, first + i);
    put(a.out, row, first + i, value);
  }
}

__global__ void gather(const __grid_constant__ GatherArgs a) {
  const int column = column_index();
  if (column >= width_of(a.out) || a.columns[column] < -1) return;
  const auto from = static_cast<int>(a.columns[column]);
  put(a.out, block_x(), column, from < 0 ? 0 : get(a.in, block_x(), from));
}

__global__ void clamp(const __grid_constant__ ClampArgs a) {
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  put(a.out, block_x(), column, fminf(fmaxf(get(a.in, block_x(), column), a.least), a.most));
}

__global__ void activate_rows(const __grid_constant__ ActivateArgs a) {
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  const float gate = get(a.gate, row, width_of(a.gate) == 1 ? 0 : column);
  const float up = a.up.floats == nullptr ? 1 : get(a.up, row, column);
  put(a.out, row, column, activate(a.gating, gate, up));
}

}  // namespace

const Kernel<MoveArgs> kMove{address_of(move)};
const Kernel<CopyArgs> kCopy{address_of(copy)};
const Kernel<EmbedArgs> kEmbed{address_of(embed)};
const Kernel<NormArgs> kNorm{address_of(norm)};
const Kernel<GatherArgs> kGather{address_of(gather)};
const Kernel<ClampArgs> kClamp{address_of(clamp)};
const Kernel<ActivateArgs> kActivate{address_of(activate_rows)};

}  // namespace bellpull::cuda
