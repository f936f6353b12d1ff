#include "model/pooling.h"

#include <algorithm>
#include <vector>

namespace bellpull {
namespace {

int first_row_of(const Window& window, const Output& output) {
  return (std::ranges::upper_bound(window.spans, output.row, {}, &Span::first_row) - 1)->first_row;
}

// On the host, where it costs a thousandth of a layer. Rows are added in order.
std::vector<float> means(const Window& window, const std::vector<float>& rows, size_t width) {
  std::vector<float> all(window.outputs.size() * width);
  float* mean = all.data();
  for (const Output& output : window.outputs) {
    const int first = first_row_of(window, output);
    for (int row = first; row <= output.row; ++row) {
      for (size_t i = 0; i < width; ++i) mean[i] += rows[(row * width) + i];
    }
    for (size_t i = 0; i < width; ++i) mean[i] /= static_cast<float>(output.row + 1 - first);
    mean += width;
  }
  return all;
}

}  // namespace

void pool(Backend& backend, const Window& window, Pooling pooling, const RowBuffer& in, int width,
          RowBuffer& out) {
  if (pooling == Pooling::Mean) {
    backend.upload(means(window, backend.download(in), width), out);
    return;
  }
  std::vector<int> rows;
  rows.reserve(window.outputs.size());
  for (const Output& output : window.outputs)
    rows.push_back(pooling == Pooling::First ? first_row_of(window, output) : output.row);
  backend.select(in, rows, out);
}

}  // namespace bellpull
