#pragma once

#include <algorithm>
#include <span>
#include <variant>
#include <vector>

#include "backends/cuda/rows.h"
#include "backends/cuda/spans.h"

namespace bellpull::cuda {

// The states of the recurrent layers, as [state][layer].
class DeviceStates final : public States {
 public:
  DeviceStates(Queue& queue, const Spans& spans, std::span<const RecurrentSpec> layers, int count)
      : queue_(queue), spans_(spans) {
    for (const RecurrentSpec& layer : layers) {
      std::visit([&](const auto& spec) { layers_.emplace_back(arguments_of(spec)); }, layer);
      offsets_.push_back(stride_);
      stride_ += state_floats(layer);
    }
    memory_ = queue.zeroed(count * stride_ * sizeof(float));
  }

  void copy(int from, int to) override { queue_.copy(of(from), of(to), stride_ * sizeof(float)); }

  [[nodiscard]] Extents extents(int state) const override {
    return {std::span(reinterpret_cast<uint8_t*>(of(state)), stride_ * sizeof(float))};
  }

  void advance(const Window& window, int layer, RowBuffer& in, const RowBuffer& a,
               const RowBuffer& b, RowBuffer& out) override {
    auto args = bound<GatedDeltaNetArgs>(layer, in);
    args.a = own(a).view();
    args.b = own(b).view();
    args.out = own(out).resize(queue_, own(in).count());
    const auto count = static_cast<unsigned>(padded(static_cast<int>(window.spans.size())));
    args.confirmed =
        queue_.reserve<float>(confirmed_, size_t{count} * kMaxStateDrafts * args.draft_floats);
    args.confirmed_counts = queue_.reserve<int>(confirmed_counts_, count);
    args.convolved = queue_.reserve<float>(convolved_, own(in).size());
    const int rows = std::ranges::max(window.spans, {}, &Span::rows).rows;
    queue_.launch(
        kConv1d,
        dim3(count, (2 * args.key_heads) + args.value_heads, ceil_div(rows, kConvolvedRows)),
        round_up(std::max(args.key_size, args.value_size), kLanes), args);
    const bool is_narrow = args.key_size <= kNarrowLanes * kLaneKeys;
    const int columns = kThreads / (is_narrow ? kNarrowLanes : kLanes);
    queue_.launch(is_narrow ? kNarrowDeltaRule : kWideDeltaRule,
                  dim3(count, args.value_heads, ceil_div(args.value_size, columns)), kThreads,
                  args);
  }

  void convolve(const Window& window, int layer, const RowBuffer& in, RowBuffer& out) override {
    auto args = bound<CausalConvArgs>(layer, in);
    args.out = own(out).view();
    queue_.launch(kCausalConv, grid_for(static_cast<int>(window.spans.size()), own(in).width()),
                  kThreads, args);
  }

 private:
  GatedDeltaNetArgs arguments_of(const GatedDeltaNetSpec& r) {
    GatedDeltaNetArgs args{};
    args.convolution = queue_.keep(r.convolution, constants_.emplace_back());
    args.decay = queue_.keep(r.decay, constants_.emplace_back());
    args.decay_bias = queue_.keep(r.decay_bias, constants_.emplace_back());
    args.position_at = static_cast<int>(r.position_at());
    args.drafts_at = static_cast<int>(r.drafts_at());
    args.draft_floats = r.draft_floats();
    args.key_heads = r.key_heads;
    args.value_heads = r.value_heads;
    args.key_size = r.key_size;
    args.value_size = r.value_size;
    args.taps = r.taps;
    args.cycles_keys = r.cycles_keys ? 1 : 0;
    return args;
  }

  CausalConvArgs arguments_of(const CausalConvSpec& c) {
    CausalConvArgs args{};
    args.weights = queue_.keep(c.weights, constants_.emplace_back());
    args.taps = c.taps;
    args.dilation = c.dilation;
    args.ring_rows = c.ring_rows();
    return args;
  }

  // A layer's arguments, with its input and its states in the window that is running.
  template <class Args>
  [[nodiscard]] Args bound(int layer, const RowBuffer& in) const {
    Args args = std::get<Args>(layers_[layer]);
    args.in = own(in).view();
    args.spans = spans_.staged;
    args.states = of(0) + offsets_[layer];
    args.state_stride = stride_;
    return args;
  }

  [[nodiscard]] float* of(int state) const {
    return reinterpret_cast<float*>(memory_.get()) + (state * stride_);
  }

  Queue& queue_;
  const Spans& spans_;  // of the window that is running
  std::vector<std::variant<GatedDeltaNetArgs, CausalConvArgs>> layers_;
  Buffer convolved_, confirmed_, confirmed_counts_;
  std::vector<Buffer> constants_;
  std::vector<size_t> offsets_;
  size_t stride_ = 0;
  DeviceMemory memory_;
};

}  // namespace bellpull::cuda
