#pragma once

#include <vector>

#include "formats/row_reader.h"
#include "model/spec.h"
#include "model/window.h"

namespace bellpull {

// A table of n-grams' embeddings, which is larger than memory and so stays in its files.
class NGramTable {
 public:
  explicit NGramTable(const NGramSpec& spec);

  // Of a row's embeddings, side by side.
  [[nodiscard]] int width() const { return static_cast<int>(spec_.sizes.size()) * columns_; }
  // Asks the system for all that the window needs, so that the disk works while layers run.
  void read_ahead(const Window& window);
  // The embeddings of the window that `read_ahead` was last given.
  [[nodiscard]] std::vector<float> read() const;

 private:
  struct Entry {
    int shard;
    int row;
  };

  void find_entries(std::span<const int> history, int position);

  NGramSpec spec_;
  int columns_;
  std::vector<formats::RowReader> shards_;
  std::vector<int64_t> shard_ends_;
  std::vector<Entry> wanted_;  // by row of the window, and then by head
};

}  // namespace bellpull
