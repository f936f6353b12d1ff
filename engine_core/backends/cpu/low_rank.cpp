#include "backends/cpu/low_rank.h"

#include <algorithm>

namespace bellpull::cpu {
namespace {

constexpr size_t kLineFloats = 16;

}  // namespace

void LowRankRunner::begin() {
  terms_.clear();
  tasks_.clear();
  product_count_ = 0;
}

void LowRankRunner::add(const TiledMatrix& weights) {
  for (const HostLowRank& low_rank : weights.adapters()) {
    const auto rows = std::ranges::equal_range(rows_, low_rank.adapter, {}, &AdaptedRow::adapter);
    if (rows.empty()) continue;
    for (size_t first = 0; first < rows.size(); first += kShrinkRows)
      tasks_.push_back({terms_.size(), first});
    terms_.push_back({&weights, &low_rank, rows, product_count_});
    // Whole cache lines, because different threads write neighbouring terms.
    product_count_ += round_up(rows.size() * low_rank.rank, kLineFloats);
  }
  products_.reserve(product_count_);
}

void LowRankRunner::shrink(const HostRows& in, int task) {
  const auto [index, first] = tasks_[task];
  const Term& term = terms_[index];
  const HostLowRank& low_rank = *term.low_rank;
  Shrink s{.codes = low_rank.a,
           .is_int8 = low_rank.is_int8,
           .rank = low_rank.rank,
           .columns = in.width(),
           .units = low_rank.units.data(),
           .count = static_cast<int>(std::min<size_t>(kShrinkRows, term.rows.size() - first)),
           .in = {},
           .scales = {},
           .out = products_.data() + term.first_product + (first * low_rank.rank)};
  for (int r = 0; r < s.count; ++r) {
    s.in[r] = in.row(term.rows[first + r].row);
    s.scales[r] = term.rows[first + r].scale;
  }
  kernels_.shrink(s);
}

void LowRankRunner::prefetch(const TiledMatrix& weights, int strip) const {
  for (const Term& term : terms_) {
    if (term.weights != &weights) continue;
    const uint8_t* codes = term.low_rank->strip(strip);
    for (size_t at = 0; at < term.low_rank->strip_bytes; at += 64)
      __builtin_prefetch(codes + at, 0, 2);
  }
}

void LowRankRunner::expand(const TiledMatrix& weights, int strip, int first_row,
                           const StripMatmul& p) const {
  for (const Term& term : terms_) {
    if (term.weights != &weights) continue;
    const auto from = [&](int row) {
      return std::ranges::lower_bound(term.rows, row, {}, &AdaptedRow::row) - term.rows.begin();
    };
    const ptrdiff_t first = from(first_row);
    const HostLowRank& low_rank = *term.low_rank;
    kernels_.expand({.codes = low_rank.strip(strip),
                     .is_int8 = low_rank.is_int8,
                     .rank = low_rank.rank,
                     .in = products_.data() + term.first_product + (first * low_rank.rank),
                     .rows = term.rows.data() + first,
                     .count = static_cast<int>(from(first_row + p.rows) - first),
                     .first_row = first_row,
                     .out = p.out,
                     .out_stride = p.out_stride});
  }
}

}  // namespace bellpull::cpu
