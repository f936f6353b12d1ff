#include "backends/cuda/repack.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "formats/block_fields.h"
#include "formats/floats.h"
#include "formats/format.h"

namespace bellpull::cuda {
namespace {

using formats::read;

constexpr int kLaneColumns = 8;
constexpr int kLevelZero = 128;
// A row's largest weight is held just under 2 to this power. A BF16 weight then stays exact unless
// it is 2^31 times smaller.
constexpr int kPeakExponent = 15;

Layout layout_of(const formats::Format& format) {
  const formats::QuantScheme& scheme = format.scheme;
  if (scheme.bits == 0) return Layout::Halves;
  if (format.is_compact()) return Layout::Compact;
  if (scheme.bits == 8) return Layout::Code8;
  if (scheme.bits == 6) return Layout::Code6;
  if (scheme.levels) return Layout::Level4;
  if (scheme.bits == 4) return scheme.minimum ? Layout::Code4Min : Layout::Code4;
  return scheme.minimum ? Layout::Code5Min : Layout::Code5;
}

template <class T>
void write(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
void widen(const uint8_t* from, std::vector<float>& to) {
  for (size_t i = 0; i < to.size(); ++i) to[i] = formats::to_float(read<T>(from + (i * sizeof(T))));
}

// Puts the rows of one strip in their places.
class Packer {
 public:
  explicit Packer(const TensorSource& source)
      : source_(source), format_(formats::format_of(source.held_as)), view_(view_of(source)) {}

  void pack(const uint8_t* from, int row, uint8_t* strip) {
    group_ = row % 8;
    quarter_ = row / 8;
    tiles_ = strip + kFactorBytes;
    const float factor = view_.layout == Layout::Halves ? pack_floats(from) : pack_runs(from);
    write(strip + (row * sizeof(float)), factor * source_.factor);
  }

 private:
  // Magnitudes order like their bits, and integer maxima vectorise.
  [[nodiscard]] float factor_for_values(float largest_multiple) const {
    int32_t peak_bits = 0;
    for (const float value : values_) {
      peak_bits = std::max(peak_bits, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
    }
    const float peak = std::bit_cast<float>(peak_bits) * largest_multiple;
    if (!std::isfinite(peak)) throw std::runtime_error("a weight is not a finite number");
    int exponent = 0;
    std::frexp(peak, &exponent);
    return std::ldexp(1.0F, std::max(exponent, -100) - kPeakExponent);
  }

  [[nodiscard]] uint8_t* tile(int index) const {
    return tiles_ + (static_cast<size_t>(index) * view_.tile_bytes);
  }

  float pack_floats(const uint8_t* from) {
    values_.resize(source_.columns);
    if (source_.type == TensorType::F32) widen<float>(from, values_);
    if (source_.type == TensorType::F16) widen<formats::Half>(from, values_);
    if (source_.type == TensorType::BF16) widen<formats::BF16>(from, values_);
    const float factor = factor_for_values(1);
    const float inverse = 1 / factor;
    for (int index = 0; index < view_.tiles; ++index) {
      std::array<uint16_t, kTile> halves{};
      const float* values = &values_[index * kTile];
      for (int i = 0; i < kTile; ++i) halves[i] = formats::to_half(values[i] * inverse).bits;
      write(tile(index) + (quarter_ * kPlaneBytes) + (group_ * sizeof halves), halves);
    }
    return factor;
  }

  void pack_codes(const uint8_t* codes, int lane, uint8_t* to) const {
    uint8_t* own = to + (lane * 16);
    if (view_.layout == Layout::Code8) {
      write(own + (quarter_ / 2 * kPlaneBytes) + (quarter_ % 2 * 8), read<uint64_t>(codes));
      return;
    }
    if (view_.layout == Layout::Level4) {
      for (int i = 0; i < 4; ++i)
        own[(quarter_ * 4) + i] = codes[2 * i] | (codes[(2 * i) + 1] << 4);
      return;
    }
    if (bits_of(view_.layout) == 4) {
      uint32_t nibbles = 0;
      for (int i = 0; i < kLaneColumns; ++i)
        nibbles |= uint32_t{codes[i]} << ((i / 2 * 4) + (i % 2 * 16));
      write(own + (quarter_ * 4), nibbles);
      return;
    }
    const auto left = read<uint32_t>(codes);
    const auto right = read<uint32_t>(codes + 4);
    write(own + (quarter_ * 4), (left & 0x0F0F0F0FU) | ((right & 0x0F0F0F0FU) << 4U));
    if (bits_of(view_.layout) == 5) {
      uint8_t* word = to + kPlaneBytes + (lane * 4);
      const uint32_t high = ((left & 0x10101010U) >> 4U) | ((right & 0x10101010U) >> 3U);
      write(word, read<uint32_t>(word) | (high << (2 * quarter_)));
      return;
    }
    uint8_t* word = to + kPlaneBytes + (lane * 8) + (quarter_ / 2 * 4);
    const uint32_t high = ((left & 0x30303030U) >> 4U) | ((right & 0x30303030U) >> 2U);
    write(word, read<uint32_t>(word) | (high << (quarter_ % 2 * 4)));
  }

  void pack_blocks(const uint8_t* block, float inverse) const {
    for (int index = 0; index < view_.tiles; index += formats::kGroupRuns) {
      uint8_t* to = tile(index) + (((8 * quarter_) + group_) * sizeof(uint32_t));
      for (int kind = 0; kind < (format_.scheme.minimum ? 2 : 1); ++kind, to += kFactorBytes)
        write(to, formats::to_float(runs_[index].factors[kind]) * format_.unit * inverse);
      for (int word = 0; word < format_.body_words(); ++word, to += kFactorBytes)
        write(to, read<uint32_t>(block + format_.body + (4 * word)));
      block += format_.block_bytes;
    }
  }

  float pack_runs(const uint8_t* from) {
    runs_.resize(view_.tiles);
    formats::read_runs(source_, from, runs_.data());
    // Scales and offsets in turn. Under a common bound for both, a weight cannot overflow.
    const auto largest_code =
        static_cast<float>(format_.scheme.levels ? kLevelZero : 1 << format_.scheme.bits);
    const int parts = format_.scheme.parts;
    values_.clear();
    for (const formats::Run& run : runs_) {
      for (int part = 0; part < parts; ++part) {
        values_.push_back(formats::scale_of(format_, run, part) * largest_code);
        values_.push_back(-formats::minimum_of(format_, run, part));
      }
    }
    const float factor = factor_for_values(2);
    const float inverse = 1 / factor;
    if (view_.layout == Layout::Compact) {
      pack_blocks(from, inverse);
      return factor;
    }
    const int bytes = scale_bytes(view_.layout);
    const float* next = values_.data();
    for (int index = 0; index < view_.tiles; ++index) {
      for (int t = 0; t < kTile / kLaneColumns; ++t) {
        pack_codes(&runs_[index].codes[t * kLaneColumns], (4 * group_) + t, tile(index));
      }
      for (int part = 0; part < parts; ++part, next += 2) {
        const int slot = (((group_ * parts) + part) * kQuarters) + quarter_;
        uint8_t* to = tile(index) + code_bytes(view_.layout) + (slot * bytes);
        write(to, formats::to_half(next[0] * inverse / largest_code));
        if (bytes == 4) write(to + 2, formats::to_half(next[1] * inverse));
      }
    }
    return factor;
  }

  const TensorSource& source_;
  const formats::Format& format_;
  MatrixView view_;
  std::vector<float> values_;
  std::vector<formats::Run> runs_;
  int group_ = 0;
  int quarter_ = 0;
  uint8_t* tiles_ = nullptr;
};

}  // namespace

int tile_bytes_of(TensorType held_as) {
  const formats::Format& format = formats::format_of(held_as);
  const Layout layout = layout_of(format);
  if (layout == Layout::Compact) {
    const int planes = (format.scheme.minimum ? 2 : 1) + format.body_words();
    return planes * kFactorBytes / formats::kGroupRuns;
  }
  return code_bytes(layout) + (kTile * format.scheme.parts * scale_bytes(layout));
}

MatrixView view_of(const TensorSource& source) {
  formats::check(source);
  const formats::QuantScheme& scheme = formats::format_of(source.held_as).scheme;
  MatrixView view{};
  view.rows = source.rows;
  view.tiles = source.columns / kTile;
  view.tile_bytes = tile_bytes_of(source.held_as);
  view.type = source.held_as;
  view.layout = layout_of(formats::format_of(source.held_as));
  view.parts = scheme.parts;
  view.zero = scheme.levels ? kLevelZero : scheme.zero;
  for (size_t code = 0; scheme.levels && code < formats::kLevels; ++code) {
    const auto level = static_cast<uint32_t>(source.codebook->levels[code] + kLevelZero);
    view.levels[code / 4] |= level << (code % 4 * 8);
  }
  return view;
}

void repack(const TensorSource& source, const formats::RowReader& reader, int first, int end,
            uint8_t* to) {
  const size_t bytes = strip_bytes(view_of(source));
  Packer packer(source);
  std::vector<uint8_t> rows(kTile * reader.row_bytes());
  for (int strip = first; strip < end; ++strip, to += bytes) {
    const int count = std::min(kTile, source.rows - (strip * kTile));
    reader.read(strip * kTile, (strip * kTile) + count, rows.data());
    std::memset(to, 0, bytes);
    for (int row = 0; row < count; ++row) packer.pack(&rows[row * reader.row_bytes()], row, to);
  }
}

}  // namespace bellpull::cuda
