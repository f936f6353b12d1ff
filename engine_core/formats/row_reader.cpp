#include "formats/row_reader.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "formats/floats.h"
#include "formats/format.h"
#include "model/require.h"

namespace bellpull::formats {
namespace {

constexpr size_t kNibbleBytes = kRunColumns / 2;

// Every `step`th of some rows that lie end to end from `offset`, counted from `first`.
void read_rows(const File& file, int64_t offset, size_t row_bytes, size_t step, int first, int end,
               uint8_t* to) {
  const size_t rows = end - first;
  offset += static_cast<int64_t>(first * step * row_bytes);
  if (step == 1) {
    file.read(to, rows * row_bytes, offset);
    return;
  }
  std::vector<uint8_t> all((((rows - 1) * step) + 1) * row_bytes);
  file.read(all.data(), all.size(), offset);
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(to + (row * row_bytes), &all[row * step * row_bytes], row_bytes);
  }
}

template <class T>
void gather(const uint8_t* from, const TensorSource& source, int first, int end, uint8_t* to) {
  const size_t columns = source.columns;
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = first; std::cmp_less(row, end); ++row) {
      std::memcpy(to + ((((row - first) * columns) + column) * sizeof(T)),
                  from + (((column * source.column_step) + (row * source.row_step)) * sizeof(T)),
                  sizeof(T));
    }
  }
}

template <class T>
void widen(const uint8_t* from, int columns, float* to) {
  for (int i = 0; i < columns; ++i, from += sizeof(T)) {
    T value;
    std::memcpy(&value, from, sizeof value);
    to[i] = to_float(value);
  }
}

void dequantize(const TensorSource& source, const uint8_t* row, float* to) {
  const Format& format = format_of(source.type);
  const QuantScheme& scheme = format.scheme;
  std::vector<Run> runs(source.columns / kRunColumns);
  read_runs(source, row, runs.data());
  for (const Run& run : runs) {
    for (int part = 0, i = 0; part < scheme.parts; ++part) {
      const float scale = scale_of(format, run, part);
      const float minimum = minimum_of(format, run, part);
      for (; i < (part + 1) * kRunColumns / scheme.parts; ++i) {
        const int code = run.codes[i];
        const int value = scheme.levels ? source.codebook->levels[code] : code - scheme.zero;
        *to++ = (static_cast<float>(value) * scale) - minimum;
      }
    }
  }
}

// Unlike the core's matrices, floats in a file may have any number of columns.
size_t stored_row_bytes(const TensorSource& source) {
  const Format& format = format_of(source.type);
  if (format.scheme.bits > 0) return row_bytes(source.type, source.columns);
  require(source.columns > 0, "a matrix has no columns");
  return source.columns * (format.block_bytes / format.block_columns);
}

void check_codebook(const Format& format, const Codebook* book) {
  const int zero = format.scheme.zero;
  if (book == nullptr || book->grid.size() != format.grid_bytes ||
      std::ranges::any_of(book->grid, [](uint8_t codes) { return (codes & 0x88U) != 0; }) ||
      std::ranges::any_of(book->levels,
                          [&](int level) { return level < -zero || level >= zero; })) {
    throw std::invalid_argument(std::string("the codebook does not fit ") + format.name);
  }
}

// NOLINTBEGIN(misc-no-recursion): a view is read through its inner source

void check_readable(const TensorSource& source) {
  const Format& format = format_of(source.type);
  const bool from_floats = format.scheme.bits == 0;
  const bool to_simple = source.held_as == TensorType::Q8_0 || source.held_as == TensorType::Q4_0;
  require(source.type == source.held_as || (from_floats && to_simple),
          "only floats can be quantised at load, and only to Q8_0 or Q4_0");
  stored_row_bytes(source);
  const int run = source.paired_rows;
  require(source.rows > 0 && run >= 0 && run % 2 == 0 && (run == 0 || source.rows % run == 0),
          "a matrix has the wrong number of rows");
  if (source.row_step < 1 || source.column_step < 1 || (source.column_step > 1 && !from_floats) ||
      (source.scales_file && source.type != TensorType::MXFP4)) {
    throw std::invalid_argument(std::string("a matrix of ") + format.name + " cannot lie that way");
  }
  if (format.scheme.levels) check_codebook(format, source.codebook.get());
  if (const TensorSource* inner = source.inner.get()) {
    const bool fits = source.transposes_inner
                          ? source.type == TensorType::F32 && source.rows == inner->columns &&
                                source.columns == inner->rows
                          : from_floats && source.type == inner->type &&
                                source.rows == inner->rows && source.columns >= inner->columns;
    require(fits, "a view does not fit its matrix");
    check_readable(*inner);
  }
}

}  // namespace

void check(const TensorSource& source) {
  check_readable(source);
  row_bytes(source.type, source.columns);
}

bool has_plain_rows(const TensorSource& source) {
  return source.type == source.held_as && source.paired_rows == 0 && source.column_step == 1 &&
         !source.scales_file && !source.packing && !source.inner;
}

RowReader::RowReader(const TensorSource& source)
    : source_(source), row_bytes_(stored_row_bytes(source)) {
  check_readable(source);
  // NOLINTNEXTLINE(modernize-make-shared): it would put the recursion in a header that is not ours
  if (source.inner) inner_.reset(new RowReader(*source.inner));
  if (source.inner && source.transposes_inner) {
    source_.column_step = source.rows;
    std::vector<float> row(source.rows);
    transposed_.resize(source.columns * row.size() * sizeof(float));
    for (int i = 0; i < source.columns; ++i) {
      inner_->read_floats(i, row.data());
      std::memcpy(&transposed_[i * row.size() * sizeof(float)], row.data(),
                  row.size() * sizeof(float));
    }
    inner_.reset();
  } else if (source.packing) {
    unpacker_.emplace(source);
  } else if (source.column_step > 1) {
    const int64_t last = (int64_t{source.columns - 1} * source.column_step) +
                         (int64_t{source.rows - 1} * source.row_step);
    transposed_.resize((last + 1) * (row_bytes_ / source.columns));
    source.file->read(transposed_.data(), transposed_.size(), source.offset);
  }
}

void RowReader::read(int first, int end, uint8_t* to) const {
  const int run = source_.paired_rows;
  if (run == 0) {
    read_stored(first, end, to);
    return;
  }
  const int first_stored = first / run * run;
  const int end_stored = (end + run - 1) / run * run;
  std::vector<uint8_t> stored((end_stored - first_stored) * row_bytes_);
  read_stored(first_stored, end_stored, stored.data());
  for (int row = first; row < end; ++row, to += row_bytes_) {
    const int within = row % run;
    const int at = row - within + (2 * (within % (run / 2))) + (within / (run / 2));
    std::memcpy(to, &stored[(at - first_stored) * row_bytes_], row_bytes_);
  }
}

void RowReader::read_floats(int row, float* to) const {
  std::vector<uint8_t> stored(row_bytes_);
  read(row, row + 1, stored.data());
  switch (source_.type) {
    case TensorType::F32: widen<float>(stored.data(), source_.columns, to); break;
    case TensorType::F16: widen<Half>(stored.data(), source_.columns, to); break;
    case TensorType::BF16: widen<BF16>(stored.data(), source_.columns, to); break;
    default: dequantize(source_, stored.data(), to);
  }
  for (int i = 0; i < source_.columns; ++i) to[i] *= source_.factor;
}

void RowReader::read_ahead(int row) const {
  if (inner_) {
    inner_->read_ahead(row);
  } else if (unpacker_) {
    unpacker_->read_ahead(row);
  } else if (transposed_.empty() && !source_.scales_file) {
    const auto bytes = static_cast<int64_t>(row_bytes_);
    posix_fadvise(source_.file->fd(), source_.offset + (bytes * row * source_.row_step), bytes,
                  POSIX_FADV_WILLNEED);
  }
}

void RowReader::read_padded(int first, int end, uint8_t* to) const {
  const size_t own = inner_->row_bytes();
  std::vector<uint8_t> rows((end - first) * own);
  inner_->read(first, end, rows.data());
  for (size_t at = 0; at < rows.size(); at += own, to += row_bytes_) {
    std::memcpy(to, &rows[at], own);
    std::memset(to + own, 0, row_bytes_ - own);
  }
}

void RowReader::read_stored(int first, int end, uint8_t* to) const {
  if (inner_) {
    read_padded(first, end, to);
  } else if (unpacker_) {
    unpacker_->read(first, end, to);
  } else if (source_.scales_file) {
    read_with_scales_apart(first, end, to);
  } else if (transposed_.empty()) {
    read_rows(*source_.file, source_.offset, row_bytes_, source_.row_step, first, end, to);
  } else if (source_.type == TensorType::F32) {
    gather<float>(transposed_.data(), source_, first, end, to);
  } else {
    gather<uint16_t>(transposed_.data(), source_, first, end, to);
  }
}

// NOLINTEND(misc-no-recursion)

void RowReader::read_with_scales_apart(int first, int end, uint8_t* to) const {
  const size_t blocks = source_.columns / kRunColumns;
  std::vector<uint8_t> scales((end - first) * blocks);
  std::vector<uint8_t> nibbles(scales.size() * kNibbleBytes);
  const int step = source_.row_step;
  read_rows(*source_.scales_file, source_.scales_offset, blocks, step, first, end, scales.data());
  read_rows(*source_.file, source_.offset, blocks * kNibbleBytes, step, first, end, nibbles.data());
  for (size_t block = 0; block < scales.size(); ++block) {
    *to++ = scales[block];
    // Here neighbours share a byte; in GGUF, columns that are 16 apart do.
    const uint8_t* from = &nibbles[block * kNibbleBytes];
    for (size_t i = 0; i < kNibbleBytes / 2; ++i) {
      const unsigned low = from[i];
      const unsigned high = from[(kNibbleBytes / 2) + i];
      *to++ = (low & 0x0FU) | (high << 4U);
      *to++ = (low >> 4U) | (high & 0xF0U);
    }
  }
}

}  // namespace bellpull::formats
