// Turns a file's rows into a strip of layout.h. Compiled once per instruction set.
//
// It is quick enough to run inside a matmul, for weights that are only in the mapped file.
#include "backends/cpu/kernels/matmul.h"
#include "backends/cpu/kernels/words.h"

namespace bellpull::cpu {
namespace {

// A view (formats/block_fields.h) of one block of each of a vector of rows.
template <class Block>
class FileBlocks : public VectorWords {
 public:
  BELLPULL_INLINE FileBlocks(const uint8_t* from, ptrdiff_t stride) {
    constexpr formats::Format kFormat = Block::kFormat;
    // The last four words may overlap others, so that nothing past the block is read.
    BELLPULL_UNROLL
    for (int first = 0; first < kWords; first += 4) {
      const int at = first + 4 <= kWords ? first : kWords - 4;
      transpose(from + kFormat.body + (4 * at), stride, words_ + at);
    }
    constexpr int kStart = kFormat.head == 0 ? 0 : kFormat.block_bytes - 16;
    Words ends[4];
    transpose(from + kStart, stride, ends);
    head_ = kFormat.head == 0 ? ends[0] : ends[3] >> (kFormat.block_bytes % 4 * 8);
  }

  [[nodiscard]] BELLPULL_INLINE Words head() const { return head_; }
  [[nodiscard]] BELLPULL_INLINE Words word(size_t index) const { return words_[index]; }

 private:
  static constexpr int kWords = Block::kFormat.body_words();
  Words words_[kWords];
  Words head_;
};

// For each of four quads, in order.
BELLPULL_INLINE void put_six_bits(Words quad, int index, Words* planes) {
  if (index < 3) {
    planes[index] = quad;
    return;
  }
  const Words missing = quad ^ fourth_quad(planes[0], planes[1], planes[2]);
  BELLPULL_UNROLL
  for (int p = 0; p < 3; ++p) planes[p] |= formats::bits_of_bytes(missing, 2 * p, 2, 6);
}

template <class L>
BELLPULL_INLINE void put_tile(const FileBlocks<typename L::Block>& blocks, int run, uint8_t* tile,
                              int output) {
  Words planes[L::kBits] = {};
  BELLPULL_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    const Words quad = L::Block::quad(blocks, run, q);
    if constexpr (L::kBits == 8) {
      planes[q] = quad;
    } else if constexpr (L::kBits == 6) {
      put_six_bits(quad, q % 4, planes + (q / 4 * 3));
    } else {
      planes[q / 2] |= formats::bits_of_bytes(quad, 0, 4, 4 * (q % 2));
      if constexpr (L::kBits == 5) planes[4] |= formats::bits_of_bytes(quad, 4, 1, q);
    }
  }
  BELLPULL_UNROLL
  for (int p = 0; p < L::kBits; ++p) store(tile + (p * kPlaneBytes) + (4 * output), planes[p]);
  auto* scales = reinterpret_cast<typename L::Scale*>(tile + L::kCodeBytes) + output;
  BELLPULL_UNROLL
  for (int at = 0; at < L::kParts * L::kKinds; ++at) {
    store_low<typename L::Scale>(scales + (at * kTile),
                                 L::Block::scale(blocks, run, at / L::kKinds, at % L::kKinds));
  }
}

template <class L>
BELLPULL_INLINE void put_blocks(const uint8_t* from, ptrdiff_t stride, uint8_t* __restrict to,
                                int output) {
  using Block = typename L::Block;
  constexpr int kWords = Block::kFormat.body_words();
  constexpr int kRuns = Block::kFormat.runs();
  const FileBlocks<Block> blocks(from, stride);
  if constexpr (L::kGrouped) {
    BELLPULL_UNROLL
    for (int kind = 0; kind < L::kKinds; ++kind) {
      Half halves[kLanes];
      store_low<Half>(halves, Block::factors(blocks) >> (16 * kind));
      auto* factors = reinterpret_cast<typename L::Factor*>(to) + (kind * kTile) + output;
      if constexpr (L::kCompact) {
        store(factors, widen(halves) * Block::kFormat.unit);
      } else {
        std::memcpy(factors, halves, sizeof halves);
      }
    }
  }
  to += L::kHeaderBytes;
  if constexpr (L::kCompact) {
#pragma GCC unroll 32
    for (int at = 0; at < kWords; ++at) {
      store(to + (at * kPlaneBytes) + (4 * output), blocks.word(at));
    }
  } else {
    BELLPULL_UNROLL
    for (int run = 0; run < kRuns; ++run)
      put_tile<L>(blocks, run, to + (run * L::kTileBytes), output);
  }
}

template <class T>
BELLPULL_INLINE void put_floats(const uint8_t* from, ptrdiff_t stride, uint8_t* __restrict tile,
                                int output) {
  constexpr int kWordColumns = sizeof(T) == 4 ? 1 : 2;
  T* to = reinterpret_cast<T*>(tile) + output;
  for (size_t first = 0; first < kTile * sizeof(T); first += 16) {
    Words words[4];
    transpose(from + first, stride, words);
    BELLPULL_UNROLL
    for (const Words word : words) {
      if constexpr (sizeof(T) == 4) {
        store(to, word);
      } else {
        store_halves(to, to + kTile, word);
      }
      to += kTile * kWordColumns;
    }
  }
}

// A step is one block of every row.
template <class L, int StepTiles, ptrdiff_t BlockBytes>
BELLPULL_OUTLINE void pack_strip(const StripPacking& p) {
  constexpr ptrdiff_t kStepBytes = StepTiles * L::kGroupBytes / L::kGroupTiles;
  constexpr ptrdiff_t kAheadBytes = L::kCompact ? 0 : BlockBytes * kLanes / 2;
  const ptrdiff_t stride = p.row_stride;
  const uint8_t* rows = p.rows;
  const uint8_t* ahead = p.ahead;
  uint8_t* to = p.strip + L::kLevelBytes;
  for (int left = p.tiles; left > 0; left -= StepTiles, rows += BlockBytes, to += kStepBytes) {
#pragma GCC unroll 1
    for (int output = 0; output < kTile; output += kLanes) {
      for (ptrdiff_t line = 0; line < kAheadBytes; line += 64) prefetch(ahead + line);
      ahead += kAheadBytes;
      if constexpr (L::kQuantized) {
        put_blocks<L>(rows + (output * stride), stride, to, output);
      } else {
        put_floats<typename L::Element>(rows + (output * stride), stride, to, output);
      }
    }
  }
}

}  // namespace

void BELLPULL_SET::pack(const StripPacking& operands) {
  with_layout(operands.type, [&]<class L>(L) {
    if constexpr (L::kLevelBytes > 0) store(operands.strip, operands.header);
    if constexpr (L::kQuantized) {
      constexpr int kRuns = L::Block::kFormat.runs();
      pack_strip<L, kRuns, L::Block::kFormat.block_bytes>(operands);
    } else {
      pack_strip<L, 1, kTile * sizeof(typename L::Element)>(operands);
    }
  });
}

}  // namespace bellpull::cpu
