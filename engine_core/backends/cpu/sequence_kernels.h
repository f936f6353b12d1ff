// The inner loops that work along a sequence, on its pages and states, and their operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "model/sizes.h"

namespace bellpull::cpu {

inline constexpr int kSegmentTokens = 512;
inline constexpr int kSegmentQueries = 6;
inline constexpr int kChunk = 16;  // dimensions of a page's values that lie together

// How many scales a key has, and a value.
constexpr int runs_in(int head_size, bool quantized) {
  return quantized ? (head_size + kQuantizedRun - 1) / kQuantizedRun : 1;
}

// One KV head's part of a page has integer codes, of 16 bits or else of 8, and 16-bit scales:
//
//   the keys           [pair of dimensions][token][2]
//   the keys' scales   [run][token]
//   the values' scales [run][token]
//   the values         [chunk][pair of tokens][dimension][2]
//
// A latent head has only the first two. Pairs lie together because their products are summed.
constexpr ptrdiff_t head_bytes(int head_size, int latent, bool quantized) {
  const ptrdiff_t token =
      (quantized ? head_size : 2 * head_size) + (2 * runs_in(head_size, quantized));
  return token * (latent > 0 ? 1 : 2) * kPageTokens;
}

// An Indexer's part of a page has each token's key, and then each group's, as halves.
constexpr ptrdiff_t index_bytes(int size, int group) {
  return size == 0 ? 0 : ptrdiff_t{kPageTokens + (kPageTokens / group)} * size * 2;
}

// Softmax-weighted values, not yet divided by `total`. Weights are relative to exp(peak).
struct Partial {
  alignas(64) float values[kMaxHeadSize];
  float peak;
  float total;
};

struct Positions {
  int first;
  int end;
};

// Some pages of one KV head.
struct Pages {
  const uint8_t* head;  // its place in page 0
  const int* pages;
  int count;
};

// Some queries against one KV head, over up to kSegmentTokens positions.
struct Segment {
  const float* queries[kSegmentQueries];
  // A query sees positions [first, end), which may be none. Neither falls from query to query.
  int first[kSegmentQueries];
  int end[kSegmentQueries];
  int count;
  const uint8_t* head;  // this head's place in page 0
  ptrdiff_t page_stride;
  const int* pages;
  Pages next;  // to prefetch meanwhile
  int head_size;
  int latent;  // as in KvShape
  float scale;
  bool quantized;
};

// An Indexer's group of tokens, from one head's page to another's.
struct GroupCopy {
  const uint8_t* from;
  ptrdiff_t from_token;
  uint8_t* to;
  ptrdiff_t to_token;
  int tokens;  // a power of two, by which both places divide
  int head_size;
  bool quantized;
};

// One token's key for an Indexer. The last of a group makes the group's key too.
struct IndexKey {
  const float* key;
  uint8_t* page;
  int token;
  int size;
  int group;
  const float* norm;
  float epsilon;
  const float* cos_sin;  // of the group's first position
  int pairs;
};

// One row's scores for `count` groups, from the first of pages[0].
struct IndexScores {
  const float* queries;
  int heads;
  int size;
  int group;
  const uint8_t* index;  // its place in page 0
  ptrdiff_t page_stride;
  const int* pages;
  int count;
  float* scores;
};

// Gated DeltaNet's causal convolution of one head's channels, over the rows of a span.
struct Conv1d {
  float* rows;  // overwritten
  ptrdiff_t row_stride;
  int count;
  int size;
  const float* weights;  // [tap][channel]
  float* history;        // [tap - 1][channel]
  ptrdiff_t channels;
  int taps;
  float length;  // if not 0, each result is scaled to this length
};

// Gated DeltaNet's update of one value head's state, over the rows of a span.
struct DeltaRule {
  const float *queries, *keys, *values;
  ptrdiff_t row_stride;
  const float *kept, *written;  // for each row: the state's decay, and the share of the new value
  int count;
  int key_size;
  int value_size;
  float* state;
  float* out;
  ptrdiff_t out_stride;
};

struct SequenceKernels {
  // `cos_sin` has a cosine for each pair of dimensions, then as many sines.
  void (*rope)(float* head, const float* cos_sin, int pairs);
  // `value` is null for a latent head.
  void (*store_kv)(const float* key, const float* value, int head_size, int token, bool quantized,
                   uint8_t* head);
  void (*copy_group)(const GroupCopy& copy);
  void (*attend)(const Segment& segment, Partial* out);
  void (*merge)(Partial& into, const Partial& next, int head_size);
  void (*store_index)(const IndexKey& key);
  void (*score_index)(const IndexScores& scores);
  // out += silu(the sum of rows[tap] * weights[tap]). A null row counts as zeros.
  void (*convolve)(const float* const* rows, const float* weights, int taps, int channels,
                   float* out);
  void (*conv1d)(const Conv1d& convolution);
  void (*delta_rule)(const DeltaRule& recurrence);
};

}  // namespace bellpull::cpu
