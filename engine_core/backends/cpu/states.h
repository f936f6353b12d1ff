#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/delta_net.h"

namespace bellpull::cpu {

// The states of the recurrent layers, as [state][layer].
class HostStates final : public States {
 public:
  HostStates(const Kernels& kernels, ThreadPool& thread_pool, std::span<const RecurrentSpec> layers,
             int count)
      : kernels_(kernels.sequence),
        thread_pool_(thread_pool),
        delta_net_(kernels.sequence, thread_pool),
        layers_(layers.begin(), layers.end()),
        offsets_{0} {
    for (const RecurrentSpec& layer : layers)
      offsets_.push_back(offsets_.back() + state_floats(layer));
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
    delta_net_.run(std::get<GatedDeltaNetSpec>(layers_[layer]), window, begin(window, layer),
                   own(in), own(a), own(b), own(out));
  }

  void convolve(const Window& window, int layer, const RowBuffer& in, RowBuffer& out) override {
    const auto& c = std::get<CausalConvSpec>(layers_[layer]);
    const std::vector<float*> rings = begin(window, layer);
    thread_pool_.run(static_cast<int>(rings.size()), [&](int index, int) {
      const Span& span = window.spans[index];
      auto in_ring = [&](ptrdiff_t at) { return rings[index] + (at % c.ring_rows() * c.channels); };
      for (int row = 0; row < span.rows; ++row) {
        const float* newest = own(in).row(span.first_row + row);
        std::array<const float*, kMaxTaps> rows{};
        for (int tap = 0; tap < c.taps; ++tap) {
          const int at = span.position + row - ((c.taps - 1 - tap) * c.dilation);
          if (at >= 0) rows[tap] = tap + 1 == c.taps ? newest : in_ring(at);
        }
        kernels_.convolve(rows.data(), c.weights.data(), c.taps, c.channels,
                          own(out).row(span.first_row + row));
        std::copy_n(newest, c.channels, in_ring(span.position + row));
      }
    });
  }

 private:
  [[nodiscard]] float* of(int state, int layer) const {
    return reinterpret_cast<float*>(memory_->data()) + (state * offsets_.back()) + offsets_[layer];
  }

  // Each span's state of this layer, which is cleared at position 0.
  [[nodiscard]] std::vector<float*> begin(const Window& window, int layer) const {
    std::vector<float*> states;
    for (const Span& span : window.spans) {
      states.push_back(of(span.state, layer));
      if (span.position == 0) std::fill(states.back(), of(span.state, layer + 1), 0.0F);
    }
    return states;
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  DeltaNetRunner delta_net_;
  std::vector<RecurrentSpec> layers_;
  std::vector<ptrdiff_t> offsets_;  // of each layer, and then of the next state
  std::unique_ptr<Mapping> memory_;
};

}  // namespace bellpull::cpu
