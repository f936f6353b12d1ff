// The two products of LoRA adapters.
#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {
namespace {

__device__ __forceinline__ float code_at(const uint8_t* codes, size_t index, int is_int8) {
  if (is_int8 != 0) return reinterpret_cast<const int8_t*>(codes)[index];
  return from_half(reinterpret_cast<const uint16_t*>(codes)[index]);
}

__global__ void shrink(const __grid_constant__ LowRankArgs a) {
  take_turn();
  const AdaptedRow use = a.uses[block_x()];
  if (use.adapter >= a.adapters) return;
  const LowRankView view = a.views[use.adapter];
  const int k = (block_y() * kWarps) + warp_index();
  if (k >= view.rank) return;
  float sum = 0;
  for (int column = lane_index(); column < width_of(a.in); column += kLanes)
    sum += code_at(view.a, (k * a.in.stride) + column, view.is_int8) * get(a.in, use.row, column);
  sum = over_warp<Sum>(sum);
  if (lane_index() == 0)
    a.products[(block_x() * a.most_rank) + k] = sum * view.units[k] * use.scale;
}

__global__ void expand(const __grid_constant__ LowRankArgs a) {
  if (!take_turn(a.in)) return;
  const int row = block_x();
  const int column = column_index();
  if (column >= a.outputs) return;
  float total = -0.0F;  // which changes no bit of a row that has no adapter
  for (int at = a.first_uses[row]; at < a.first_uses[row + 1]; ++at) {
    if (a.uses[at].adapter >= a.adapters) continue;
    const LowRankView view = a.views[a.uses[at].adapter];
    const size_t first = (static_cast<size_t>(column / kLowRankStrip) * view.rank * kLowRankStrip) +
                         (column % kLowRankStrip);
    for (int k = 0; k < view.rank; ++k) {
      total += code_at(view.b, first + (static_cast<size_t>(k) * kLowRankStrip), view.is_int8) *
               a.products[(at * a.most_rank) + k];
    }
  }
  a.addends[(static_cast<size_t>(row) * a.outputs) + column] = total;
}

}  // namespace

const Kernel<LowRankArgs> kShrink{address_of(shrink)};
const Kernel<LowRankArgs> kExpand{address_of(expand)};

}  // namespace bellpull::cuda
