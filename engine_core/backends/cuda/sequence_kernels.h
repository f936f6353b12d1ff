// The kernels that work along a sequence, on its pages and states. See kernels.h for the rules.
#pragma once

#include "backends/cuda/kernels.h"
#include "model/positions.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic warning "-Wpadded"

namespace bellpull::cuda {

// --- kernels/store.cu

// One layer's keys and values, as [page][KV head]. A head has its keys and then its values, each
// in squares of 16 tokens by 16 dimensions that are laid out as `mma` wants them. Bytes are
// followed by their scales, as [keys, values][run of dimensions][token].
// A latent head has only what belongs to its keys. After a page's heads comes an Indexer's part:
// each token's key, and then each group's, as halves.
struct CacheView {
  uint8_t* data;
  int kv_heads;
  int head_size;
  int quantized;
  int sliding_window;
  int value_size;  // less than `head_size` for a latent head
  int index_size;
  int index_group;
  int unused;
};

constexpr int parts_of(const CacheView& cache) {
  return cache.value_size < cache.head_size ? 1 : 2;
}

constexpr int head_bytes(const CacheView& cache) {
  const int elements = parts_of(cache) * kPageTokens * cache.head_size;
  const int scales = parts_of(cache) * kPageTokens * ceil_div(cache.head_size, kQuantizedRun);
  return cache.quantized != 0 ? elements + (2 * scales) : 2 * elements;
}

constexpr size_t page_bytes(const CacheView& cache) {
  const int keys = cache.index_size == 0 ? 0 : kPageTokens + (kPageTokens / cache.index_group);
  return (size_t{1} * cache.kv_heads * head_bytes(cache)) + (size_t{2} * keys * cache.index_size);
}

struct SpanView {
  int first_row;
  int rows;  // 0 for one that pads the list
  int position;
  int first_page;  // in the window's lists of pages
  int state;
  int drafts;
};

struct RowPlace {
  int position;
  int along[kRopeAxes];
  int grid_end;
  int span_end;
};

struct RopeView {
  const float* frequencies;
  const int* axes;  // or null
  int pairs;
  float scale;
};

struct NewRows {
  RowsView keys, values;  // without keys, nothing is stored
  RopeView rope;
  float query_growth;
  int growth_period;
};

// x is the row. Its heads of queries, keys and values are dealt out to the warps of all y.
struct RopeAndStoreArgs {
  CacheView cache;
  RowsView queries;
  NewRows rows;
  const SpanView* spans;
  const int* row_spans;
  const int* pages;
  const RowPlace* places;
};
extern const Kernel<RopeAndStoreArgs> kRopeAndStore;

// --- kernels/attention.cu and kernels/prompt_attention.cu

inline constexpr int kSegmentTokens = 128;
inline constexpr int kBundleQueries = 16;
inline constexpr int kPromptQueries = 128;

struct Positions {
  int first;
  int end;
};

// How far ahead a row sees.
enum class Reach : uint8_t { Own, Grid, Span };

constexpr Positions seen_by(const RowPlace& row, int sliding_window, int reach) {
  const int own = row.position + 1;
  const int first = sliding_window > 0 && own > sliding_window ? own - sliding_window : 0;
  if (static_cast<Reach>(reach) == Reach::Own) return {first, own};
  return {first, static_cast<Reach>(reach) == Reach::Grid ? row.grid_end : row.span_end};
}

// Some of a span's queries for each KV head, which are numbered by row and then by head.
struct Bundle {
  int first_page;  // in the window's lists of pages
  int first;
  int count;
  int first_partial;  // or -1 if one block does all of its segments
  Positions seen;     // by any of them
  Positions own;      // the part that this block does
};

constexpr int first_segment(const Bundle& bundle) { return bundle.seen.first / kSegmentTokens; }
constexpr int segments_of(const Bundle& bundle) {
  return ceil_div(bundle.seen.end, kSegmentTokens) - first_segment(bundle);
}

struct AttendArgs {
  CacheView cache;
  RowsView queries, out;
  const Bundle* bundles;
  const int* pages;
  const float* sinks;
  float* partials;  // [bundle][segment][query][KV head][values, peak, total]
  const RowPlace* places;
  const uint32_t* seen;  // from an Indexer: for each row, a bit for each group; or null
  int words;             // of a row of those
  int group;
  int reach;
  float scale;
  // With `stores`, each span is one bundle of one row, and kAttend does kRopeAndStore's work too.
  NewRows rows;
  int stores;
  int unused;
};
// x is a bundle and y a KV head. The second is for a quantised cache.
extern const Kernel<AttendArgs> kAttend[2];

// Its shared memory ends with the queries' values so far. For the largest heads, Turing's just
// holds it.
inline constexpr int kAttendFixedBytes = 31872;
constexpr int attend_shared_bytes(const CacheView& cache) {
  return kAttendFixedBytes +
         (kBundleQueries * (cache.value_size + 4) * static_cast<int>(sizeof(float)));
}

// It follows kAttend for bundles with partials. z is the query.
extern const Kernel<AttendArgs> kMerge;

// x is a KV head, y a bundle and z a part of the values.
struct PromptAttention {
  Kernel<AttendArgs> kernel;
  int shared_bytes;
  int head_size;
  int parts;
  int unused = 0;
};
extern const PromptAttention kPromptAttentions[3];

// --- kernels/indexer.cu

inline constexpr int kChoosingBlocks = 64;  // bounds the scores held at once

// x is the row, and a thread has a dimension. A block of kChooseGroups does several rows.
struct IndexArgs {
  CacheView cache;
  RowsView queries, keys;
  const SpanView* spans;
  const int* row_spans;
  const int* pages;
  const RowPlace* places;
  const RowPlace* group_places;  // by row: that of its group's first position
  RopeView rope;
  const float* key_norm;
  float* scores;  // [block][group]
  uint32_t* seen;
  float epsilon;
  int words;
  int chosen;
  int unused;
};
extern const Kernel<IndexArgs> kStoreTokenKeys, kStoreGroupKeys, kChooseGroups;

// --- kernels/recurrent.cu

inline constexpr int kConvolvedRows = 32;
inline constexpr int kLaneKeys = 16;  // of a column of the state
inline constexpr int kNarrowLanes =
    8;  // that share such a column, if they are enough; or else a warp
static_assert(kLaneKeys * kLanes == kMaxHeadSize && kMaxTaps <= kConvolvedRows);

// x is the span. For kConv1d, y is a head of the queries, keys or values, and z a block of rows.
// For the delta rules, y is a value head, and z a block of its columns.
struct GatedDeltaNetArgs {
  RowsView in, a, b, out;
  const SpanView* spans;
  float* convolved;  // from kConv1d, in the shape of `in`
  const float* convolution;
  const float* decay;
  const float* decay_bias;
  float* states;  // as GatedDeltaNetSpec has them; the matrices are [head][value][key]
  size_t state_stride;
  // kConv1d moves each span's confirmed drafts here from its state, and counts them.
  float* confirmed;
  int* confirmed_counts;
  int position_at, drafts_at, draft_floats, unused;
  int key_heads, value_heads, key_size, value_size, taps, cycles_keys;
};
extern const Kernel<GatedDeltaNetArgs> kConv1d, kNarrowDeltaRule, kWideDeltaRule;

// x is the span, and y a block of channels.
struct CausalConvArgs {
  RowsView in, out;
  const SpanView* spans;
  const float* weights;
  float* states;
  size_t state_stride;
  int taps, dilation, ring_rows, unused;
};
extern const Kernel<CausalConvArgs> kCausalConv;

}  // namespace bellpull::cuda

#pragma GCC diagnostic pop
