#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

// The states of the Gated DeltaNet layers, as [state][layer].
class DeviceStates final : public States {
 public:
  DeviceStates(Queue& queue, const Spans& spans, std::span<const GatedDeltaNetSpec> layers,
               int count)
      : queue_(queue), spans_(spans) {
    for (const GatedDeltaNetSpec& r : layers) {
      GatedDeltaNetArgs& args = layers_.emplace_back();
      args.convolution = queue.keep(r.convolution, constants_.emplace_back());
      args.decay = queue.keep(r.decay, constants_.emplace_back());
      args.decay_bias = queue.keep(r.decay_bias, constants_.emplace_back());
      args.key_heads = r.key_heads;
      args.value_heads = r.value_heads;
      args.key_size = r.key_size;
      args.value_size = r.value_size;
      args.taps = r.taps;
      args.cycles_keys = r.cycles_keys ? 1 : 0;
      offsets_.push_back(stride_);
      stride_ += ((r.taps - 1) * r.channels()) + (r.value_heads * r.key_size * r.value_size);
    }
    memory_ = queue.zeroed(count * stride_ * sizeof(float));
  }

  void copy(int from, int to) override { queue_.copy(of(from), of(to), stride_ * sizeof(float)); }

  [[nodiscard]] Extents extents(int state) const override {
    return {std::span(reinterpret_cast<uint8_t*>(of(state)), stride_ * sizeof(float))};
  }

  void advance(const Window& window, int layer, RowBuffer& in, const RowBuffer& a,
               const RowBuffer& b, RowBuffer& out) override {
    GatedDeltaNetArgs args = layers_[layer];
    args.in = own(in).view();
    args.a = own(a).view();
    args.b = own(b).view();
    args.out = own(out).resize(queue_, own(in).count());
    args.spans = spans_.staged;
    args.states = of(0) + offsets_[layer];
    args.state_stride = stride_;
    const auto count = static_cast<unsigned>(window.spans.size());
    queue_.launch(kConv1d, dim3(count, (2 * args.key_heads) + args.value_heads),
                  round_up(std::max(args.key_size, args.value_size), kLanes), args);
    queue_.launch(kDeltaRule, dim3(count, args.value_heads, args.value_size / kWarps), kThreads,
                  args);
  }

 private:
  [[nodiscard]] float* of(int state) const {
    return reinterpret_cast<float*>(memory_.get()) + (state * stride_);
  }

  Queue& queue_;
  const Spans& spans_;  // of the window that is running
  std::vector<GatedDeltaNetArgs> layers_;
  std::vector<Buffer> constants_;
  std::vector<size_t> offsets_;
  size_t stride_ = 0;
  DeviceMemory memory_;
};

}  // namespace bellpull::cuda
