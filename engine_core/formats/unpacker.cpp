#include "formats/unpacker.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <stdexcept>
#include <utility>

#include "formats/block_writers.h"
#include "formats/floats.h"
#include "formats/format.h"
#include "model/require.h"

namespace bellpull::formats {
namespace {

constexpr int kStripRows = 32;
// Spread columns tend to lie a power of two apart, and a cache holds only a few such lines at once.
constexpr size_t kSpreadColumns = 8;

template <class T>
T at_index(const uint8_t* data, size_t at) {
  T value;
  std::memcpy(&value, data + (at * sizeof value), sizeof value);
  return value;
}

int64_t bits_of(Element element) {
  if (element == Element::U4) return 4;
  if (element == Element::F16 || element == Element::BF16) return 16;
  return element == Element::F32 ? 32 : 8;
}

float value_of_byte(Element element, unsigned byte) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  auto half = [](unsigned bits) { return to_float(Half{static_cast<uint16_t>(bits)}); };
  switch (element) {
    case Element::U8: return static_cast<float>(byte) - 128;
    case Element::I8: return static_cast<int8_t>(byte);
    case Element::F8_E5M2: return (byte & 0x7CU) == 0x7C ? kNaN : half(byte << 8U);
    case Element::F8_E8M0: return to_float(E8M0{static_cast<uint8_t>(byte)});
    default:  // E4M3. Read as a Half, whose exponent has one more bit, it is 2^8 too small.
      if ((byte & 0x7FU) == 0x7F) return kNaN;
      return half(((byte & 0x80U) << 8U) | ((byte & 0x7FU) << 7U)) * 256;
  }
}

// Calls `use` with a function that gives the element at a position of `data`.
template <class Use>
void with_elements(Element element, const uint8_t* data, const Use& use) {
  if (element == Element::U4) {
    use([=](size_t at) { return static_cast<float>((data[at / 2] >> (at % 2 * 4)) & 0x0FU) - 8; });
  } else if (element == Element::F16) {
    use([=](size_t at) { return to_float(at_index<Half>(data, at)); });
  } else if (element == Element::BF16) {
    use([=](size_t at) { return to_float(at_index<BF16>(data, at)); });
  } else if (element == Element::F32) {
    use([=](size_t at) { return at_index<float>(data, at); });
  } else {
    std::array<float, 256> values{};
    for (unsigned byte = 0; byte < values.size(); ++byte) {
      values[byte] = value_of_byte(element, byte);
    }
    use([&](size_t at) { return values[data[at]]; });
  }
}

int64_t term_of(const Axis& axis, int64_t index) {
  const int64_t element = index / axis.block;
  const int64_t within = element % axis.per_word;
  return (element / axis.per_word * axis.stride) +
         (axis.interleaved ? (within / 2) + (within % 2 * 4) : within);
}

std::vector<int32_t> read_groups(const TensorSource& source) {
  const Packing& packing = *source.packing;
  if (!packing.groups) return {};
  const int count = packing.transposed ? source.rows : source.columns;
  std::vector<int32_t> groups(packing.columns.first + ((count - 1) * packing.columns.step) + 1);
  packing.groups->file->read(reinterpret_cast<uint8_t*>(groups.data()),
                             groups.size() * sizeof(int32_t), packing.groups->offset);
  const auto [least, most] = std::ranges::minmax(groups);
  require(least >= 0 && most < packing.groups->count,
          "a matrix's g_idx names a group that it does not have; download the model again");
  return groups;
}

// `values` are integers.
void write_run(TensorType type, const float* values, float scale, uint8_t* to) {
  if (!std::isfinite(scale)) throw std::runtime_error("a weight is not a finite number");
  const int zero = format_of(type).scheme.zero;
  std::array<uint8_t, kRunColumns> codes{};
  unsigned all_bits = 0;
  for (size_t i = 0; i < codes.size(); ++i) {
    const auto code = static_cast<unsigned>(static_cast<int>(values[i]) + zero);
    all_bits |= code;
    codes[i] = static_cast<uint8_t>(code);
  }
  require(std::cmp_less(all_bits, 2 * zero),
          "the weights are not symmetric, though config.json says so; set `sym` to false there");
  if (type == TensorType::Q4_0) write_q4_0(codes.data(), to_half(scale), to);
  if (type == TensorType::Q5_0) write_q5_0(codes.data(), to_half(scale), to);
  if (type == TensorType::Q8_0) write_q8_0(codes.data(), to_half(scale), to);
}

bool keeps_codes(TensorType type) {
  return type == TensorType::Q4_0 || type == TensorType::Q5_0 || type == TensorType::Q8_0;
}

}  // namespace

PartReader::PartReader(const TensorSource& source, const PackedPart& part, bool is_grouped)
    : packing_(*source.packing), part_(part) {
  for (const Axis& axis : {part.rows, part.columns}) {
    require(axis.stride >= 0 && axis.block > 0 && axis.per_word > 0, "a packing is not valid");
  }
  if (is_grouped) groups_ = read_groups(source);
  columns_ = terms(!packing_.transposed, 0, source.columns);
  if ((part.columns.stride > part.rows.stride) != packing_.transposed) {
    whole_ = load(terms(packing_.transposed, 0, source.rows));
  }
}

std::vector<int64_t> PartReader::terms(bool of_stored_columns, int first, int end) const {
  const Selection& selection = of_stored_columns ? packing_.columns : packing_.rows;
  std::vector<int64_t> found;
  for (int i = first; i < end; ++i) {
    const int64_t index = selection.first + (i * selection.step);
    found.push_back(of_stored_columns
                        ? term_of(part_.columns, groups_.empty() ? index : groups_[index])
                        : term_of(part_.rows, index));
  }
  return found;
}

std::pair<int64_t, int64_t> PartReader::span_of(const std::vector<int64_t>& rows) const {
  const auto [first_row, last_row] = std::ranges::minmax(rows);
  const auto [first_column, last_column] = std::ranges::minmax(columns_);
  const int64_t bits = bits_of(part_.element);
  const int64_t unit = part_.added_to_words != 0 ? 4 : 1;  // in bytes
  const int64_t begin = (first_row + first_column) * bits / (8 * unit) * unit;
  const int64_t end = ((((last_row + last_column + 1) * bits) - 1) / (8 * unit) * unit) + unit;
  return {begin, end};
}

void PartReader::read_ahead(int row) const {
  const auto [begin, end] = span_of(terms(packing_.transposed, row, row + 1));
  posix_fadvise(part_.file->fd(), part_.offset + begin, end - begin, POSIX_FADV_WILLNEED);
}

PartReader::Bytes PartReader::load(const std::vector<int64_t>& rows) const {
  const auto [begin, end] = span_of(rows);
  Bytes bytes{std::vector<uint8_t>(end - begin), begin * 8 / bits_of(part_.element)};
  part_.file->read(bytes.data.data(), bytes.data.size(), part_.offset + begin);
  for (size_t at = 0; part_.added_to_words != 0 && at < bytes.data.size(); at += 4) {
    const uint32_t word = at_index<uint32_t>(&bytes.data[at], 0) + part_.added_to_words;
    std::memcpy(&bytes.data[at], &word, sizeof word);
  }
  return bytes;
}

bool PartReader::is_shared_by_runs() const {
  for (size_t i = 0; i < columns_.size(); ++i) {
    if (columns_[i] != columns_[i / kRunColumns * kRunColumns]) return false;
  }
  return columns_.size() % kRunColumns == 0;
}

void PartReader::keep_one_for_each_run() {
  const size_t runs = columns_.size() / kRunColumns;
  for (size_t run = 0; run < runs; ++run) columns_[run] = columns_[run * kRunColumns];
  columns_.resize(runs);
}

void PartReader::read(int first, int end, std::vector<float>& to) const {
  const std::vector<int64_t> rows = terms(packing_.transposed, first, end);
  const bool is_spread = !whole_.data.empty();
  const Bytes own = is_spread ? Bytes{} : load(rows);
  const Bytes& bytes = is_spread ? whole_ : own;
  const size_t width = columns_.size();
  const size_t at_once = is_spread ? kSpreadColumns : width;
  to.resize(rows.size() * width);
  with_elements(part_.element, bytes.data.data(), [&](const auto& element_at) {
    for (size_t begin = 0; begin < width; begin += at_once) {
      const size_t stop = std::min(begin + at_once, width);
      for (size_t row = 0; row < rows.size(); ++row) {
        const int64_t start = rows[row] - bytes.first;
        float* out = &to[row * width];
        for (size_t i = begin; i < stop; ++i) out[i] = element_at(start + columns_[i]);
      }
    }
  });
}

Unpacker::Unpacker(const TensorSource& source)
    : packing_(source.packing),
      type_(source.type),
      codes_(source, packing_->codes, false),
      scales_(source, packing_->scales, true) {
  if (const auto& zeros = packing_->zeros) zeros_.emplace(source, *zeros, true);
  if (scales_.is_shared_by_runs() && (!zeros_ || zeros_->is_shared_by_runs())) {
    is_by_runs_ = true;
    scales_.keep_one_for_each_run();
    if (zeros_) zeros_->keep_one_for_each_run();
  }
  require(keeps_codes(type_) ? packing_->codes.element <= Element::I8
                             : type_ == TensorType::F32 || type_ == TensorType::Q6_K,
          "a packed matrix cannot be read as that type");
  require(!keeps_codes(type_) || is_by_runs_,
          "a matrix's groups are out of order, though config.json does not say so; set `desc_act` "
          "to true there");
}

void Unpacker::apply(const std::vector<float>& zeros, const std::vector<float>& scales,
                     std::vector<float>& values) const {
  if (!is_by_runs_) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = (values[i] - zeros[i]) * scales[i];
    return;
  }
  for (size_t run = 0; run < scales.size(); ++run) {
    const float zero = zeros[run];
    const float scale = keeps_codes(type_) ? 1 : scales[run];
    for (float& value : std::span(&values[run * kRunColumns], kRunColumns))
      value = (value - zero) * scale;
  }
}

void Unpacker::read(int first, int end, uint8_t* to) const {
  const Format& format = format_of(type_);
  std::vector<float> values;
  std::vector<float> scales;
  std::vector<float> zeros;
  for (int row = first; row < end; row += kStripRows) {
    const int stop = std::min(row + kStripRows, end);
    codes_.read(row, stop, values);
    scales_.read(row, stop, scales);
    if (zeros_) zeros_->read(row, stop, zeros);
    zeros.resize(scales.size());
    apply(zeros, scales, values);
    if (type_ == TensorType::F32) {
      std::memcpy(to, values.data(), values.size() * sizeof(float));
      to += values.size() * sizeof(float);
      continue;
    }
    for (size_t at = 0; at < values.size(); at += format.block_columns, to += format.block_bytes) {
      if (type_ == TensorType::Q6_K) {
        quantize_q6_k(&values[at], to);
      } else {
        write_run(type_, &values[at], scales[at / kRunColumns], to);
      }
    }
  }
}

}  // namespace bellpull::formats
