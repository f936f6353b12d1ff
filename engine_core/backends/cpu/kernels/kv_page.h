// Rounds keys, values and queries to integers, and finds them in a page (see `head_bytes`).
//
// Each 16-bit vector is scaled so that no sum of attention can overflow 32 bits. Keys and queries
// have a bounded length, and so a bounded product. Values leave room for their weights' sum.
#pragma once

#include "backends/cpu/kernels/pairs.h"
#include "backends/cpu/sequence_kernels.h"

namespace bellpull::cpu {
namespace {

constexpr float kLargestShort = 32767;
constexpr float kLongestKey = 46000;  // its square is under 2^31, with room for the rounding
constexpr float kLargestValue = 8191;
constexpr float kLargestWeightSum = 260000;  // times kLargestValue, the same
constexpr float kLargestHalf = 65504;
constexpr float kLeastPeak = 1e-6F;  // keeps slow subnormals out of products with a scale

BELLPULL_INLINE Floats finite(const float* from) {
  return larger(smaller(widen(from), splat(kLargestHalf)), splat(-kLargestHalf));
}

// Where the parts of a head are in its page, in bytes. The keys come first.
template <class Code>
struct PageLayout {
  // The scale of 16-bit codes is too small for a half.
  using Scale = std::conditional_t<sizeof(Code) == 1, Half, BF16>;

  BELLPULL_INLINE PageLayout(int head_size, bool is_latent)
      : run(sizeof(Code) == 1 ? kQuantizedRun : head_size),
        key_scales(ptrdiff_t{head_size} * kPageTokens * sizeof(Code)),
        value_scales(key_scales + (ptrdiff_t{runs(head_size)} * kPageTokens * sizeof(Scale))),
        values((2 * value_scales) - key_scales),
        bytes(is_latent ? value_scales : 2 * value_scales) {}

  // Not `runs_in`, whose one copy in the program may be compiled for another instruction set.
  BELLPULL_INLINE static int runs(int head_size) {
    return sizeof(Code) == 1 ? (head_size + kQuantizedRun - 1) / kQuantizedRun : 1;
  }
  // Of the run that has dimension `d`, from `key_scales` or `value_scales`.
  BELLPULL_INLINE static ptrdiff_t scales_of(int d) {
    return sizeof(Code) == 1 ? d / kQuantizedRun * ptrdiff_t{kPageTokens * sizeof(Scale)} : 0;
  }

  int run;  // dimensions that share a scale
  ptrdiff_t key_scales;
  ptrdiff_t value_scales;
  ptrdiff_t values;
  ptrdiff_t bytes;
};

// Among a page's values.
BELLPULL_INLINE ptrdiff_t value_index(ptrdiff_t token, ptrdiff_t d) {
  return (d / kChunk * kChunk * kPageTokens) + (token / 2 * 2 * kChunk) + (d % kChunk * 2) +
         (token % 2);
}

// Rounds `size` floats to codes, and returns their scale. Keys and queries have `is_key`.
BELLPULL_INLINE BF16 round_to_codes(const float* from, int size, bool is_key, int16_t* codes) {
  Floats peaks = splat(kLeastPeak);
  Floats squares{};
  for (int d = 0; d < size; d += kLanes) {
    const Floats x = finite(from + d);
    peaks = larger(magnitude(x), peaks);
    squares = fma(x, x, squares);
  }
  float scale = largest(peaks) * (is_key ? 1 / kLargestShort : 1 / kLargestValue);
  if (is_key) {
    const float least = __builtin_sqrtf(sum(squares)) * (1 / kLongestKey);
    scale = least > scale ? least : scale;
  }
  const uint32_t rounded_up = (as<uint32_t>(scale) + 0xFFFFU) & 0xFFFF0000U;
  const float inverse = 1 / as<float>(rounded_up);
  for (int d = 0; d < size; d += kLanes) narrow(codes + d, nearest(finite(from + d) * inverse));
  return {static_cast<uint16_t>(rounded_up >> 16U)};
}

// As Q8_0 does.
BELLPULL_INLINE Half round_to_codes(const float* from, int size, bool /*is_key*/, int8_t* codes) {
  Floats peaks{};
  for (int d = 0; d < size; d += kLanes) peaks = larger(magnitude(finite(from + d)), peaks);
  const float peak = largest(peaks);
  const float inverse = peak > 1e-20F ? 127 / peak : 0;
  for (int d = 0; d < size; d += kLanes) narrow(codes + d, nearest(finite(from + d) * inverse));
  Half scale[kLanes];
  narrow(scale, splat(peak / 127));
  return scale[0];
}

template <class Code>
void store_token(const float* key, const float* value, int head_size, int token, uint8_t* head) {
  const PageLayout<Code> layout(head_size, value == nullptr);
  alignas(64) Code codes[kMaxKeySize];
  auto round_runs = [&](const float* from, bool is_key, ptrdiff_t scales) {
    for (int d = 0; d < head_size; d += layout.run) {
      const int size = d + layout.run < head_size ? layout.run : head_size - d;
      reinterpret_cast<typename PageLayout<Code>::Scale*>(head + scales +
                                                          layout.scales_of(d))[token] =
          round_to_codes(from + d, size, is_key, codes + d);
    }
  };
  round_runs(key, true, layout.key_scales);
  Code* keys = reinterpret_cast<Code*>(head) + (2 * token);
  for (ptrdiff_t d = 0; d < head_size; d += 2)
    std::memcpy(keys + (d * kPageTokens), codes + d, 2 * sizeof(Code));
  if (value == nullptr) return;
  round_runs(value, false, layout.value_scales);
  for (int first = 0; first < head_size; first += kChunk) {
    Code* values = reinterpret_cast<Code*>(head + layout.values) + value_index(token, first);
    for (ptrdiff_t d = 0; d < kChunk; ++d) values[2 * d] = codes[first + d];
  }
}

void store_kv(const float* key, const float* value, int head_size, int token, bool quantized,
              uint8_t* head) {
  (quantized ? store_token<int8_t> : store_token<int16_t>)(key, value, head_size, token, head);
}

// `bytes` is a power of two up to kBytes. Made a constant, it needs no call of memcpy.
template <size_t kBytes>
void copy_strided(const uint8_t* from, uint8_t* to, size_t bytes, int count, ptrdiff_t stride) {
  if constexpr (kBytes > 1) {
    if (bytes < kBytes) {
      copy_strided<kBytes / 2>(from, to, bytes, count, stride);
      return;
    }
  }
  for (ptrdiff_t at = 0; at < count * stride; at += stride) std::memcpy(to + at, from + at, kBytes);
}

template <class Code>
void copy_tokens(const GroupCopy& c) {
  const PageLayout<Code> layout(c.head_size, false);
  auto copy_rows = [&](ptrdiff_t start, ptrdiff_t size, int count) {
    copy_strided<4 * kPageTokens>(c.from + start + (c.from_token * size),
                                  c.to + start + (c.to_token * size), c.tokens * size, count,
                                  size * kPageTokens);
  };
  copy_rows(0, 2 * sizeof(Code), c.head_size / 2);
  copy_rows(layout.key_scales, sizeof(typename PageLayout<Code>::Scale),
            2 * layout.runs(c.head_size));
  for (int d = 0; d < c.head_size; d += kChunk) {
    const uint8_t* from = c.from + layout.values + (value_index(c.from_token, d) * sizeof(Code));
    uint8_t* to = c.to + layout.values + (value_index(c.to_token, d) * sizeof(Code));
    if (c.tokens == 1) {
      copy_strided<sizeof(Code)>(from, to, sizeof(Code), kChunk, 2 * sizeof(Code));
    } else {
      std::memcpy(to, from, sizeof(Code) * kChunk * c.tokens);
    }
  }
}

void copy_group(const GroupCopy& copy) {
  (copy.quantized ? copy_tokens<int8_t> : copy_tokens<int16_t>)(copy);
}

}  // namespace
}  // namespace bellpull::cpu
