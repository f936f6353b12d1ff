#include "backends/cpu/backend.h"

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <utility>

#include "backends/cpu/attention.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/head_matrices.h"
#include "backends/cpu/sampler.h"
#include "backends/cpu/states.h"
#include "backends/cpu/streams.h"

namespace bellpull::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads, ThreadShare share)
      : kernels_(kernels),
        thread_pool_(threads, std::move(share)),
        matmul_(kernels, thread_pool_),
        samplers_(thread_pool_.size()) {}

  std::unique_ptr<Matrix> load(const Linear& linear) override {
    auto matrix = std::make_unique<TiledMatrix>(arena_.take(TiledMatrix::bytes_of(linear.source)));
    matrix->fill(linear, kernels_, thread_pool_);
    for (const auto& low_rank : linear.adapters)
      matrix->add_adapter(*low_rank, adapter_arenas_[low_rank->adapter]);
    return matrix;
  }
  ExpertBackend& experts() override { return experts_; }
  std::unique_ptr<HeadMatrices> join_heads(std::span<const Matrix* const> heads, int rows,
                                           int columns) override {
    auto& by_head = head_rows_.try_emplace({rows, columns}, columns, rows).first->second;
    return std::make_unique<HostHeadMatrices>(thread_pool_, matmul_, heads, by_head);
  }
  std::unique_ptr<RowBuffer> make_rows(int width) override {
    return std::make_unique<HostRows>(width);
  }
  std::unique_ptr<KvCache> make_cache(std::span<const KvShape> layers,
                                      const Pools& pools) override {
    return std::make_unique<HostCache>(layers, pools);
  }
  std::unique_ptr<States> make_states(std::span<const RecurrentSpec> layers, int count) override {
    return std::make_unique<HostStates>(kernels_, thread_pool_, layers, count);
  }

  void upload(std::span<const float> from, RowBuffer& to) override {
    own(to).resize(static_cast<int>(from.size()) / own(to).width());
    write_rows(from, 0, to);
  }
  void write_rows(std::span<const float> from, int first_row, RowBuffer& to) override {
    const size_t width = own(to).width();
    for (size_t at = 0; at < from.size(); at += width) {
      std::copy_n(&from[at], width, own(to).row(first_row++));
    }
  }
  std::vector<float> download(const RowBuffer& from) override {
    std::vector<float> to;
    to.reserve(static_cast<size_t>(own(from).count()) * own(from).width());
    for (int row = 0; row < own(from).count(); ++row) {
      to.insert(to.end(), own(from).row(row), own(from).row(row) + own(from).width());
    }
    return to;
  }
  Bytes read_memory(const Extents& from) override {
    Bytes to;
    for (const auto extent : from) to.insert(to.end(), extent.begin(), extent.end());
    return to;
  }
  void write_memory(std::span<const uint8_t> from, const Extents& to) override {
    for (const auto extent : to) {
      std::ranges::copy(from.first(extent.size()), extent.begin());
      from = from.subspan(extent.size());
    }
  }
  void begin(const Window& window) override {
    window_ = &window;
    for (Attention& attention : attentions_) attention.begin(window);
  }
  void set_adapters(std::span<const AdaptedRow> rows) override { matmul_.set_adapters(rows); }

  void embed(const Matrix& table, std::span<const int> tokens, float scale,
             RowBuffer& out) override {
    own(out).resize(static_cast<int>(tokens.size()));
    for_rows(thread_pool_, own(out).count(), [&](int row) {
      own(table).read_row(tokens[row], own(out).row(row));
      for (float& value : std::span(own(out).row(row), own(out).width())) value *= scale;
    });
  }

  void select(const RowBuffer& in, std::span<const int> rows, RowBuffer& out) override {
    own(out).resize(static_cast<int>(rows.size()));
    for_rows(thread_pool_, own(out).count(), [&](int row) {
      std::copy_n(own(in).row(rows[row]), own(in).width(), own(out).row(row));
    });
  }

  void slice(const RowBuffer& in, int first, int size, int period, RowBuffer& out) override {
    each_row(in, out, [&](const float* from, float* to, int) {
      for (int at = first; at < own(in).width(); at += period)
        to = std::copy_n(from + at, size, to);
    });
  }

  void gather(const RowBuffer& in, const RowBuffer& columns, RowBuffer& out) override {
    each_row(in, out, [&](const float* from, float* to, int) {
      for (const float column : own(columns).floats(0)) {
        if (column != kKeptColumn) *to = column < 0 ? 0 : from[static_cast<int>(column)];
        ++to;
      }
    });
  }

  void mean_of_streams(const RowBuffer& in, RowBuffer& out) override {
    each_row(in, out, [&](const float*, float*, int row) {
      cpu::mean_of_streams(own(in).floats(row), own(out).floats(row));
    });
  }
  void spread_to_streams(const RowBuffer& in, const RowBuffer& weights, float scale, RowBuffer& out,
                         bool add) override {
    each_row(in, out, [&](const float*, float* to, int row) {
      cpu::spread_to_streams(own(in).floats(row), own(weights).floats(row), scale, to, add);
    });
  }
  void match_streams(const RowBuffer& a, const RowBuffer& b, RowBuffer& out) override {
    each_row(a, out,
             [&, width = own(a).width() / own(out).width()](const float* from, float*, int row) {
               cpu::match_streams(from, own(b).row(row), width, own(out).floats(row));
             });
  }

  void clamp(const RowBuffer& in, float least, float most, RowBuffer& out) override {
    each_row(in, out, [=, width = own(in).width()](const float* from, float* to, int) {
      for (int i = 0; i < width; ++i) to[i] = std::min(std::max(from[i], least), most);
    });
  }

  void scale_add(const RowBuffer& in, float kept, float added, RowBuffer& out) override {
    each_row(in, out, [&, width = own(in).width()](const float* from, float* to, int) {
      for (int i = 0; i < width; ++i) to[i] = (to[i] * kept) + (from[i] * added);
    });
  }

  void norm(const RowBuffer& in, const RowBuffer& weight, const RowBuffer* bias, int run,
            float epsilon, RowBuffer& out, bool add) override {
    each_row(in, out, [&](const float* from, float* to, int) {
      for (int at = 0; at < own(in).width(); at += run) {
        const int first = at % own(weight).width();
        kernels_.norm(from + at, own(weight).row(0) + first,
                      bias == nullptr ? nullptr : own(*bias).row(0) + first, run, epsilon, to + at,
                      add);
      }
    });
  }

  void activate(const RowBuffer& gate, const RowBuffer* up, const Gating& gating,
                RowBuffer& out) override {
    const auto tiles = static_cast<int>(own(out).stride() / kTile);
    each_row(gate, out, [&](const float* gates, float* to, int row) {
      const float* ups = up == nullptr ? nullptr : own(*up).row(row);
      if (own(gate).width() > 1) {
        kernels_.gate(gating, gates, ups, tiles, to, kTile);
        return;
      }
      std::array<float, kTile> same_gate{};
      same_gate.fill(gates[0]);
      for (int at = 0; at < own(out).width(); at += kTile)
        kernels_.gate(gating, same_gate.data(), ups == nullptr ? ups : ups + at, 1, to + at, 0);
    });
  }

  void matmul(const RowBuffer& in, std::span<const MatmulTarget> targets, bool add) override {
    std::vector<MatmulJob> jobs;
    for (const MatmulTarget& p : targets)
      jobs.push_back({&own(p.weights), &own(p.out), 0, own(in).count()});
    matmul_.run(own(in), jobs, add);
  }
  void gated_matmul(const RowBuffer& in, const Matrix& gate, const Matrix& up, const Gating& gating,
                    RowBuffer& out) override {
    const MatmulJob job{&own(gate), &own(out), 0, own(in).count(), &own(up), gating};
    matmul_.run(own(in), std::array{job}, false);
  }

  void attend(KvCache& cache, int layer, const AttentionSpec& spec, const AttentionInputs& in,
              RowBuffer& out) override {
    const KvShape& kv = static_cast<HostCache&>(cache).shape(layer);
    auto found = std::find_if(attentions_.begin(), attentions_.end(),
                              [&](const Attention& a) { return a.fits(kv, spec); });
    if (found == attentions_.end()) {
      found = attentions_.emplace(found, kernels_, thread_pool_, kv, spec);
      found->begin(*window_);
    }
    found->run({static_cast<HostCache&>(cache), layer, spec, own(in.queries), own(out)}, in);
  }

  void sample(const RowBuffer& logits, std::span<Output> outputs) override {
    thread_pool_.run(static_cast<int>(outputs.size()), [&](int index, int worker) {
      const float* row = own(logits).row(outputs[index].logits_row);
      samplers_[worker].run(kernels_, {row, row + own(logits).width()}, outputs[index]);
    });
  }

  [[nodiscard]] int64_t cpu_ns() const override { return thread_pool_.cpu_ns(); }

 private:
  template <class Work>
  void each_row(const RowBuffer& in, RowBuffer& out, const Work& work) {
    own(out).resize(own(in).count());
    for_rows(thread_pool_, own(in).count(),
             [&](int row) { work(own(in).row(row), own(out).row(row), row); });
  }

  const Kernels& kernels_;
  ThreadPool thread_pool_;
  Arena arena_;
  std::map<int, Arena> adapter_arenas_;  // so that each lies in the order of its use
  MatmulRunner matmul_;
  HostExperts experts_{thread_pool_, matmul_};
  std::map<std::pair<int, int>, HostHeadMatrices::Rows> head_rows_;  // by shape
  const Window* window_ = nullptr;
  std::list<Attention> attentions_;  // one for each shape of layer
  std::vector<Sampler> samplers_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::string& instruction_set, int threads,
                                      ThreadShare share) {
  return std::make_unique<CpuBackend>(kernels_for(instruction_set), threads, std::move(share));
}

}  // namespace bellpull::cpu
