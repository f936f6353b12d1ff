// The operations that a device, a CPU or a GPU, offers to a stage.
//
// Every operation must give a row the same bits whatever other rows are beside it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/handoff.h"
#include "model/readers.h"
#include "model/spec.h"
#include "model/window.h"

namespace bellpull {

// Something in the device's memory. Only the back end that made it looks inside.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

class Matrix : public Resource {};  // weights

// Activations: floats of a fixed width, any number of rows.
class RowBuffer : public Resource {
 public:
  Readers readers = kAllReaders;  // of what the running step writes to it
};

// The ranges of the device's memory that hold one page or one state, in the order of the layers.
using Extents = std::vector<std::span<uint8_t>>;

inline size_t bytes_in(const Extents& extents) {
  size_t bytes = 0;
  for (const std::span<uint8_t> extent : extents) bytes += extent.size();
  return bytes;
}

// The keys and values of a stage's layers.
class KvCache : public Resource {
 public:
  virtual void copy_page(bool sliding, int from, int to) = 0;
  [[nodiscard]] virtual Extents extents(bool sliding, int page) const = 0;
};

// The states of a stage's recurrent layers.
class States : public Resource {
 public:
  virtual void copy(int from, int to) = 0;
  [[nodiscard]] virtual Extents extents(int state) const = 0;
  // Advances each span's state by its rows, one after another. `in` may be overwritten.
  virtual void advance(const Window& window, int layer, RowBuffer& in, const RowBuffer& a,
                       const RowBuffer& b, RowBuffer& out) = 0;
  virtual void convolve(const Window& window, int layer, const RowBuffer& in, RowBuffer& out) = 0;
};

// A matrix for each head.
class HeadMatrices : public Resource {
 public:
  virtual void matmul(const RowBuffer& in, RowBuffer& out) = 0;
};

// What is null is not given to that layer.
struct AttentionInputs {
  RowBuffer& queries;
  RowBuffer* keys;
  const RowBuffer* values;
  RowBuffer* index_queries;
  const RowBuffer* index_keys;
};

// Among the columns that `gather` takes.
inline constexpr int kZeroColumn = -1;
inline constexpr int kKeptColumn = -2;

struct MatmulTarget {
  const Matrix& weights;
  RowBuffer& out;
};

class ExpertBackend;

// The operations are those of the steps in spec.h. An output takes the input's number of rows.
// A back end may put work off until its result is asked for.
class Backend : public Resource {
 public:
  virtual std::unique_ptr<Matrix> load(const Linear& linear) = 0;
  virtual ExpertBackend& experts() = 0;
  // The matrices have this shape, and must outlive the result.
  virtual std::unique_ptr<HeadMatrices> join_heads(std::span<const Matrix* const> heads, int rows,
                                                   int columns) = 0;
  virtual std::unique_ptr<RowBuffer> make_rows(int width) = 0;
  virtual std::unique_ptr<KvCache> make_cache(std::span<const KvShape> layers,
                                              const Pools& pools) = 0;
  virtual std::unique_ptr<States> make_states(std::span<const RecurrentSpec> layers, int count) = 0;

  virtual void upload(std::span<const float> from, RowBuffer& to) = 0;
  // Overwrites some of the rows that `to` has.
  virtual void write_rows(std::span<const float> from, int first_row, RowBuffer& to) = 0;
  virtual std::vector<float> download(const RowBuffer& from) = 0;
  // The bytes are those of the extents, one after another.
  virtual Bytes read_memory(const Extents& from) = 0;
  virtual void write_memory(std::span<const uint8_t> from, const Extents& to) = 0;
  virtual std::shared_ptr<Handoff> send(const RowBuffer& from) {
    return std::make_shared<HostHandoff>(download(from));
  }
  virtual void receive(const std::shared_ptr<Handoff>& from, RowBuffer& to) {
    upload(from->floats(), to);
  }

  // Announces the window that the following operations belong to.
  virtual void begin(const Window& window) = 0;
  // Says which adapters the rows of the following matmuls have.
  virtual void set_adapters(std::span<const AdaptedRow> rows) = 0;
  virtual void embed(const Matrix& table, std::span<const int> tokens, float scale,
                     RowBuffer& out) = 0;
  virtual void select(const RowBuffer& in, std::span<const int> rows, RowBuffer& out) = 0;
  virtual void slice(const RowBuffer& in, int first, int size, int period, RowBuffer& out) = 0;
  // `columns` is one row, of whole numbers.
  virtual void gather(const RowBuffer& in, const RowBuffer& columns, RowBuffer& out) = 0;
  virtual void mean_of_streams(const RowBuffer& in, RowBuffer& out) = 0;
  virtual void spread_to_streams(const RowBuffer& in, const RowBuffer& weights, float scale,
                                 RowBuffer& out, bool add) = 0;
  virtual void match_streams(const RowBuffer& a, const RowBuffer& b, RowBuffer& out) = 0;
  // In the next four, `out` may be an input. `norm` is rms_norm, or with a bias layer_norm.
  virtual void clamp(const RowBuffer& in, float least, float most, RowBuffer& out) = 0;
  virtual void scale_add(const RowBuffer& in, float kept, float added, RowBuffer& out) = 0;
  virtual void norm(const RowBuffer& in, const RowBuffer& weight, const RowBuffer* bias, int run,
                    float epsilon, RowBuffer& out, bool add) = 0;
  virtual void activate(const RowBuffer& gate, const RowBuffer* up, const Gating& gating,
                        RowBuffer& out) = 0;
  virtual void matmul(const RowBuffer& in, std::span<const MatmulTarget> targets, bool add) = 0;
  virtual void gated_matmul(const RowBuffer& in, const Matrix& gate, const Matrix& up,
                            const Gating& gating, RowBuffer& out) = 0;
  // Applies RoPE to queries and keys, which it may overwrite, stores keys and values if there are
  // any, and then attends over the cache alone. `spec` lives as long as the back end is used.
  virtual void attend(KvCache& cache, int layer, const AttentionSpec& spec,
                      const AttentionInputs& in, RowBuffer& out) = 0;
  // How many rows of logits to hold at once. The output head is read again for each such batch.
  [[nodiscard]] virtual size_t logit_rows(int /*vocabulary*/) const { return 32; }
  // Sets each output's token and log-probabilities, from its `logits_row`.
  virtual void sample(const RowBuffer& logits, std::span<Output> outputs) = 0;

  // Does all the work that was put off.
  virtual void synchronize() {}
  // Synchronizes at the end of a window, and corrects the window's timing by the device's clock.
  virtual void finish(StageTiming& /*timing*/) {}
  // Processor time used so far, per thread, or how long the device has worked.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
};

}  // namespace bellpull
