#include "backends/cpu/backend.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "backends/cpu/attention.h"
#include "backends/cpu/products.h"
#include "backends/cpu/sampler.h"

namespace bellpull::cpu {
namespace {

// The decoder only ever hands back what this back end made.
HostRows& own(Rows& rows) { return static_cast<HostRows&>(rows); }
const HostRows& own(const Rows& rows) { return static_cast<const HostRows&>(rows); }
const TiledMatrix& own(const Matrix& matrix) { return static_cast<const TiledMatrix&>(matrix); }
HostCache& own(KvCache& cache) { return static_cast<HostCache&>(cache); }

using Job = Products::Job;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads)
      : kernels_(kernels),
        team_(threads),
        products_(kernels, team_),
        attention_(kernels, team_),
        samplers_(team_.size()) {}

  std::unique_ptr<Matrix> load(const TensorSource& source) override {
    auto matrix = std::make_unique<TiledMatrix>(arena_.take(bytes_of(source)));
    matrix->fill(source, team_);
    return matrix;
  }
  std::unique_ptr<Matrix> make_room(size_t bytes) override {
    return std::make_unique<TiledMatrix>(arena_.take(bytes));
  }
  void fill(Matrix& room, const TensorSource& source) const override {
    Team alone(1);
    static_cast<TiledMatrix&>(room).fill(source, alone);
  }
  [[nodiscard]] size_t bytes_of(const TensorSource& source) const override {
    return TiledMatrix::bytes_of(source);
  }
  // Repacking takes longer than the product does, so it gets as many threads.
  [[nodiscard]] int loader_threads() const override { return team_.size(); }
  std::unique_ptr<Rows> make_rows(int width) override { return std::make_unique<HostRows>(width); }
  std::unique_ptr<KvCache> make_cache(std::span<const AttentionSpec> layers, int pages) override {
    return std::make_unique<HostCache>(layers, pages);
  }

  // The model's width is whole tiles, so these rows have no padding.
  void upload(std::span<const float> from, Rows& to) override {
    own(to).resize(static_cast<int>(from.size()) / own(to).width());
    std::copy(from.begin(), from.end(), own(to).row(0));
  }
  void download(const Rows& from, std::vector<float>& to) override {
    to.clear();
    for (int row = 0; row < own(from).count(); ++row) {
      to.insert(to.end(), own(from).row(row), own(from).row(row) + own(from).width());
    }
  }
  void copy_page(KvCache& cache, int from, int to) override { own(cache).copy(from, to); }
  void begin(const Window& window) override { attention_.begin(window); }

  void embed(const Matrix& table, std::span<const int> tokens, float scale, Rows& out) override {
    own(out).resize(static_cast<int>(tokens.size()));
    for_rows(team_, own(out).count(), [&](int row) {
      own(table).read_row(tokens[row], own(out).row(row));
      for (float& value : std::span(own(out).row(row), own(out).width())) value *= scale;
    });
  }

  void select(const Rows& in, std::span<const int> rows, Rows& out) override {
    own(out).resize(static_cast<int>(rows.size()));
    for_rows(team_, own(out).count(), [&](int row) {
      std::copy_n(own(in).row(rows[row]), own(in).width(), own(out).row(row));
    });
  }

  void norm(const Rows& in, const Rows& weight, float epsilon, Rows& out) override {
    own(out).resize(own(in).count());
    for_rows(team_, own(in).count(), [&](int row) {
      kernels_.norm(own(in).row(row), own(weight).row(0), own(in).width(), epsilon,
                    own(out).row(row));
    });
  }

  void multiply(const Rows& in, std::initializer_list<Product> products) override {
    std::vector<Job> jobs;
    for (const Product& p : products)
      jobs.push_back({&own(p.weights), nullptr, &own(p.out), 0, own(in).count()});
    products_.run(own(in), jobs, false);
  }
  void multiply_add(const Rows& in, const Matrix& weights, Rows& sum) override {
    products_.run(own(in), std::array{Job{&own(weights), nullptr, &own(sum), 0, own(in).count()}},
                  true);
  }
  void multiply_gated(const Rows& in, const Matrix& gate, const Matrix& up, Rows& out) override {
    products_.run(own(in), std::array{Job{&own(gate), &own(up), &own(out), 0, own(in).count()}},
                  false);
  }

  void multiply_experts(const Rows& in, std::span<const ExpertRows> batches, Rows& hidden,
                        Rows& out) override {
    std::vector<Job> ups;
    std::vector<Job> downs;
    for (const auto& [expert, first, rows] : batches) {
      ups.push_back({&own(*(*expert)[kGate]), &own(*(*expert)[kUp]), &own(hidden), first, rows});
      downs.push_back({&own(*(*expert)[kDown]), nullptr, &own(out), first, rows});
    }
    products_.run(own(in), ups, false);
    products_.run(own(hidden), downs, false);
  }

  void add_shares(const Rows& in, std::span<const Share> shares, Rows& sum) override {
    const size_t each = shares.size() / own(sum).count();
    const int width = own(sum).width();
    for_rows(team_, own(sum).count(), [&](int row) {
      float* to = own(sum).row(row);
      for (const Share share : shares.subspan(row * each, each)) {
        const float* from = own(in).row(share.row);
        for (int i = 0; i < width; ++i) to[i] += share.weight * from[i];
      }
    });
  }

  void attend(KvCache& cache, int layer, Rows& queries, Rows& keys, const Rows& values,
              Rows& out) override {
    attention_.run(own(cache), layer, own(queries), own(keys), own(values), own(out));
  }

  void sample(const Rows& logits, std::span<const int> rows, std::span<Draw> draws,
              bool keep_logits) override {
    team_.run(static_cast<int>(draws.size()), [&](int index, int member) {
      Draw& draw = draws[index];
      const auto row = std::lower_bound(rows.begin(), rows.end(), draw.row) - rows.begin();
      const std::span<const float> values(own(logits).row(static_cast<int>(row)),
                                          own(logits).width());
      if (keep_logits) draw.logits.assign(values.begin(), values.end());
      samplers_[member].draw(kernels_, values, draw);
    });
  }

  [[nodiscard]] int64_t cpu_ns() const override { return team_.cpu_ns(); }

 private:
  const Kernels& kernels_;
  Team team_;
  Arena arena_;
  Products products_;
  Attention attention_;
  std::vector<Sampler> samplers_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::string& instruction_set, int threads) {
  return std::make_unique<CpuBackend>(kernels_for(instruction_set), threads);
}

}  // namespace bellpull::cpu
