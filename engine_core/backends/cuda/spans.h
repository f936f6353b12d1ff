#pragma once

#include <algorithm>
#include <vector>

#include "backends/cuda/queue.h"
#include "model/window.h"

namespace bellpull::cuda {

// A window's spans and pages, as kernels read them.
struct Spans {
  Spans() = default;
  Spans(Queue& queue, const Window& window) : rows(window.rows()) {
    std::vector<int> owners;
    std::vector<int> all_pages;
    std::vector<int> all_sliding;
    for (const Span& span : window.spans) {
      const auto first = static_cast<int>(all_pages.size());
      const size_t count = ceil_div(span.position + span.rows, kPageTokens);
      owners.insert(owners.end(), span.rows, static_cast<int>(all.size()));
      all.push_back({span.first_row, span.rows, span.position, first, span.state});
      all_pages.insert(all_pages.end(), span.pages.data(), span.pages.data() + count);
      if (span.sliding_pages.size() < count) continue;
      all_sliding.resize(all_pages.size());
      std::copy_n(span.sliding_pages.begin(), count, all_sliding.begin() + first);
    }
    staged = queue.stage(all);
    row_spans = queue.stage(owners);
    pages = queue.stage(all_pages);
    sliding_pages = queue.stage(all_sliding);
  }

  int rows = 0;
  std::vector<SpanView> all;
  const SpanView* staged = nullptr;
  const int* row_spans = nullptr;
  const int* pages = nullptr;
  const int* sliding_pages = nullptr;
};

}  // namespace bellpull::cuda
