#pragma once

#include <algorithm>
#include <vector>

#include "backends/cuda/matmul.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/weights.h"
#include "model/expert_backend.h"
#include "model/require.h"

namespace bellpull::cuda {

static_assert(kExpertParts == kMlpParts && kUp == kGate + 1);

class DeviceRouter final : public ResidentRouter {
 public:
  DeviceRouter(Queue& queue, std::span<const MoESpec> layers)
      : queue_(queue),
        experts_(static_cast<int>(layers[0].experts.size())),
        used_(layers[0].used),
        up_(view_of(layers[0].experts[0][kUp].source)),
        down_(view_of(layers[0].experts[0][kDown].source)),
        specs_(layers),
        layers_(layers.size()),
        hidden_(up_.rows),
        results_(down_.rows) {
    require(experts_ <= kMaxExperts, "a GPU takes 1024 experts in a layer at most");
    for (const MoESpec& layer : layers) {
      for (const ExpertSpec& expert : layer.experts) {
        for (const Linear& part : expert) {
          up_.tile_bytes = std::max(up_.tile_bytes, tile_bytes_of(part.source.held_as));
        }
      }
    }
    down_.tile_bytes = up_.tile_bytes;
  }

  void route(int index, const RowBuffer& in, const RowBuffer& logits) override {
    layer_ = &layers_[index];
    spec_ = &specs_[index];
    in_ = &own(in);
    const int rows = in_->count();
    const int pairs = rows * used_;
    const int most = padded(rows) * used_;
    // No expert has more pairs than there are rows.
    const int size = rows <= kFewRows
                         ? kFewRows
                         : batch_rows(queue_.hardware(), up_.tile_bytes, most / experts_);
    layer_->chosen = queue_.result<int>(most);
    layer_->chosen.host = layer_->chosen.host.first(pairs);
    routes_ = {own(logits).view(),
               spec_->scales.empty() ? nullptr : queue_.stage(spec_->scales),
               layer_->chosen.device,
               queue_.reserve<float>(weights_, most),
               queue_.reserve<int>(pairs_, most),
               nullptr,
               std::min(most, experts_ + (most / size)),
               used_,
               spec_->renormalise ? 1 : 0,
               size,
               nullptr,
               1,
               1};
    if (const auto& sigmoid = spec_->sigmoid) {
      routes_.bias = queue_.stage(sigmoid->bias);
      routes_.groups = sigmoid->groups;
      routes_.groups_used = sigmoid->groups_used;
    }
    routes_.batches = queue_.reserve<Batch>(batches_, routes_.batch_count);
    queue_.launch(kRoute, ceil_div(padded(rows), kWarps), kThreads, routes_);
    if (rows > kWarps) queue_.launch(kBatchPairs, 1, kMaxThreads, routes_);
    hidden_.resize(queue_, most);
    results_.resize(queue_, most);
  }

  std::span<const int> chosen(int index) override {
    queue_.wait();
    return layers_[index].chosen.host;
  }

  void place(int index, std::span<const Expert> experts) override {
    std::vector<MatrixView> views;
    for (const Expert& expert : experts) {
      for (const auto& part : expert) views.push_back(own(*part));
    }
    layers_[index].experts = queue_.keep(views, layers_[index].table);
  }

  void run_experts() override {
    MatmulLaunch ups(*in_, false);
    ups.route(routes_.batches, routes_.pairs, layer_->experts + kGate, used_);
    ups.gate(up_, spec_->gating);
    ups.push(up_, hidden_.view());
    ups.launch_batches(queue_, routes_.batch_count, routes_.batch_rows, used_);
    MatmulLaunch downs(hidden_, false);
    downs.route(routes_.batches, routes_.pairs, layer_->experts + kDown, 1);
    downs.push(down_, results_.view());
    downs.launch_batches(queue_, routes_.batch_count, routes_.batch_rows, used_);
  }

  void combine(RowBuffer& sum, bool add) override {
    queue_.launch(kCombine, grid_for(in_->count(), own(sum).width()), kThreads,
                  {results_.view(), own(sum).resize(queue_, in_->count()), routes_.weights, used_,
                   add ? 1 : 0});
  }

 private:
  struct Layer {
    Buffer table{};
    const MatrixView* experts = nullptr;
    Result<int> chosen{};
  };

  Queue& queue_;
  int experts_;
  int used_;
  MatrixView up_, down_;  // for their shapes
  std::span<const MoESpec> specs_;
  std::vector<Layer> layers_;
  DeviceRows hidden_, results_;  // by pair
  Buffer weights_, pairs_, batches_;

  Layer* layer_ = nullptr;  // the one routed last
  const MoESpec* spec_ = nullptr;
  const DeviceRows* in_ = nullptr;
  RouteArgs routes_{};
};

}  // namespace bellpull::cuda
