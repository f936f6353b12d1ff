#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "formats/packing.h"
#include "model/tensor.h"

namespace bellpull::formats {

// Reads the codes, the zeros or the scales of a source's rows, as floats.
class PartReader {
 public:
  // With `is_grouped`, the packing's groups stand in for its columns, if it has any.
  PartReader(const TensorSource& source, const PackedPart& part, bool is_grouped);

  // Whether all the columns of each run share one element.
  [[nodiscard]] bool is_shared_by_runs() const;
  // From now on, `read` gives one element for each run, and not for each column.
  void keep_one_for_each_run();
  void read(int first, int end, std::vector<float>& to) const;
  void read_ahead(int row) const;

 private:
  struct Bytes {
    std::vector<uint8_t> data;
    int64_t first = 0;  // the position of the element at which they start
  };

  [[nodiscard]] std::vector<int64_t> terms(bool of_stored_columns, int first, int end) const;
  // The first and the end of the bytes that hold these rows.
  [[nodiscard]] std::pair<int64_t, int64_t> span_of(const std::vector<int64_t>& rows) const;
  [[nodiscard]] Bytes load(const std::vector<int64_t>& rows) const;

  const Packing& packing_;
  const PackedPart& part_;
  std::vector<int32_t> groups_;
  std::vector<int64_t> columns_;
  Bytes whole_;  // only where each row is spread all over the matrix
};

// Gives the rows of a source that has a packing, in the source's type:
//
//   F32               the weights as they are
//   Q4_0, Q5_0, Q8_0  the same integers and scales, where each run has one scale and one zero
//   Q6_K              rounded again, for four bits in groups that are not whole runs
class Unpacker {
 public:
  explicit Unpacker(const TensorSource& source);

  // Several threads may call it at once.
  void read(int first, int end, uint8_t* to) const;
  void read_ahead(int row) const { codes_.read_ahead(row); }

 private:
  // Turns codes into weights. A type that keeps the codes keeps the scales apart.
  void apply(const std::vector<float>& zeros, const std::vector<float>& scales,
             std::vector<float>& values) const;

  std::shared_ptr<const Packing> packing_;  // which the readers refer to
  TensorType type_;
  PartReader codes_, scales_;
  std::optional<PartReader> zeros_;
  bool is_by_runs_ = false;  // whether a scale and a zero are read for each run, or for each column
};

}  // namespace bellpull::formats
