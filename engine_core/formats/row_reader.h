#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "formats/file.h"
#include "formats/unpacker.h"
#include "model/tensor.h"

namespace bellpull::formats {

// Throws unless the source can be read and held as it asks.
void check(const TensorSource& source);

// Whether the file has each row just as it is held, so that the matrix needs no RowReader.
bool has_plain_rows(const TensorSource& source);

// Gives a matrix's rows as a GGUF file would hold them, however the source lays them out.
class RowReader {
 public:
  explicit RowReader(const TensorSource& source);

  [[nodiscard]] size_t row_bytes() const { return row_bytes_; }
  // Writes rows [first, end) to `to`, end to end. Several threads may call it at once.
  void read(int first, int end, uint8_t* to) const;
  // Writes one row's weights, with the source's factor applied.
  void read_floats(int row, float* to) const;
  // Tells the kernel that the row will soon be read. It does not wait for the disk.
  void read_ahead(int row) const;

 private:
  void read_padded(int first, int end, uint8_t* to) const;
  void read_stored(int first, int end, uint8_t* to) const;
  void read_with_scales_apart(int first, int end, uint8_t* to) const;

  TensorSource source_;
  size_t row_bytes_;
  std::vector<uint8_t> transposed_;  // the whole matrix, since each row is spread all over it
  std::optional<Unpacker> unpacker_;
  std::shared_ptr<const RowReader> inner_;  // of a source that pads it
};

}  // namespace bellpull::formats
