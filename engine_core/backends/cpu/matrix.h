#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/memory.h"
#include "backends/cpu/packer.h"
#include "model/backend.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// A LowRank, with its codes in the back end's memory.
struct HostLowRank {
  int adapter;
  int rank;
  bool is_int8;
  const uint8_t *a, *b;
  size_t strip_bytes;  // of `b`
  std::vector<float> units;

  [[nodiscard]] const uint8_t* strip(int index) const { return b + (index * strip_bytes); }
};

// A matrix repacked into tiles (layout.h), without loss unless it is quantised at load.
class TiledMatrix final : public Matrix {
 public:
  // Throws if the source cannot be repacked.
  static size_t bytes_of(const TensorSource& source);
  static size_t bytes_of(TensorType type, int64_t rows, int columns);

  // The matrix is empty until `fill`, whose source must need no more bytes than `data` has.
  explicit TiledMatrix(uint8_t* data, bool on_device = false)
      : data_(data), on_device_(on_device) {}
  // A matrix that is multiplied in place: whoever needs a strip has `packer` make it.
  TiledMatrix(const Linear& linear, const StripPacker& packer) : packer_(&packer) {
    describe(linear);
  }
  // Takes on all of a matrix but its strips.
  void describe(const Linear& linear);
  void fill(const Linear& linear, const Kernels& kernels, ThreadPool& thread_pool);
  void add_adapter(const LowRank& low_rank, Arena& arena);

  [[nodiscard]] TensorType type() const { return type_; }
  [[nodiscard]] bool quantized() const { return quantized_; }
  [[nodiscard]] int strips() const { return strips_; }
  [[nodiscard]] int tiles() const { return tiles_; }
  [[nodiscard]] size_t strip_bytes() const { return strip_bytes_; }
  // Whether its strips are in the memory of a StripDevice.
  [[nodiscard]] bool on_device() const { return on_device_; }
  // Null unless it is multiplied in place.
  [[nodiscard]] const StripPacker* packer() const { return packer_; }
  // In place it has none.
  [[nodiscard]] uint8_t* strip(int index) const { return data_ + (index * strip_bytes_); }
  // The memory that a matmul reads for this strip, or null.
  [[nodiscard]] const uint8_t* source_of(int index) const {
    if (on_device_) return nullptr;
    return packer_ == nullptr ? strip(index) : packer_->mapped_rows(index);
  }
  // Padded to whole tiles, or empty.
  [[nodiscard]] const std::vector<float>& bias() const { return bias_; }
  // The tiles hold the weights without it, because their 16-bit scales would round it.
  [[nodiscard]] float factor() const { return factor_; }
  [[nodiscard]] const std::vector<HostLowRank>& adapters() const { return adapters_; }
  void read_row(int row, float* out) const;

 private:
  TensorType type_{};
  bool quantized_ = false;
  int strips_ = 0;
  int tiles_ = 0;
  float factor_ = 1;
  size_t strip_bytes_ = 0;
  uint8_t* data_ = nullptr;
  bool on_device_ = false;
  const StripPacker* packer_ = nullptr;
  std::shared_ptr<const Codebook> codebook_;  // the strips point to its grid
  std::vector<float> bias_;
  std::vector<HostLowRank> adapters_;
};

inline const TiledMatrix& own(const Matrix& matrix) {
  return static_cast<const TiledMatrix&>(matrix);
}

}  // namespace bellpull::cpu
