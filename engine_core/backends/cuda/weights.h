#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/kernels.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/slabs.h"
#include "model/backend.h"
#include "runtime/thread_pool.h"

namespace bellpull::cuda {

struct DeviceMatrix final : Matrix {
  MatrixView view{};
  const LowRankView* adapters = nullptr;  // by number, in the device's memory
  int adapter_count = 0;
  int most_rank = 0;
};

inline const MatrixView& own(const Matrix& matrix) {
  return static_cast<const DeviceMatrix&>(matrix).view;
}

// Brings matrices to a GPU, on copy streams beside the one that computes.
class WeightLoader {
 public:
  WeightLoader(int device, int threads) : device_(device), thread_pool_(threads) {}

  std::unique_ptr<DeviceMatrix> load(const Linear& linear);

 private:
  struct Channel {
    PinnedMemory staging;
    size_t bytes = 0;
    Stream stream = make_stream();
  };

  // `write` is given pinned memory to put the bytes into. It returns when the copy is complete.
  template <class Write>
  void send(uint8_t* to, size_t bytes, const Write& write);
  template <class T>
  const T* keep(const std::vector<T>& values);
  void load_adapters(DeviceMatrix& matrix, const Linear& linear);

  int device_;
  ThreadPool thread_pool_;
  Slabs<allocate> device_memory_;
  std::map<std::shared_ptr<const Codebook>, const uint8_t*> grids_;  // in the device's memory
  std::mutex mutex_;
  std::vector<Channel> idle_;
};

}  // namespace bellpull::cuda
