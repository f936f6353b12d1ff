// Prefetches the pages of attention's next segment, at the pace at which this one's are read.
#pragma once

#include "backends/cpu/kernels/simd.h"
#include "backends/cpu/sequence_kernels.h"

namespace bellpull::cpu {
namespace {

// Four pages at once give half as much bandwidth again as one; see kStreamLines.
constexpr int kPageStreams = 4;

class PagePrefetcher {
 public:
  using Starts = const uint8_t * [kSegmentTokens / kPageTokens];

  BELLPULL_INLINE PagePrefetcher(const Segment& s, ptrdiff_t head_bytes, Starts& starts)
      : group_(starts), end_(starts), bytes_(head_bytes) {
    // The last page fills up its group.
    for (int at = 0; at < s.next.count || at % kPageStreams != 0; ++at) {
      const int page = s.next.pages[at < s.next.count ? at : s.next.count - 1];
      *end_++ = s.next.head + (page * s.page_stride);
    }
  }

  // Call it for each eighth of a read of so many bytes.
  template <int Bytes>
  BELLPULL_INLINE void keep_pace(int eighth) {
    constexpr int kSteps = (Bytes + (64 * kPageStreams) - 1) / (64 * kPageStreams);
    BELLPULL_UNROLL
    for (int n = eighth * kSteps / 8; n < (eighth + 1) * kSteps / 8; ++n) step();
  }

  BELLPULL_INLINE void step() {
    if (group_ == end_) return;
    BELLPULL_UNROLL
    for (int stream = 0; stream < kPageStreams; ++stream) prefetch(group_[stream] + offset_);
    offset_ += 64;
    if (offset_ < bytes_) return;
    offset_ = 0;
    group_ += kPageStreams;
  }

  BELLPULL_INLINE void finish() {
    while (group_ != end_) step();
  }

 private:
  const uint8_t** group_;
  const uint8_t** end_;
  ptrdiff_t offset_ = 0;
  ptrdiff_t bytes_;
};

}  // namespace
}  // namespace bellpull::cpu
