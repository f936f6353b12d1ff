#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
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
    // Sizes recur, so a slab holds pieces of one size, and only each size's last has room left.
    Open& open = open_[bytes];
    if (open.left == 0) {
      open.left = std::min(kSlabBytes / bytes, kMaxPieces);
      open.next = slabs_.emplace_back(Allocate(open.left * bytes)).get();
    }
    --open.left;
    return std::exchange(open.next, open.next + bytes);
  }

 private:
  struct Open {
    uint8_t* next = nullptr;
    size_t left = 0;
  };
  static constexpr size_t kSlabBytes = 64U << 20U;
  static constexpr size_t kMaxPieces = 64;
  std::vector<decltype(Allocate(0))> slabs_;
  std::map<size_t, Open> open_;
};

}  // namespace bellpull::cuda
