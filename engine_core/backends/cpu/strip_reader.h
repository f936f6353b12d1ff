// Reads one row of a strip (layout.h) without vectors: for embeddings, and for a GPU's threads.
#pragma once

#include "backends/cpu/layout.h"
#include "formats/floats.h"

namespace bellpull::cpu {

// It is also a view (formats/block_fields.h) of a compact type's block.
template <class L>
class TileRow : public formats::ScalarWords {
 public:
  BELLPULL_SHARED TileRow(const uint8_t* strip, size_t tile, int row)
      : header_(reinterpret_cast<const StripHeader*>(strip)),
        tile_(tile_at<L>(strip + L::kLevelBytes, tile)),
        row_(row) {}

  [[nodiscard]] BELLPULL_SHARED uint32_t word(size_t plane) const {
    return reinterpret_cast<const uint32_t*>(tile_.codes)[(plane * kTile) + row_];
  }
  [[nodiscard]] BELLPULL_SHARED uint32_t point(uint32_t index) const {
    return header_->grid[index];
  }

  // Of a layout of floats.
  [[nodiscard]] BELLPULL_SHARED float weight(int column) const {
    const auto* elements = reinterpret_cast<const typename L::Element*>(tile_.codes);
    return formats::to_float(elements[(column * kTile) + row_]);
  }

  // Columns 8j to 8j + 7, each as its value plus the scheme's zero.
  [[nodiscard]] BELLPULL_SHARED formats::Octet<uint32_t> octet(int j) const {
    formats::Octet<uint32_t> codes{};
    if constexpr (L::kCompact) {
      codes = formats::octet_of<typename L::Block>(*this, tile_.run, j);
    } else {
      codes = {quad(2 * j), quad((2 * j) + 1)};
    }
    if constexpr (L::kLevels) return {levels_of(codes.low), levels_of(codes.high)};
    return codes;
  }

  // A scale (kind 0) or a minimum (kind 1), in units of its `factor`.
  [[nodiscard]] BELLPULL_SHARED float stored_term(int part, int kind) const {
    if constexpr (L::kCompact) {
      return static_cast<float>(static_cast<int>(L::Block::scale(*this, tile_.run, part, kind)));
    } else {
      const auto* scales = reinterpret_cast<const typename L::Scale*>(tile_.codes + L::kCodeBytes);
      return formats::to_float(scales[(((part * L::kKinds) + kind) * kTile) + row_]);
    }
  }
  [[nodiscard]] BELLPULL_SHARED float factor(int kind) const {
    if constexpr (L::kGrouped) {
      const auto* factors = reinterpret_cast<const typename L::Factor*>(tile_.header);
      return formats::to_float(factors[(kind * kTile) + row_]);
    }
    return 1;
  }
  [[nodiscard]] BELLPULL_SHARED float term(int part, int kind) const {
    return stored_term(part, kind) * factor(kind);
  }

 private:
  [[nodiscard]] BELLPULL_SHARED uint32_t quad(int q) const {
    if constexpr (L::kBits == 8) return word(q);
    if constexpr (L::kBits == 6) {
      const int first = q / 4 * 3;
      if (q % 4 < 3) return word(first + (q % 4)) & kSixBits;
      return fourth_quad(word(first), word(first + 1), word(first + 2));
    }
    const uint32_t low = formats::bits_of_bytes(word(q / 2), 4 * (q % 2), 4);
    return L::kBits == 4 ? low : low | formats::bits_of_bytes(word(4), q, 1, 4);
  }

  [[nodiscard]] BELLPULL_SHARED uint32_t levels_of(uint32_t codes) const {
    uint32_t levels = 0;
    for (int bit = 0; bit < 32; bit += 8)
      levels |= uint32_t{header_->levels[formats::bits_at(codes, bit, 4)]} << bit;
    return levels;
  }

  const StripHeader* header_;  // if the layout has one
  Tile tile_;
  int row_;
};

}  // namespace bellpull::cpu
