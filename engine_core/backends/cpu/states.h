#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/rows.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

inline ptrdiff_t history_floats(const GatedDeltaNetSpec& r) {
  return ptrdiff_t{r.taps - 1} * r.channels();
}
inline ptrdiff_t head_floats(const GatedDeltaNetSpec& r) {
  return ptrdiff_t{r.key_size} * r.value_size;
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A decay that is almost 0 becomes 0, or the state would turn subnormal, which is slow.
inline float share_kept(float exponent) { return exponent < -40 ? 0 : std::exp(exponent); }

// The states of the Gated DeltaNet layers, as [state][layer], and the work of advancing them.
class HostStates final : public States {
 public:
  HostStates(const Kernels& kernels, ThreadPool& thread_pool,
             std::span<const GatedDeltaNetSpec> layers, int count)
      : kernels_(kernels.sequence),
        thread_pool_(thread_pool),
        layers_(layers.begin(), layers.end()),
        offsets_{0} {
    for (const GatedDeltaNetSpec& r : layers) {
      offsets_.push_back(offsets_.back() + history_floats(r) + (r.value_heads * head_floats(r)));
    }
    memory_ = std::make_unique<Mapping>(count * offsets_.back() * sizeof(float));
  }

  void copy(int from, int to) override {
    thread_pool_.run(static_cast<int>(layers_.size()), [&](int layer, int) {
      std::copy(of(from, layer), of(from, layer + 1), of(to, layer));
    });
  }

  [[nodiscard]] Extents extents(int state) const override {
    return {std::span(reinterpret_cast<uint8_t*>(of(state, 0)), offsets_.back() * sizeof(float))};
  }

  void advance(const Window& window, int layer, RowBuffer& in, const RowBuffer& a,
               const RowBuffer& b, RowBuffer& out) override {
    const GatedDeltaNetSpec& r = layers_[layer];
    const auto spans = static_cast<int>(window.spans.size());
    for (const Span& span : window.spans) {
      if (span.position == 0) std::fill(of(span.state, layer), of(span.state, layer + 1), 0.0F);
    }
    thread_pool_.run(spans * ((2 * r.key_heads) + r.value_heads), [&](int task, int) {
      conv1d(window.spans[task % spans], layer, task / spans, own(in));
    });
    own(out).resize(own(in).count());
    thread_pool_.run(spans * r.value_heads, [&](int task, int) {
      const Span& span = window.spans[task % spans];
      const ptrdiff_t head = task / spans;
      const ptrdiff_t key_head =
          r.cycles_keys ? head % r.key_heads : head / (r.value_heads / r.key_heads);
      std::vector<float> kept(span.rows);
      std::vector<float> written(span.rows);
      for (int row = 0; row < span.rows; ++row) {
        kept[row] = share_kept(
            r.decay[head] * softplus(own(a).row(span.first_row + row)[head] + r.decay_bias[head]));
        written[row] = 1 / (1 + std::exp(-own(b).row(span.first_row + row)[head]));
      }
      const float* first = own(in).row(span.first_row);
      const ptrdiff_t keys = ptrdiff_t{r.key_heads} * r.key_size;
      kernels_.delta_rule(
          {.queries = first + (key_head * r.key_size),
           .keys = first + keys + (key_head * r.key_size),
           .values = first + (2 * keys) + (head * r.value_size),
           .row_stride = own(in).stride(),
           .kept = kept.data(),
           .written = written.data(),
           .count = span.rows,
           .key_size = r.key_size,
           .value_size = r.value_size,
           .state = of(span.state, layer) + history_floats(r) + (head * head_floats(r)),
           .out = own(out).row(span.first_row) + (head * r.value_size),
           .out_stride = own(out).stride()});
    });
  }

 private:
  // A layer's state is the convolution's last input rows, and then each value head's matrix.
  [[nodiscard]] float* of(int state, int layer) const {
    return reinterpret_cast<float*>(memory_->data()) + (state * offsets_.back()) + offsets_[layer];
  }

  // Heads are numbered through the queries, the keys and the values.
  void conv1d(const Span& span, int layer, int head, HostRows& in) const {
    const GatedDeltaNetSpec& r = layers_[layer];
    const int keyed = std::min(head, 2 * r.key_heads);
    const ptrdiff_t channel =
        (ptrdiff_t{keyed} * r.key_size) + (ptrdiff_t{head - keyed} * r.value_size);
    const bool is_value = head >= 2 * r.key_heads;
    const float length = head < r.key_heads ? 1 / std::sqrt(static_cast<float>(r.key_size)) : 1;
    kernels_.conv1d({.rows = in.row(span.first_row) + channel,
                     .row_stride = in.stride(),
                     .count = span.rows,
                     .size = is_value ? r.value_size : r.key_size,
                     .weights = r.convolution.data() + channel,
                     .history = of(span.state, layer) + channel,
                     .channels = r.channels(),
                     .taps = r.taps,
                     .length = is_value ? 0 : length});
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  std::vector<GatedDeltaNetSpec> layers_;
  std::vector<ptrdiff_t> offsets_;  // of each layer, and then of the next state
  std::unique_ptr<Mapping> memory_;
};

}  // namespace bellpull::cpu
