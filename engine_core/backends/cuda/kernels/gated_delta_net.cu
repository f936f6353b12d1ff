// Gated DeltaNet, as model/spec.h describes it. A span's rows go one after another, so prefill
// leaves the state that decoding the same tokens would.
#include "backends/cuda/kernels/common.cuh"

namespace bellpull::cuda {
namespace {

constexpr int kLaneKeys = kMaxHeadSize / kLanes;

__device__ __forceinline__ float* state_of(const GatedDeltaNetArgs& a, const SpanView& span) {
  return a.states + (span.state * a.state_stride);
}

// A thread has one channel.
__global__ void __launch_bounds__(kMaxHeadSize)
    conv1d(const __grid_constant__ GatedDeltaNetArgs a) {
  __shared__ float sums[kLanes];
  const SpanView span = a.spans[block_x()];
  const int head = block_y();
  const int keyed = min(head, 2 * a.key_heads);
  const bool is_value = head >= 2 * a.key_heads;
  const bool has_channel = thread_index() < (is_value ? a.value_size : a.key_size);
  const int channel = (keyed * a.key_size) + ((head - keyed) * a.value_size) + thread_index();
  const int channels = width_of(a.in);
  float* history = state_of(a, span);

  // The newest row is last, however many taps there are.
  const int unused = kMaxTaps - a.taps;
  float weights[kMaxTaps] = {};
  float rows[kMaxTaps] = {};
#pragma unroll
  for (int i = 0; i < kMaxTaps; ++i) {
    if (!has_channel || i < unused) continue;
    weights[i] = a.convolution[((i - unused) * channels) + channel];
    if (i > unused && span.position > 0) rows[i] = history[((i - unused - 1) * channels) + channel];
  }
  const float length = head < a.key_heads ? 1 / sqrtf(static_cast<float>(a.key_size)) : 1;
  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    float value = 0;
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      if (!has_channel || i < unused) continue;
      rows[i] = i + 1 < kMaxTaps ? rows[(i + 1) % kMaxTaps] : get(a.in, row, channel);
      value += weights[i] * rows[i];
    }
    value *= sigmoid(value);
    if (!is_value) value *= length / sqrtf(over_block<Sum>(value * value, sums) + 1e-6F);
    if (has_channel) a.in.floats[offset_of(a.in, row, channel)] = value;
  }
#pragma unroll
  for (int i = 0; i < kMaxTaps; ++i) {
    if (has_channel && i > unused) history[((i - unused - 1) * channels) + channel] = rows[i];
  }
}

__device__ __forceinline__ float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

__global__ void __launch_bounds__(kThreads, 2)
    delta_rule(const __grid_constant__ GatedDeltaNetArgs a) {
  const SpanView span = a.spans[block_x()];
  const int head = block_y();
  const int column = (head * a.value_size) + (block_z() * kWarps) + warp_index();
  const int key_head =
      a.cycles_keys != 0 ? head % a.key_heads : head / (a.value_heads / a.key_heads);
  const int all_keys = a.key_heads * a.key_size;
  float* stored = state_of(a, span) + ((a.taps - 1) * width_of(a.in)) + (column * a.key_size);
  auto for_keys = [&](const auto& use) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int key = (i * kLanes) + lane_index();
      if (key >= a.key_size) break;
      use(i, key);
    }
  };

  float state[kLaneKeys] = {};
  if (span.position > 0) for_keys([&](int i, int key) { state[i] = stored[key]; });
  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    const float* queries = a.in.floats + offset_of(a.in, row, key_head * a.key_size);
    const float* keys = queries + all_keys;
    const float kept = expf(a.decay[head] * softplus(get(a.a, row, head) + a.decay_bias[head]));
    float known = 0;
    for_keys([&](int i, int key) {
      state[i] *= kept;
      known += keys[key] * state[i];
    });
    const float value = get(a.in, row, (2 * all_keys) + column);
    const float change = (value - over_warp<Sum>(known)) * sigmoid(get(a.b, row, head));
    float out = 0;
    for_keys([&](int i, int key) {
      state[i] += keys[key] * change;
      out += queries[key] * state[i];
    });
    out = over_warp<Sum>(out);
    if (lane_index() == 0) put(a.out, row, column, out);
  }
  for_keys([&](int i, int key) { stored[key] = state[i]; });
}

}  // namespace

const Kernel<GatedDeltaNetArgs> kConv1d{address_of(conv1d)};
const Kernel<GatedDeltaNetArgs> kDeltaRule{address_of(delta_rule)};

}  // namespace bellpull::cuda
