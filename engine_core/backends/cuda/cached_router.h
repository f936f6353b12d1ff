#pragma once

#include <cstring>

#include "backends/cpu/rows.h"
#include "backends/cuda/library.h"
#include "backends/cuda/rows.h"
#include "backends/cuda/strips.h"
#include "backends/cuda/transfers.h"
#include "runtime/clock.h"

namespace bellpull::cuda {

// With an expert cache, a layer's rows go to the host's router. That computes the misses on the
// CPU, and meanwhile has the GPU multiply the hits.
class DeviceCachedRouter final : public CachedRouter {
 public:
  // `busy_ns` grows by the time for which the experts are computed.
  DeviceCachedRouter(Queue& queue, const ExpertOptions& options, int64_t& busy_ns,
                     std::span<const MoESpec> layers, const ExpertFiles& files, int slots)
      : queue_(queue),
        busy_ns_(busy_ns),
        transfers_(queue),
        host_(options.make_host_router(strips_, layers, files, slots)),
        in_(layers[0].experts[0][kDown].source.rows),
        logits_(static_cast<int>(layers[0].experts.size())),
        sum_(in_.width()),
        device_sum_(in_.width()) {}

  void route(int layer, const RowBuffer& in, const RowBuffer& logits) override {
    const Bytes both = transfers_.read({floats_of(own(in)), floats_of(own(logits))});
    const uint8_t* next = both.data();
    for (cpu::HostRows* rows : {&in_, &logits_}) {
      rows->resize(own(in).count());
      const size_t row_bytes = rows->width() * sizeof(float);
      for (int row = 0; row < rows->count(); ++row, next += row_bytes)
        std::memcpy(rows->row(row), next, row_bytes);
    }
    const Timed timed{busy_ns_};
    host_->route(layer, in_, logits_);
  }

  std::span<const int> chosen(int layer) override { return host_->chosen(layer); }

  [[nodiscard]] bool has_own_memory() const override { return true; }

  std::vector<size_t> fill(std::span<const CacheEntry> entries) override {
    const Timed timed{busy_ns_};
    return host_->fill(entries);
  }

  void run_experts(std::span<const CacheEntry> entries) override {
    const Timed timed{busy_ns_};
    host_->run_experts(entries);
  }

  void combine(RowBuffer& sum, bool add) override {
    const Timed timed{busy_ns_};
    host_->combine(sum_, false);
    const int rows = sum_.count();
    const int width = sum_.width();  // whole tiles, so the host's rows have no padding
    const RowsView from = device_sum_.resize(queue_, rows);
    const std::span<uint8_t> to = floats_of(device_sum_);
    transfers_.write({reinterpret_cast<const uint8_t*>(sum_.row(0)), to.size()}, {to});
    queue_.launch(kMove, grid_for(rows, width), kThreads,
                  {from.floats, from.stride, nullptr, own(sum).resize(queue_, rows), 0, width,
                   width, add ? 1.0F : 0.0F, 1, 0});
  }

 private:
  struct Timed {
    int64_t& total_ns;
    int64_t start_ns = now_ns();
    ~Timed() { total_ns += now_ns() - start_ns; }
  };

  static std::span<uint8_t> floats_of(const DeviceRows& rows) {
    return {reinterpret_cast<uint8_t*>(rows.view().floats), rows.size() * sizeof(float)};
  }

  Queue& queue_;
  int64_t& busy_ns_;
  Transfers transfers_;
  DeviceStrips strips_;
  std::unique_ptr<CachedRouter> host_;
  cpu::HostRows in_, logits_, sum_;
  DeviceRows device_sum_;
};

}  // namespace bellpull::cuda
