#pragma once

#include <vector>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/rope.h"

namespace bellpull::cpu {

// Up to here an Indexer chooses every group, so that plain attention gives the result.
inline int dense_positions(const KvShape& kv, const Indexer& indexer) {
  return ((indexer.groups + 1) * kv.index_group) - 1;
}

// Attention over the positions that an Indexer chooses. Those of one row are copied side by side,
// a segment at a time, for the kernel of plain attention. So only the scoring grows with the
// context.
class SparseAttention {
 public:
  SparseAttention(const SequenceKernels& kernels, ThreadPool& thread_pool, const KvShape& kv)
      : kernels_(kernels), thread_pool_(thread_pool), kv_(kv), segments_(thread_pool.size()) {}

  // Applies RoPE to the indexer's queries, and stores its keys.
  void store(const AttentionLayer& layer, const Indexer& indexer, const Window& window,
             HostRows& queries, const HostRows& keys) const;
  // For the rows past `dense_positions`.
  void attend(const AttentionLayer& layer, const Indexer& indexer, const Window& window,
              const HostRows& queries);

 private:
  struct Row {
    const Span* span;
    int row;
    int end;                      // its position, plus 1
    std::vector<float> scores{};  // by whole group
    std::vector<int> groups{};    // those that it sees, in order
    int seen = 0;                 // positions in those
  };

  void score(const AttentionLayer& layer, const Indexer& indexer, const HostRows& queries,
             std::span<Row> rows) const;
  void choose(const Indexer& indexer, Row& row) const;
  void attend_segment(const AttentionLayer& layer, const Row& row, int kv_head, int segment,
                      int worker, Partial* out);
  void attend_rows(const AttentionLayer& layer, const Indexer& indexer, std::span<const Row> rows);

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  KvShape kv_;
  std::vector<std::vector<uint8_t>> segments_;  // by worker: one head's pages
  Scratch<Partial> partials_;
};

}  // namespace bellpull::cpu
