#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "backends/cuda/graphs.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/runtime.h"

namespace bellpull::cuda {

// Device memory that only grows, and forgets its contents when it does.
struct Buffer {
  DeviceMemory memory;
  size_t bytes = 0;
};

// What kernels write to `device`, the host finds in `host` after the next wait.
template <class T>
struct Result {
  T* device = nullptr;
  std::span<const T> host;
};

struct Hardware {
  int multiprocessors;
  int shared_bytes;  // that a block may have
  int most_tiled_rows;
  bool overlaps;  // whether a kernel may start before the previous one ends; see ptx.cuh
};

// A stage's work for its GPU. Launches are noted, and run when the host needs a result.
//
// Whatever differs between two decode windows (tokens, positions, pages, outputs, the number of
// rows) is staged and not an argument. Windows of one `padded` size therefore have equal lists of
// launches, which are replayed as graphs.
class Queue {
 public:
  explicit Queue(int device);

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  template <class Args>
  void launch(const Kernel<Args>& kernel, dim3 grid, int threads, const Args& args,
              int shared_bytes = 0) {
    add({kernel.address, grid, threads, shared_bytes, sizeof args, 0}, &args);
  }

  // Takes the last launch back and gives its arguments, if it is of this kernel and `fuses` them.
  template <class Args, class Fuses>
  std::optional<Args> take_back(const Kernel<Args>& kernel, const Fuses& fuses) {
    Args args;
    if (launches_.empty() || last_kernel_ != kernel.address) return {};
    std::memcpy(&args, &launches_[launches_.size() - sizeof args], sizeof args);
    if (!fuses(args)) return {};
    launches_.resize(launches_.size() - sizeof(Launch) - sizeof args);
    last_kernel_ = nullptr;
    return args;
  }

  // Copies a vector or a span for kernels to read. The copy, like a `result`, lasts until
  // `end_window`.
  template <class Values, class T = Values::value_type>
  const T* stage(const Values& values) {
    const Place place = inputs_.take(values.size(), sizeof(T));
    std::ranges::copy(values, reinterpret_cast<T*>(place.host));
    return reinterpret_cast<const T*>(place.device);
  }
  const int* stage_count(int count);
  template <class T>
  Result<T> result(size_t count) {
    const Place place = outputs_.take(count, sizeof(T));
    return {reinterpret_cast<T*>(place.device), {reinterpret_cast<const T*>(place.host), count}};
  }

  // Memory that it adds is zeroed. Launches that are already noted keep the old memory.
  template <class T>
  T* reserve(Buffer& buffer, size_t count) {
    if (count * sizeof(T) > buffer.bytes) grow(buffer, count * sizeof(T));
    return reinterpret_cast<T*>(buffer.memory.get());
  }

  // Both pointers must be aligned to 16 bytes, and have room for the size rounded up to that.
  void copy(const void* from, void* to, size_t bytes);
  // As `stage`, but the copy is in `buffer` and outlasts the window.
  template <class T>
  const T* keep(const std::vector<T>& values, Buffer& buffer) {
    T* to = reserve<T>(buffer, values.size());
    copy(stage(values), to, values.size() * sizeof(T));
    return to;
  }
  // Memory of a size that never changes, zeroed.
  DeviceMemory zeroed(size_t bytes) const;

  // Says that the launches up to the next wait are likely to come again.
  void expect_repeats() { repeats_ = true; }
  // Runs what is noted, and waits for it.
  void wait();
  void end_window();
  // For how long the GPU has worked, by its own clock.
  [[nodiscard]] int64_t busy_ns() const { return busy_ns_; }

 private:
  struct Place {
    uint8_t* host;
    uint8_t* device;
  };

  // Pinned memory, and device memory that mirrors it.
  class Mirror {
   public:
    Place take(size_t count, size_t size);
    // Copies what has been taken since the last call.
    void send(cudaMemcpyKind direction, cudaStream_t stream);
    void clear();

   private:
    struct Chunk {
      PinnedMemory host;
      DeviceMemory device;
      size_t bytes, taken = 0, sent = 0;
    };
    std::vector<Chunk> chunks_;
  };

  void grow(Buffer& buffer, size_t bytes);
  void add(Launch launch, const void* arguments);
  void submit(bool is_first);  // since the last wait

  Hardware hardware_;
  std::set<const void*> allowed_;  // kernels that may have dynamic shared memory
  Event started_ = make_event();
  Event ended_ = make_event();
  Mirror inputs_, outputs_;
  std::map<int, const int*> counts_;
  Launches launches_;
  const void* last_kernel_ = nullptr;
  Graphs graphs_;
  std::vector<DeviceMemory> outgrown_;
  Stream stream_ = make_stream();
  int noted_ = 0;  // launches since the last wait
  bool repeats_ = false;
  int64_t busy_ns_ = 0;
};

}  // namespace bellpull::cuda
