#include "model/ngram_table.h"

#include <algorithm>

#include "model/require.h"
#include "runtime/progress.h"

namespace bellpull {

NGramTable::NGramTable(const NGramSpec& spec) : spec_(spec), columns_(spec.shards.at(0).columns) {
  int64_t rows = 0;
  for (const TensorSource& shard : spec.shards) {
    require(shard.columns == columns_, "the shards of an n-gram table differ in width");
    shards_.emplace_back(shard);
    shard_ends_.push_back(rows += shard.rows);
  }
  require(spec.multipliers.size() > 1 && !spec.sizes.empty() &&
              spec.sizes.size() % (spec.multipliers.size() - 1) == 0 &&
              spec.offsets.size() == spec.sizes.size(),
          "an n-gram table's heads do not fit together");
  for (size_t head = 0; head < spec.sizes.size(); ++head) {
    require(spec.sizes[head] > 0 && spec.offsets[head] >= 0 &&
                spec.sizes[head] <= rows - spec.offsets[head],
            "a head lies outside its n-gram table");
  }
}

void NGramTable::find_entries(std::span<const int> history, int position) {
  const size_t heads_each = spec_.sizes.size() / (spec_.multipliers.size() - 1);
  uint64_t hash = history[position] * spec_.multipliers[0];
  bool is_cut = false;
  size_t head = 0;
  for (int back = 1; back < std::ssize(spec_.multipliers); ++back) {
    is_cut = is_cut || back > position || history[position - back] == spec_.end_token;
    hash ^= (is_cut ? spec_.end_token : history[position - back]) * spec_.multipliers[back];
    for (; head < back * heads_each; ++head) {
      const int64_t row = spec_.offsets[head] + static_cast<int64_t>(hash % spec_.sizes[head]);
      const auto shard = std::ranges::upper_bound(shard_ends_, row) - shard_ends_.begin();
      const int64_t first = shard_ends_[shard] - spec_.shards[shard].rows;
      wanted_.push_back({static_cast<int>(shard), static_cast<int>(row - first)});
    }
  }
}

void NGramTable::read_ahead(const Window& window) {
  wanted_.clear();
  for (const Span& span : window.spans) {
    for (int row = 0; row < span.rows; ++row) find_entries(span.history, span.position + row);
  }
  for (const auto [shard, row] : wanted_) {
    shards_[shard].read_ahead(row);
    Progress::note();
  }
}

std::vector<float> NGramTable::read() const {
  std::vector<float> floats(wanted_.size() * columns_);
  for (float* to = floats.data(); const auto [shard, row] : wanted_) {
    shards_[shard].read_floats(row, to);
    to += columns_;
    Progress::note();  // a slow disk is not a hung stage
  }
  return floats;
}

}  // namespace bellpull
