// Operations on one row at a time.
#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda/kernels/tiles.cuh"

namespace bellpull::cuda {
namespace {

__global__ void move(const __grid_constant__ MoveArgs a) {
  if (!take_turn(a.out)) return;
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  const float* from = a.in + ((a.rows == nullptr ? row : a.rows[row]) * a.in_stride);
  float value = from[(column / a.size * a.period) + a.first + (column % a.size)] * a.added;
  if (a.kept != 0) value += get(a.out, row, column) * a.kept;
  put(a.out, row, column, value);
}

__global__ void copy(const __grid_constant__ CopyArgs a) {
  take_turn();
  const size_t piece = (size_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (piece < a.pieces) static_cast<uint4*>(a.to)[piece] = static_cast<const uint4*>(a.from)[piece];
}

__global__ void embed(const __grid_constant__ EmbedArgs a) {
  if (!take_turn(a.out)) return;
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
      const uint4 own = reader.halves(tile, quarter);
      if (quarter == token % kTile / 8) halves = own;
    }
  });
  const float factor = factor_of(a.table, token) * a.scale;
  auto scaled = [&](uint32_t half) { return from_half(static_cast<uint16_t>(half)) * factor; };
  auto four = [&](uint32_t low, uint32_t high) {
    return Floats<4>{scaled(low), scaled(low >> 16U), scaled(high), scaled(high >> 16U)};
  };
  put(a.out, block_x(), first, four(halves.x, halves.y));
  put(a.out, block_x(), first + 4, four(halves.z, halves.w));
}

#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900)
constexpr int kNormBlocks = 2;  // most others have threads for only one
#else
constexpr int kNormBlocks = 1;
#endif

template <bool kIsShort>
__global__ void __launch_bounds__(kIsShort ? kThreads : kMaxThreads, kIsShort ? 4 : kNormBlocks)
    norm(const __grid_constant__ NormArgs a) {
  __shared__ float sums[kLanes];
  let_next_start();
  const int index = kIsShort ? (block_y() * kWarps) + warp_index() : block_y();
  if (kIsShort && index * a.size >= width_of(a.in)) return wait_for_previous();
  const Norm<kIsShort> run(a, index * a.size);
  if (take_turn(a.out)) run.apply(run.input(run.own()), sums);
}

__global__ void gather(const __grid_constant__ GatherArgs a) {
  if (!take_turn(a.out)) return;
  const int column = column_index();
  if (column >= width_of(a.out) || a.columns[column] < -1) return;
  const auto from = static_cast<int>(a.columns[column]);
  put(a.out, block_x(), column, from < 0 ? 0 : get(a.in, block_x(), from));
}

__global__ void clamp(const __grid_constant__ ClampArgs a) {
  if (!take_turn(a.out)) return;
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  put(a.out, block_x(), column, fminf(fmaxf(get(a.in, block_x(), column), a.least), a.most));
}

__global__ void activate_rows(const __grid_constant__ ActivateArgs a) {
  if (!take_turn(a.out)) return;
  const int row = block_x();
  const int column = column_index();
  if (column >= width_of(a.out)) return;
  const float gate = get(a.gate, row, width_of(a.gate) == 1 ? 0 : column);
  const float up = a.up.floats == nullptr ? 1 : get(a.up, row, column);
  put(a.out, row, column, activate<1>(a.gating, {gate}, {up}));
}

}  // namespace

const Kernel<MoveArgs> kMove{address_of(move)};
const Kernel<CopyArgs> kCopy{address_of(copy)};
const Kernel<EmbedArgs> kEmbed{address_of(embed)};
const Kernel<NormArgs> kNorm{address_of(norm<false>)};
const Kernel<NormArgs> kShortNorm{address_of(norm<true>)};
const Kernel<GatherArgs> kGather{address_of(gather)};
const Kernel<ClampArgs> kClamp{address_of(clamp)};
const Kernel<ActivateArgs> kActivate{address_of(activate_rows)};

}  // namespace bellpull::cuda
