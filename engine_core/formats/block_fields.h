// What the decoders of blocks share.
//
// Each quantised type has one decoder, which is written in terms of 32-bit words. It reads a block
// through a view, whose words are scalars, or vectors with one matrix row in each lane. So the same
// few lines serve the loader, the CPU's kernels and CUDA's. A view has:
//
//   head()    the word that begins with the block's float scale or factors
//   word(i)   word i of the rest, the body
//   point(i)  point i of the type's grid, for `octet_of`
//   and the operations of ScalarWords
//
// A decoder has kFormat, and:
//
//   quad(b, run, q)            the codes of the run's columns 4q to 4q + 3, a byte each
//   scale(b, run, part, kind)  a scale (kind 0) or a minimum (kind 1), as its ScaleType's bits
//   factors(b)                 with ScaleType::Byte, the two kinds' factors as halves
//
// Every function is inlined, so the linker cannot give one instruction set's copy to another.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/format.h"

#ifdef __CUDACC__
#define BELLPULL_SHARED __host__ __device__ __forceinline__
#else
#define BELLPULL_SHARED [[gnu::always_inline]] inline
#endif

namespace bellpull::formats {

inline constexpr uint32_t kEachByte = 0x01010101U;

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class W>
BELLPULL_SHARED W bits_at(W word, int first, int count) {
  return (word >> first) & ((1U << count) - 1);
}

// `count` bits of each byte from bit `first`, moved to bit `to`.
template <class W>
BELLPULL_SHARED W bits_of_bytes(W word, int first, int count, int to = 0) {
  const W moved = first < to ? word << (to - first) : word >> (first - to);
  return moved & (kEachByte * (((1U << count) - 1) << to));
}

// Field `index` of an array of `Bits`-bit fields that begins at word `first`.
template <int Bits, class B>
BELLPULL_SHARED auto field(const B& b, int first, unsigned index) {
  return bits_at(b.word(first + (index * Bits / 32)), index * Bits % 32, Bits);
}

// 16 bytes from word `first`, whose low nibbles are columns 0 to 15 and whose high ones the rest.
template <class B>
BELLPULL_SHARED auto nibbles(const B& b, int first, unsigned q) {
  return bits_of_bytes(b.word(first + (q % 4)), q / 4 * 4, 4);
}

// 2-bit codes from word `first`, where four runs share each 32 bytes.
template <class B>
BELLPULL_SHARED auto crumbs(const B& b, int first, unsigned run, unsigned q, int to = 0) {
  return bits_of_bytes(b.word(first + (run / 4 * 8) + q), run % 4 * 2, 2, to);
}

// What most decoders say.
struct PlainBlock {
  template <class B>
  BELLPULL_SHARED static auto factors(const B& b) {
    return b.head();
  }
};

// The operations for which a vector has quicker ways than these.
struct ScalarWords {
  template <class W>
  BELLPULL_SHARED static W repeat_byte(W word, int index) {
    const W byte = bits_at(word, 8 * index, 8);
    const W pair = byte | (byte << 8);
    return pair | (pair << 16);
  }
  // Each byte is a fraction of 256. Gives its first digit in base 3, once it is multiplied by
  // `power` and the whole part is dropped.
  template <class W>
  BELLPULL_SHARED static W ternary_digits(W word, uint32_t power) {
    constexpr uint32_t kEven = 0x00FF00FFU;
    const W even = (((word & kEven) * power) & kEven) * 3;
    const W odd = ((((word >> 8) & kEven) * power) & kEven) * 3;
    return ((even >> 8) & kEven) | (odd & ~kEven);
  }
};

// The codes of eight columns, a byte each.
template <class W>
struct Octet {
  W low, high;
};

// How many points of its grid make a run: the 3-bit types have points of 4 columns.
template <class Block>
inline constexpr int kRunPoints = Block::kFormat.block_bytes * 8 < 3 * 256 ? 4 : 8;

// The run's columns 8j to 8j + 7 as nibbles (see grid_blocks.h). `point(k)` is the run's point k.
template <class Block, class B, class Point>
BELLPULL_SHARED auto grid_codes(const B& b, unsigned run, unsigned j, const Point& point) {
  if constexpr (kRunPoints<Block> == 4)
    return point(j) | Block::flags(b, run, j);
  else
    return point(2 * j) | (point((2 * j) + 1) << 4) | Block::flags(b, run, j);
}

// The run's columns 8j to 8j + 7, for any decoder.
template <class Block, class B>
BELLPULL_SHARED auto octet_of(const B& b, unsigned run, unsigned j) {
  using W = decltype(b.word(0));
  if constexpr (Block::kFormat.grid_bytes > 0) {
    const W both =
        grid_codes<Block>(b, run, j, [&](unsigned k) { return b.point(Block::index(b, run, k)); });
    return Octet<W>{bits_of_bytes(both, 0, 4), bits_of_bytes(both, 4, 4)};
  } else {
    return Octet<W>{Block::quad(b, run, 2 * j), Block::quad(b, run, (2 * j) + 1)};
  }
}

}  // namespace bellpull::formats
