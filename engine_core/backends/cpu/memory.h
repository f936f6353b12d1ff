#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "model/sizes.h"

namespace bellpull::cpu {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Mapping {
 public:
  static constexpr size_t kHugePage = 2U << 20U;

  explicit Mapping(size_t bytes)
      : bytes_(bytes + kHugePage),
        start_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (start_ == MAP_FAILED) {
      throw std::runtime_error("cannot reserve " + std::to_string(bytes >> 20U) + " MiB of memory");
    }
    madvise(start_, bytes_, MADV_HUGEPAGE);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  [[nodiscard]] uint8_t* data() const {
    const auto address = reinterpret_cast<uintptr_t>(start_);
    return static_cast<uint8_t*>(start_) + (round_up(address, kHugePage) - address);
  }

 private:
  size_t bytes_;
  void* start_;
};

// Packs matrices end to end, so that small ones share huge pages.
class Arena {
 public:
  uint8_t* take(size_t bytes) {
    bytes = round_up<size_t>(bytes, 64);
    if (bytes > left_) {
      left_ = std::max(bytes, kSlabBytes);
      next_ = slabs_.emplace_back(std::make_unique<Mapping>(left_))->data();
    }
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  static constexpr size_t kSlabBytes = 1U << 30U;
  std::vector<std::unique_ptr<Mapping>> slabs_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0;
};

// Scratch space aligned to a cache line. It only grows, and forgets its contents when it does.
// Large ones are on huge pages, since a matmul task writes to many rows, 4 KiB or more apart.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (count > capacity_) {
      auto bytes = round_up<size_t>(count * sizeof(T), 64);
      const bool is_large = bytes >= Mapping::kHugePage / 4;
      if (is_large) bytes = round_up(bytes, Mapping::kHugePage);
      data_.reset(static_cast<T*>(std::aligned_alloc(is_large ? Mapping::kHugePage : 64, bytes)));
      if (!data_) throw std::bad_alloc();
      if (is_large) madvise(data_.get(), bytes, MADV_HUGEPAGE);
      capacity_ = bytes / sizeof(T);
    }
    return data();
  }
  [[nodiscard]] T* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace bellpull::cpu
