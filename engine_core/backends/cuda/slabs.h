#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cuda/kernels.h"

namespace bellpull::cuda {

inline constexpr size_t kAlignment = 256;

// Memory that lasts as long as the stage. CUDA rounds each allocation up to 2 MiB, which thousands
// of experts cannot afford.
template <auto Allocate>
class Slabs {
 public:
  uint8_t* take(size_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (bytes > kSlabBytes / 2) return slabs_.emplace_back(Allocate(bytes)).get();
    if (bytes > left_) {
      // Sizes recur, so a whole number of this one leaves little over.
      left_ = bytes * std::min(kSlabBytes / bytes, kMostPieces);
      next_ = slabs_.emplace_back(Allocate(left_)).get();
    }
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  static constexpr size_t kSlabBytes = 64U << 20U;
  static constexpr size_t kMostPieces = 64;
  std::vector<decltype(Allocate(0))> slabs_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace bellpull::cuda
