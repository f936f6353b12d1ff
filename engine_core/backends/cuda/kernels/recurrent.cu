// The recurrent layers, as model/spec.h describes them. A span's rows go one after another, so
// prefill leaves the state that decoding the same tokens would.
#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/sequence_kernels.h"

namespace bellpull::cuda {
namespace {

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

// Moves the drafts that the span confirms out of its state, and its own drafts in. Returns how many
// it confirms.
__device__ __forceinline__ int confirm_drafts(const GatedDeltaNetArgs& a, const SpanView& span,
                                              int channel, bool has_channel) {
  const float stored = state_of(a, span)[a.position_at];
  const float behind = span.position == 0 ? 0 : static_cast<float>(span.position) - stored;
  const int confirmed = 0 < behind && behind <= kMaxStateDrafts ? static_cast<int>(behind) : 0;
  if (has_channel) exchange_drafts(a, span, confirmed, channel, a.in, channel);
  if (const int head = block_y() - (2 * a.key_heads); thread_index() == 0 && head >= 0) {
    exchange_drafts(a, span, confirmed, width_of(a.in) + head, a.a, head);
    exchange_drafts(a, span, confirmed, width_of(a.in) + a.value_heads + head, a.b, head);
  }
  if (thread_index() == 0 && block_y() == 0) a.confirmed_counts[block_x()] = confirmed;
  return confirmed;
}

// A thread has one channel. Only a span's first block touches its state.
__global__ void __launch_bounds__(kMaxHeadSize, 1)
    conv1d(const __grid_constant__ GatedDeltaNetArgs a) {
  __shared__ float sums[kLanes];
  take_turn();
  const SpanView span = a.spans[block_x()];
  const int first = block_z() * kConvolvedRows;
  if (first >= span.rows) return;
  const int head = block_y();
  const int keyed = min(head, 2 * a.key_heads);
  const bool is_value = head >= 2 * a.key_heads;
  const bool has_channel = thread_index() < (is_value ? a.value_size : a.key_size);
  const int channel = (keyed * a.key_size) + ((head - keyed) * a.value_size) + thread_index();

  // The newest row is last, however many taps there are.
  const int unused = kMaxTaps - a.taps;
  auto for_taps = [&](int skipped, const auto& use) {
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      if (has_channel && i >= unused + skipped) use(i);
    }
  };
  auto history = [&](int i) -> float& {
    return state_of(a, span)[((i - unused - 1) * width_of(a.in)) + channel];
  };
  auto before = [&](int row, int i) {
    return get(a.in, span.first_row + row - kMaxTaps + i, channel);
  };
  float weights[kMaxTaps] = {};
  float rows[kMaxTaps] = {};
  for_taps(0,
           [&](int i) { weights[i] = a.convolution[((i - unused) * width_of(a.in)) + channel]; });
  if (first > 0) for_taps(1, [&](int i) { rows[i] = before(first, i); });
  if (first == 0 && span.position > 0) for_taps(1, [&](int i) { rows[i] = history(i); });
  const int confirmed = first == 0 ? confirm_drafts(a, span, channel, has_channel) : 0;

  const float length = head < a.key_heads ? 1 / sqrtf(static_cast<float>(a.key_size)) : 1;
  const int known_rows = span.rows - span.drafts;
  for (int row = first - confirmed; row < min(first + kConvolvedRows, span.rows); ++row) {
    const size_t at = offset_of(a.in, span.first_row + max(row, 0), channel);
    float* out = row < 0 ? confirmed_row(a, confirmed + row) + channel : a.convolved + at;
    float value = 0;
    for_taps(0, [&](int i) {
      rows[i] = i + 1 < kMaxTaps ? rows[(i + 1) % kMaxTaps] : *(row < 0 ? out : a.in.floats + at);
      value += weights[i] * rows[i];
    });
    if (first == 0 && row + 1 == known_rows) for_taps(1, [&](int i) { history(i) = rows[i]; });
    value *= sigmoid(value);
    if (!is_value) value *= length / sqrtf(over_block<Sum>(value * value, sums) + 1e-6F);
    if (has_channel) *out = value;
  }
  if (first == 0 && known_rows > kConvolvedRows) {
    for_taps(1, [&](int i) { history(i) = before(known_rows, i); });
  }
}

__device__ __forceinline__ float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Some rows of one head, in shared memory, so that the recurrence waits for no load. `Lanes` share
// a column of the state. Keys past the head's size are zero.
template <int Lanes>
struct Chunk {
  static constexpr int kKeys = Lanes * kLaneKeys;
  static constexpr int kColumns = kThreads / Lanes;
  static constexpr int kRows = kColumns;

  alignas(16) float queries[kRows][kKeys];
  alignas(16) float keys[kRows][kKeys];
  float values[kRows][kColumns];
  float kept[kRows], shares[kRows];

  // Rows below 0 are the confirmed drafts. A whole block calls it.
  __device__ __forceinline__ void load(const GatedDeltaNetArgs& a, const SpanView& span,
                                       int confirmed, int first, int count) {
    const int head = block_y();
    const int key_head =
        a.cycles_keys != 0 ? head % a.key_heads : head / (a.value_heads / a.key_heads);
    const int all_keys = a.key_heads * a.key_size;
    const int own = thread_index() / Lanes;
    const int index = first + own;
    if (own >= count) return;
    const int row = span.first_row + index;
    const float* in =
        index < 0 ? confirmed_row(a, confirmed + index) : a.convolved + offset_of(a.in, row, 0);
    const float decay = index < 0 ? in[width_of(a.in) + head] : get(a.a, row, head);
    const float share = index < 0 ? in[width_of(a.in) + a.value_heads + head] : get(a.b, row, head);
    const int lane = thread_index() % Lanes;
    float2 loaded[kLaneKeys];
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const float* query = in + (key_head * a.key_size) + (i * Lanes) + lane;
      loaded[i] = (i * Lanes) + lane < a.key_size ? float2{query[0], query[all_keys]} : float2{};
    }
#pragma unroll
    for (int at = lane; at < kColumns; at += Lanes) {
      const int column = min((block_z() * kColumns) + at, a.value_size - 1);
      values[own][at] = in[(2 * all_keys) + (head * a.value_size) + column];
    }
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      queries[own][(i * Lanes) + lane] = loaded[i].x;
      keys[own][(i * Lanes) + lane] = loaded[i].y;
    }
    if (lane != 0) return;
    kept[own] = expf(a.decay[head] * softplus(decay + a.decay_bias[head]));
    shares[own] = sigmoid(share);
  }
};

// A lane's part of one column of a head's state.
template <int Lanes>
class StateColumn {
 public:
  __device__ __forceinline__ void read(const float* from, int size) {
    for_fours([&](int i, int key) {
      if (key < size) fours_[i] = floats_at<4>(from + key);
    });
  }

  __device__ __forceinline__ void write(float* to, int size) const {
    for_fours([&](int i, int key) {
      if (key < size) *reinterpret_cast<Floats<4>*>(to + key) = fours_[i];
    });
  }

  // Returns the row's output.
  __device__ __forceinline__ float advance(const Chunk<Lanes>& chunk, int row) {
    const float kept = chunk.kept[row];
    const float known = dot(chunk.keys[row]) * kept;
    const float change = (chunk.values[row][thread_index() / Lanes] - known) * chunk.shares[row];
    for_fours([&](int i, int key) {
      const Floats<4> keys = floats_at<4>(chunk.keys[row] + key);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        fours_[i].at[j] = fmaf(keys.at[j], change, fours_[i].at[j] * kept);
    });
    return dot(chunk.queries[row]);
  }

 private:
  template <class Use>
  __device__ __forceinline__ static void for_fours(const Use& use) {
#pragma unroll
    for (int i = 0; i < kLaneKeys / 4; ++i) use(i, 4 * ((i * Lanes) + (thread_index() % Lanes)));
  }

  [[nodiscard]] __device__ __forceinline__ float dot(const float* with) const {
    Floats<4> sums{};
    for_fours([&](int i, int key) {
      const Floats<4> other = floats_at<4>(with + key);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.at[j] = fmaf(other.at[j], fours_[i].at[j], sums.at[j]);
    });
    return over_warp<Sum, Lanes>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]));
  }

  Floats<4> fours_[kLaneKeys / 4] = {};
};

template <int Lanes>
__global__ void __launch_bounds__(kThreads, 2)
    delta_rule(const __grid_constant__ GatedDeltaNetArgs a) {
  __shared__ Chunk<Lanes> chunk;
  __shared__ float outputs[chunk.kRows][chunk.kColumns];
  take_turn();
  const SpanView span = a.spans[block_x()];
  if (span.rows == 0) return;
  const int own = (block_z() * chunk.kColumns) + (thread_index() / Lanes);
  const int column = (block_y() * a.value_size) + own;
  const int size = own < a.value_size ? a.key_size : 0;
  float* stored = state_of(a, span) + ((a.taps - 1) * width_of(a.in)) + (column * a.key_size);
  StateColumn<Lanes> state;
  if (span.position > 0) state.read(stored, size);
  const int confirmed = a.confirmed_counts[block_x()];
  const int known_rows = span.rows - span.drafts;
  if (column == 0 && thread_index() == 0)
    state_of(a, span)[a.position_at] = static_cast<float>(span.position + known_rows);
  for (int first = -confirmed, count = 0; first < span.rows; first += count) {
    count = min(chunk.kRows, (first < known_rows ? known_rows : span.rows) - first);
    chunk.load(a, span, confirmed, first, count);
    __syncthreads();
#pragma unroll 4
    for (int row = 0; row < count; ++row) {
      const float out = state.advance(chunk, row);
      if (thread_index() % Lanes == 0) outputs[row][thread_index() / Lanes] = out;
    }
    if (first + count == known_rows) state.write(stored, size);
    __syncthreads();
    for (int at = thread_index(); at < count * chunk.kColumns; at += kThreads) {
      const int row = at / chunk.kColumns;
      const int dimension = (block_z() * chunk.kColumns) + (at % chunk.kColumns);
      if (first + row < 0 || dimension >= a.value_size) continue;
      put(a.out, span.first_row + first + row, (block_y() * a.value_size) + dimension,
          outputs[row][at % chunk.kColumns]);
    }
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
const Kernel<GatedDeltaNetArgs> kNarrowDeltaRule{address_of(delta_rule<kNarrowLanes>)};
const Kernel<GatedDeltaNetArgs> kWideDeltaRule{address_of(delta_rule<kLanes>)};
const Kernel<CausalConvArgs> kCausalConv{address_of(causal_conv)};

}  // namespace bellpull::cuda
