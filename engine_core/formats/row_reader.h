#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/file.h"
#include "model/tensor.h"

namespace bellpull::formats {

// Throws unless the source can be read and held as it asks.
void check(const TensorSource& source);

// Gives a matrix's rows as a GGUF file would hold them, however the source lays them out.
class RowReader {
 public:
  explicit RowReader(const TensorSource& source);

  [[nodiscard]] size_t row_bytes() const { return row_bytes_; }
  // Writes rows [first, end) to `to`, end to end. Several threads may call it at once.
  void read(int first, int end, uint8_t* to) const;

 private:
  void read_stored(int first, int end, uint8_t* to) const;
  void read_with_scales_apart(int first, int end, uint8_t* to) const;

  TensorSource source_;
  size_t row_bytes_;
  std::vector<uint8_t> transposed_;  // the whole matrix, since each row is spread all over it
};

}  // namespace bellpull::formats
