// The operations that a device offers to the decoder.
//
// Every operation must give a row the same bits whatever other rows are beside it.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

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

class Matrix : public Resource {};   // weights
class Rows : public Resource {};     // activations: floats of a fixed width, any number of rows
class KvCache : public Resource {};  // the pages of a range of layers

struct Product {
  const Matrix& weights;
  Rows& out;
};

using Expert = std::array<std::unique_ptr<Matrix>, kMlpParts>;

struct ExpertRows {
  const Expert* expert;
  int first;
  int rows;
};

struct Share {
  int row;
  float weight;
};

class Backend : public Resource {
 public:
  virtual std::unique_ptr<Matrix> load(const TensorSource& source) = 0;
  // For a cache: memory that `fill` can put any matrix of up to `bytes` into, again and again.
  virtual std::unique_ptr<Matrix> make_room(size_t bytes) = 0;
  // These three are also called from loader threads, while the device computes.
  virtual void fill(Matrix& room, const TensorSource& source) const = 0;
  [[nodiscard]] virtual size_t bytes_of(const TensorSource& source) const = 0;
  [[nodiscard]] virtual int loader_threads() const = 0;
  virtual std::unique_ptr<Rows> make_rows(int width) = 0;
  virtual std::unique_ptr<KvCache> make_cache(std::span<const AttentionSpec> layers, int pages) = 0;

  virtual void upload(std::span<const float> from, Rows& to) = 0;
  virtual void download(const Rows& from, std::vector<float>& to) = 0;
  virtual void copy_page(KvCache& cache, int from, int to) = 0;

  // Announces the window that the following calls to `attend` belong to.
  virtual void begin(const Window& window) = 0;
  virtual void embed(const Matrix& table, std::span<const int> tokens, float scale, Rows& out) = 0;
  virtual void select(const Rows& in, std::span<const int> rows, Rows& out) = 0;
  virtual void norm(const Rows& in, const Rows& weight, float epsilon, Rows& out) = 0;
  virtual void multiply(const Rows& in, std::initializer_list<Product> products) = 0;
  virtual void multiply_add(const Rows& in, const Matrix& weights, Rows& sum) = 0;
  // out = silu(in * gate) * (in * up)
  virtual void multiply_gated(const Rows& in, const Matrix& gate, const Matrix& up, Rows& out) = 0;
  // Each batch's rows pass through its expert. The other rows of `out` are left alone.
  virtual void multiply_experts(const Rows& in, std::span<const ExpertRows> batches, Rows& hidden,
                                Rows& out) = 0;
  // Each row of `sum` has equally many shares, and adds those rows of `in`, in order.
  virtual void add_shares(const Rows& in, std::span<const Share> shares, Rows& sum) = 0;
  // Rotates queries and keys, stores keys and values, then attends over the cache alone.
  virtual void attend(KvCache& cache, int layer, Rows& queries, Rows& keys, const Rows& values,
                      Rows& out) = 0;
  // Row i of `logits` belongs to window row `rows[i]`.
  virtual void sample(const Rows& logits, std::span<const int> rows, std::span<Draw> draws,
                      bool keep_logits) = 0;

  // Processor time used so far, per thread.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
};

}  // namespace bellpull
