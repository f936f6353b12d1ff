#pragma once

#include <algorithm>
#include <vector>

#include "backends/cuda/queue.h"
#include "backends/cuda/sequence_kernels.h"
#include "model/window.h"

namespace bellpull::cuda {

inline RowPlace place_of(const Span& span, int position) {
  const auto [time, y, x] = rope_position(span.grids, position);
  return {position, {time, y, x}, end_of_grid(span.grids, position), span.position + span.rows};
}

// Whether each span is one row that no other span sees, as one with the same prefix might. For more
// spans than these it is not worth finding out.
inline bool are_lone_rows(std::span<const Span> spans) {
  constexpr size_t kMostSpans = 64;
  auto sees = [](const Span& reader, const Span& writer) {
    const size_t index = writer.position / kPageTokens;
    auto share = [&](std::span<const int> a, std::span<const int> b) {
      return index < std::min(a.size(), b.size()) && a[index] == b[index];
    };
    return &reader != &writer && reader.position >= writer.position &&
           (share(reader.pages, writer.pages) || share(reader.sliding_pages, writer.sliding_pages));
  };
  return spans.size() <= kMostSpans && std::ranges::all_of(spans, [&](const Span& writer) {
           return writer.rows == 1 && std::ranges::none_of(spans, [&](const Span& other) {
                    return sees(other, writer);
                  });
         });
}

// A window's spans and pages, as kernels read them.
struct Spans {
  Spans() = default;
  Spans(Queue& queue, const Window& running) : window(&running), rows(running.rows()) {
    std::vector<int> owners;
    std::vector<int> all_pages;
    std::vector<int> all_sliding;
    for (const Span& span : running.spans) {
      const auto first = static_cast<int>(all_pages.size());
      const size_t count = ceil_div(span.position + span.rows, kPageTokens);
      owners.insert(owners.end(), span.rows, static_cast<int>(all.size()));
      all.push_back({span.first_row, span.rows, span.position, first, span.state, span.drafts});
      for (int row = 0; row < span.rows; ++row)
        all_places.push_back(place_of(span, span.position + row));
      all_pages.insert(all_pages.end(), span.pages.data(), span.pages.data() + count);
      if (span.sliding_pages.size() < count) continue;
      all_sliding.resize(all_pages.size());
      std::copy_n(span.sliding_pages.begin(), count, all_sliding.begin() + first);
    }
    has_lone_rows = are_lone_rows(running.spans);
    all.resize(padded(static_cast<int>(all.size())));
    staged = queue.stage(all);
    places = queue.stage(all_places);
    row_spans = queue.stage(owners);
    pages = queue.stage(all_pages);
    sliding_pages = queue.stage(all_sliding);
  }

  const Window* window = nullptr;
  int rows = 0;
  bool has_lone_rows = false;
  std::vector<SpanView> all;
  std::vector<RowPlace> all_places;
  const RowPlace* places = nullptr;
  const SpanView* staged = nullptr;
  const int* row_spans = nullptr;
  const int* pages = nullptr;
  const int* sliding_pages = nullptr;
};

}  // namespace bellpull::cuda
