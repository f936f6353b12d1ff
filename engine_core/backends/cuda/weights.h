#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/kernels.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/slabs.h"
#include "model/backend.h"
#include "runtime/thread_pool.h"

namespace bellpull::cuda {

struct DeviceMatrix final : Matrix {
  explicit DeviceMatrix(uint8_t* start) : memory(start) {}

  uint8_t* memory;  // its strips, and then its bias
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

  static size_t bytes_of(const Linear& linear);
  [[nodiscard]] int threads() const { return thread_pool_.size(); }

  std::unique_ptr<DeviceMatrix> make_slot(size_t bytes);
  std::unique_ptr<DeviceMatrix> load(const Linear& linear);
  // Any thread may call it. It returns when the copy is complete.
  void fill(DeviceMatrix& slot, const Linear& linear, ThreadPool& thread_pool);
  // Repacks these experts into pinned memory, from where `fill` needs a single copy.
  void keep_in_host(std::span<const ExpertSpec> experts);

 private:
  struct Channel {
    PinnedMemory staging;
    size_t bytes = 0;
    Stream stream = make_stream();
  };

  // `write` is given pinned memory of the size `staged`, and returns where the bytes are.
  template <class Write>
  void send(uint8_t* to, size_t bytes, size_t staged, const Write& write);
  template <class T>
  const T* keep(const std::vector<T>& values);
  void load_adapters(DeviceMatrix& matrix, const Linear& linear);

  int device_;
  ThreadPool thread_pool_;
  Slabs<allocate> device_memory_;
  Slabs<allocate_pinned> host_memory_;
  std::map<std::pair<int64_t, const formats::File*>, const uint8_t*> in_host_;  // by offset
  std::mutex mutex_;
  std::vector<Channel> idle_;
};

}  // namespace bellpull::cuda
