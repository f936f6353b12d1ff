#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

// Laid out as [state][layer].
class DeviceStates final : public States {
 public:
  DeviceStates(Queue& queue, std::span<const GatedDeltaNetSpec> layers, int count) : queue_(queue) {
    auto constant = [&](const std::vector<float>& values) {
      return queue.keep(values, constants_.emplace_back());
    };
    for (const GatedDeltaNetSpec& r : layers) {
      layers_.push_back({{},
                         {},
                         {},
                         {},
                         nullptr,
                         constant(r.convolution),
                         constant(r.decay),
                         constant(r.decay_bias),
                         nullptr,
                         0,
                         r.key_heads,
                         r.value_heads,
                         r.key_size,
                         r.value_size,
                         r.taps,
                         r.cycles_keys ? 1 : 0});
      offsets_.push_back(stride_);
      stride_ += ((r.taps - 1) * r.channels()) + (r.value_heads * r.key_size * r.value_size);
    }
    memory_ = queue.zeroed(std::max(count, 1) * stride_ * sizeof(float));
  }

  void copy(int from, int to) { queue_.copy(of(from), of(to), stride_ * sizeof(float)); }

  void advance(const Spans& spans, int layer, DeviceRows& in, const DeviceRows& a,
               const DeviceRows& b, DeviceRows& out) {
    GatedDeltaNetArgs args = layers_[layer];
    args.in = in.view();
    args.a = a.view();
    args.b = b.view();
    args.out = out.resize(queue_, in.count());
    args.spans = spans.staged;
    args.states = of(0) + offsets_[layer];
    args.state_stride = stride_;
    const auto count = static_cast<unsigned>(spans.all.size());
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
  std::vector<GatedDeltaNetArgs> layers_;
  std::vector<Buffer> constants_;
  std::vector<size_t> offsets_;
  size_t stride_ = 0;
  DeviceMemory memory_;
};

}  // namespace bellpull::cuda
