#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "backends/cuda/runtime.h"
#include "backends/cuda/slabs.h"
#include "backends/cuda/strip_kernel.h"

namespace bellpull::cuda {

// A GPU as a StripDevice. It has a stream of its own, and starts its work at once.
class DeviceStrips final : public cpu::StripDevice {
 public:
  DeviceStrips() = default;
  DeviceStrips(const DeviceStrips&) = delete;
  DeviceStrips& operator=(const DeviceStrips&) = delete;
  // After an error on the host, a copy may still be on its way.
  ~DeviceStrips() override { static_cast<void>(cudaStreamSynchronize(stream_.get())); }

  uint8_t* allocate(size_t bytes) override {
    return memory_.emplace_back(cuda::allocate(bytes)).get();
  }

  uint8_t* staging(size_t bytes) override {
    synchronize();
    if (staging_bytes_ < bytes) {
      staging_ = allocate_pinned(std::bit_ceil(bytes));
      staging_bytes_ = std::bit_ceil(bytes);
    }
    return staging_.get();
  }

  void copy(const uint8_t* from, uint8_t* to, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_.get()));
  }

  void start(const cpu::RowMatmuls& all) override {
    if (std::exchange(is_running_, true)) synchronize();
    inputs_.reserve(all.each.size_bytes() + all.blocks.size_bytes() + all.outliers.size_bytes() +
                    all.floats.size_bytes() + (4 * kAlignment));
    results_.reserve(all.results * sizeof(float));
    size_t used = 0;
    auto place = [&]<class T>(std::span<const T> values) {
      const size_t at = std::exchange(used, used + round_up(values.size_bytes(), kAlignment));
      std::ranges::copy(values, reinterpret_cast<T*>(inputs_.host.get() + at));
      return reinterpret_cast<const T*>(inputs_.device.get() + at);
    };
    StripArgs args{place(all.each), place(all.blocks), place(all.outliers), place(all.floats),
                   reinterpret_cast<float*>(results_.device.get())};
    copy(inputs_.host.get(), inputs_.device.get(), used);
    const int strips = std::ranges::max(all.each, {}, &cpu::RowMatmul::strip_count).strip_count;
    void* argument = &args;
    check(cudaLaunchKernel(kStrips.address, dim3(all.each.size(), strips), kLanes, &argument, 0,
                           stream_.get()));
    check(cudaMemcpyAsync(results_.host.get(), results_.device.get(), all.results * sizeof(float),
                          cudaMemcpyDeviceToHost, stream_.get()));
  }

  const float* wait() override {
    synchronize();
    is_running_ = false;
    return reinterpret_cast<const float*>(results_.host.get());
  }

 private:
  // Pinned memory, and as much on the device.
  struct Mirror {
    PinnedMemory host;
    DeviceMemory device;
    size_t bytes = 0;

    void reserve(size_t wanted) {
      if (wanted <= bytes) return;
      *this = {};
      wanted += wanted / 2;
      *this = {allocate_pinned(wanted), cuda::allocate(wanted), wanted};
    }
  };

  void synchronize() const { check(cudaStreamSynchronize(stream_.get())); }

  std::vector<DeviceMemory> memory_;
  PinnedMemory staging_;
  size_t staging_bytes_ = 0;
  Mirror inputs_, results_;
  bool is_running_ = false;
  Stream stream_ = make_stream();
};

}  // namespace bellpull::cuda
