// The recurrent layers, as model/spec.h describes them. A span's rows go one after another, so
// prefill leaves the state that decoding the same tokens would.
#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/sequence_kernels.h"

namespace bellpull::cuda {
namespace {

constexpr int kLaneKeys = kMaxHeadSize / kLanes;

__device__ __forceinline__ float* state_of(const GatedDeltaNetArgs& a, const SpanView& span) {
  return a.states + (span.state * a.state_stride);
}

__device__ __forceinline__ float* confirmed_row(const GatedDeltaNetArgs& a, int row) {
  return a.confirmed + (static_cast<size_t>((block_x() * kMaxStateDrafts) + row) * a.draft_floats);
}

// Takes one column of the confirmed drafts out of the state, and puts that of this span's in.
__device__ __forceinline__ void exchange_drafts(const GatedDeltaNetArgs& a, const SpanView& span,
                                                int confirmed, int column, const RowsView& from,
                                                int from_column) {
  float* kept = state_of(a, span) + a.drafts_at + column;
  const int first = span.first_row + span.rows - span.drafts;
  for (int row = 0; row < kMaxStateDrafts; ++row, kept += a.draft_floats) {
    if (row < confirmed) confirmed_row(a, row)[column] = *kept;
    if (row < span.drafts) *kept = get(from, first + row, from_column);
    if (row >= span.drafts && span.position == 0) *kept = 0;  // it was another sequence's
  }
}

// A thread has one channel.
__global__ void __launch_bounds__(kMaxHeadSize)
    conv1d(const __grid_constant__ GatedDeltaNetArgs a) {
  __shared__ float sums[kLanes];
  take_turn();
  const SpanView span = a.spans[block_x()];
  if (span.rows == 0) return;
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
  const float behind =
      span.position == 0 ? 0 : static_cast<float>(span.position) - history[a.position_at];
  const int confirmed = 0 < behind && behind <= kMaxStateDrafts ? static_cast<int>(behind) : 0;
  if (has_channel) exchange_drafts(a, span, confirmed, channel, a.in, channel);
  if (thread_index() == 0 && is_value) {
    exchange_drafts(a, span, confirmed, channels + head - keyed, a.a, head - keyed);
    exchange_drafts(a, span, confirmed, channels + a.value_heads + head - keyed, a.b, head - keyed);
  }
  if (thread_index() == 0 && head == 0) a.confirmed_counts[block_x()] = confirmed;

  for (int row = -confirmed; row < span.rows; ++row) {
    float* in = row < 0 ? confirmed_row(a, confirmed + row)
                        : a.in.floats + offset_of(a.in, span.first_row + row, 0);
    float value = 0;
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      if (!has_channel || i < unused) continue;
      rows[i] = i + 1 < kMaxTaps ? rows[(i + 1) % kMaxTaps] : in[channel];
      value += weights[i] * rows[i];
      if (i > unused && row + 1 == span.rows - span.drafts)
        history[((i - unused - 1) * channels) + channel] = rows[i];
    }
    value *= sigmoid(value);
    if (!is_value) value *= length / sqrtf(over_block<Sum>(value * value, sums) + 1e-6F);
    if (has_channel) in[channel] = value;
  }
}

__device__ __forceinline__ float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

__global__ void __launch_bounds__(kThreads, 2)
    delta_rule(const __grid_constant__ GatedDeltaNetArgs a) {
  take_turn();
  const SpanView span = a.spans[block_x()];
  if (span.rows == 0) return;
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
  const int confirmed = a.confirmed_counts[block_x()];
  const int known_rows = span.rows - span.drafts;
  if (column == 0 && lane_index() == 0)
    state_of(a, span)[a.position_at] = static_cast<float>(span.position + known_rows);
  for (int index = -confirmed; index < span.rows; ++index) {
    const int row = span.first_row + index;
    const float* in =
        index < 0 ? confirmed_row(a, confirmed + index) : a.in.floats + offset_of(a.in, row, 0);
    const float decay = index < 0 ? in[width_of(a.in) + head] : get(a.a, row, head);
    const float share = index < 0 ? in[width_of(a.in) + a.value_heads + head] : get(a.b, row, head);
    const float* queries = in + (key_head * a.key_size);
    const float* keys = queries + all_keys;
    const float kept = expf(a.decay[head] * softplus(decay + a.decay_bias[head]));
    float known = 0;
    for_keys([&](int i, int key) {
      state[i] *= kept;
      known += keys[key] * state[i];
    });
    const float value = in[(2 * all_keys) + column];
    const float change = (value - over_warp<Sum>(known)) * sigmoid(share);
    float out = 0;
    for_keys([&](int i, int key) {
      state[i] += keys[key] * change;
      out += queries[key] * state[i];
    });
    out = over_warp<Sum>(out);
    if (lane_index() == 0 && index >= 0) put(a.out, row, column, out);
    if (index + 1 == known_rows) for_keys([&](int i, int key) { stored[key] = state[i]; });
  }
}

__global__ void causal_conv(const __grid_constant__ CausalConvArgs a) {
  take_turn();
  const SpanView span = a.spans[block_x()];
  if (span.rows == 0) return;
  const int channel = column_index();
  const int channels = width_of(a.in);
  if (channel >= channels) return;
  float* ring = a.states + (span.state * a.state_stride) + channel;
  for (int row = 0; row < a.ring_rows && span.position == 0; ++row) ring[row * channels] = 0;
  for (int index = 0; index < span.rows; ++index) {
    const int row = span.first_row + index;
    const float newest = get(a.in, row, channel);
    float sum = newest * a.weights[((a.taps - 1) * channels) + channel];
    for (int tap = 0; tap + 1 < a.taps; ++tap) {
      const int at = span.position + index - ((a.taps - 1 - tap) * a.dilation);
      if (at >= 0) sum += ring[at % a.ring_rows * channels] * a.weights[(tap * channels) + channel];
    }
    ring[(span.position + index) % a.ring_rows * channels] = newest;
    put(a.out, row, channel, get(a.out, row, channel) + (sum * sigmoid(sum)));
  }
}

}  // namespace

const Kernel<GatedDeltaNetArgs> kConv1d{address_of(conv1d)};
const Kernel<GatedDeltaNetArgs> kDeltaRule{address_of(delta_rule)};
const Kernel<CausalConvArgs> kCausalConv{address_of(causal_conv)};

}  // namespace bellpull::cuda
