// The operations that a device offers to the decoder.
//
// Every operation must give a row the same bits whatever other rows are beside it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/handoff.h"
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
class States : public Resource {};   // what the recurrent layers of a range remember

struct Product {
  const Matrix& weights;
  Rows& out;
};

using Expert = std::array<std::unique_ptr<Matrix>, kMlpParts>;

// Takes rows through the experts of one stage's layers, without the host's help.
class Router : public Resource {
 public:
  // Chooses each row's experts: its largest logits, the lower expert first among equals. `in` must
  // stay as it is until `add_shares`.
  virtual void route(int layer, const Rows& in, const Rows& logits) = 0;
  // What was chosen in this window, by row and then rank. It waits for the device.
  virtual std::span<const int> chosen(int layer) = 0;
  // Says where each of a layer's experts is, until the next call. Some may be null.
  virtual void place(int layer, std::span<const Expert* const> experts) = 0;
  // Passes the rows that were routed last through those of their experts that are not null.
  virtual void multiply() = 0;
  // In rank order, whatever order the experts were ready in.
  virtual void add_shares(Rows& sum, bool add) = 0;
};

// The operations are those of the steps in spec.h. An output takes the input's number of rows.
// A back end may put work off until its result is asked for.
class Backend : public Resource {
 public:
  virtual std::unique_ptr<Matrix> load(const Linear& linear) = 0;
  // For a cache: memory that `fill` can put any matrix of up to `bytes` into, again and again.
  virtual std::unique_ptr<Matrix> make_room(size_t bytes) = 0;
  // Names experts that `fill` will be given, before its first call.
  virtual void expect_fills(std::span<const ExpertSpec> /*experts*/) {}
  // These three are also called from loader threads, while the device computes.
  virtual void fill(Matrix& room, const Linear& linear) const = 0;
  [[nodiscard]] virtual size_t bytes_of(const Linear& linear) const = 0;
  [[nodiscard]] virtual int loader_threads() const = 0;
  virtual std::unique_ptr<Rows> make_rows(int width) = 0;
  virtual std::unique_ptr<KvCache> make_cache(std::span<const KvShape> layers,
                                              const Pools& pools) = 0;
  virtual std::unique_ptr<States> make_states(std::span<const RecurrentSpec> layers, int count) = 0;
  // `layers` must outlive it.
  virtual std::unique_ptr<Router> make_router(std::span<const MixtureSpec> layers) = 0;

  virtual void upload(std::span<const float> from, Rows& to) = 0;
  // Overwrites some of the rows that `to` has.
  virtual void write_rows(std::span<const float> from, int first_row, Rows& to) = 0;
  virtual void download(const Rows& from, std::vector<float>& to) = 0;
  virtual std::shared_ptr<Handoff> send(const Rows& from) {
    auto handoff = std::make_shared<HostHandoff>();
    download(from, handoff->values);
    return handoff;
  }
  virtual void receive(const std::shared_ptr<Handoff>& from, Rows& to) {
    upload(from->floats(), to);
  }
  virtual void copy_page(KvCache& cache, bool sliding, int from, int to) = 0;
  virtual void copy_state(States& states, int from, int to) = 0;

  // Announces the window that the following calls to `attend` and `recur` belong to.
  virtual void begin(const Window& window) = 0;
  virtual void embed(const Matrix& table, std::span<const int> tokens, float scale, Rows& out) = 0;
  virtual void select(const Rows& in, std::span<const int> rows, Rows& out) = 0;
  virtual void slice(const Rows& in, int first, int size, int period, Rows& out) = 0;
  // In these three, `out` may be an input.
  virtual void blend(const Rows& in, float kept, float added, Rows& out) = 0;
  virtual void norm(const Rows& in, const Rows& weight, const Rows* bias, float epsilon, Rows& out,
                    bool add) = 0;
  virtual void activate(const Rows& gate, const Rows* up, const Gating& gating, Rows& out) = 0;
  virtual void multiply(const Rows& in, std::span<const Product> products, bool add) = 0;
  virtual void multiply_gated(const Rows& in, const Matrix& gate, const Matrix& up,
                              const Gating& gating, Rows& out) = 0;
  // Rotates queries and keys in place, stores keys and values if there are any, and then attends
  // over the cache alone. `spec` lives as long as the back end is used.
  virtual void attend(KvCache& cache, int layer, const AttentionSpec& spec, Rows& queries,
                      Rows* keys, const Rows* values, Rows& out) = 0;
  // Advances each span's state by its rows, one after another. `in` is overwritten.
  virtual void recur(States& states, int layer, Rows& in, const Rows& a, const Rows& b,
                     Rows& out) = 0;
  // Row i of `logits` belongs to window row `rows[i]`.
  virtual void sample(const Rows& logits, std::span<const int> rows, std::span<Output> outputs,
                      bool keep_logits) = 0;

  // Does all the work that was put off.
  virtual void settle() {}
  // The same, at the end of a window, and corrects its timing by the device's clock.
  virtual void finish(StageTiming& /*timing*/) {}
  // Processor time used so far, per thread, or how long the device has worked.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
};

}  // namespace bellpull
