#include <algorithm>
#include <bit>

#include "backends/cuda/attention.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/handoffs.h"
#include "backends/cuda/head_matrices.h"
#include "backends/cuda/library.h"
#include "backends/cuda/low_rank.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/sampler.h"
#include "backends/cuda/states.h"
#include "backends/cuda/transfers.h"
#include "backends/cuda/weights.h"
#include "runtime/clock.h"

namespace bellpull::cuda {
namespace {

// A decoding sequence has one row, or a few with a draft. Other windows seldom repeat.
constexpr int kDecodeRows = 8;
constexpr size_t kMaxLogits = 16U << 20U;  // held at once, and as many again by the sampler

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, int threads, const ExpertOptions& options)
      : loader_(device, threads),
        queue_(device),
        experts_(queue_, options),
        attention_(queue_, spans_),
        handoffs_(device, queue_) {}

  std::unique_ptr<Matrix> load(const Linear& linear) override { return loader_.load(linear); }
  ExpertBackend& experts() override { return experts_; }
  std::unique_ptr<HeadMatrices> join_heads(std::span<const Matrix* const> heads, int /*rows*/,
                                           int /*columns*/) override {
    return std::make_unique<DeviceHeadMatrices>(queue_, heads);
  }
  std::unique_ptr<RowBuffer> make_rows(int width) override {
    return std::make_unique<DeviceRows>(width);
  }
  std::unique_ptr<KvCache> make_cache(std::span<const KvShape> layers,
                                      const Pools& pools) override {
    return std::make_unique<DeviceCache>(queue_, layers, pools);
  }
  std::unique_ptr<States> make_states(std::span<const RecurrentSpec> layers, int count) override {
    return std::make_unique<DeviceStates>(queue_, spans_, layers, count);
  }

  void upload(std::span<const float> from, RowBuffer& to) override {
    own(to).resize(queue_, static_cast<int>(from.size()) / own(to).width());
    write_rows(from, 0, to);
  }
  void write_rows(std::span<const float> from, int first_row, RowBuffer& to) override {
    if (from.empty()) return;
    const RowsView& all = own(to).view();
    const size_t at = first_row * all.stride;
    move_rows(
        queue_, queue_.stage(from), nullptr, static_cast<int>(from.size() / all.stride),
        {all.floats + at, all.halves == nullptr ? nullptr : all.halves + at, all.stride, nullptr});
  }
  std::vector<float> download(const RowBuffer& from) override {
    const RowsView& rows = own(from).view();
    const Result<float> result = queue_.result<float>(own(from).size());
    move_rows(queue_, rows.floats, nullptr, own(from).count(),
              {result.device, nullptr, rows.stride, nullptr});
    queue_.wait();
    return {result.host.begin(), result.host.end()};
  }
  Bytes read_memory(const Extents& from) override { return transfers_.read(from); }
  void write_memory(std::span<const uint8_t> from, const Extents& to) override {
    transfers_.write(from, to);
  }
  std::shared_ptr<Handoff> send(const RowBuffer& from) override {
    return handoffs_.send(own(from));
  }
  void receive(const std::shared_ptr<Handoff>& from, RowBuffer& to) override {
    handoffs_.receive(from, own(to));
  }

  void begin(const Window& window) override {
    spans_ = Spans(queue_, window);
    attention_.forget_spans();
    if (std::ranges::all_of(window.spans, [](const Span& s) { return s.rows <= kDecodeRows; })) {
      queue_.expect_repeats();
    }
  }
  void set_adapters(std::span<const AdaptedRow> rows) override { low_rank_.set_rows(rows); }
  void synchronize() override { queue_.wait(); }
  void finish(StageTiming& timing) override {
    queue_.end_window();
    timing.received = std::min(timing.received + handoffs_.finish(), now_ns());
  }

  void embed(const Matrix& table, std::span<const int> tokens, float scale,
             RowBuffer& out) override {
    const auto rows = static_cast<int>(tokens.size());
    queue_.launch(kEmbed, grid_for(rows, own(out).width() / 8), kThreads,
                  {own(table), queue_.stage(tokens), own(out).resize(queue_, rows), scale, 0});
  }

  void select(const RowBuffer& in, std::span<const int> rows, RowBuffer& out) override {
    const auto count = static_cast<int>(rows.size());
    move_rows(queue_, own(in).view().floats, queue_.stage(rows), count,
              own(out).resize(queue_, count));
  }

  void slice(const RowBuffer& in, int first, int size, int period, RowBuffer& out) override {
    const RowsView& from = own(in).view();
    queue_.launch(
        kMove, grid_like(in, out), kThreads,
        {from.floats, from.stride, nullptr, sized_like(in, out), first, size, period, 0, 1, 0});
  }

  void scale_add(const RowBuffer& in, float kept, float added, RowBuffer& out) override {
    const RowsView& from = own(in).view();
    const int width = own(in).width();
    queue_.launch(
        kMove, grid_like(in, out), kThreads,
        {from.floats, from.stride, nullptr, sized_like(in, out), 0, width, width, kept, added, 0});
  }

  void gather(const RowBuffer& in, const RowBuffer& columns, RowBuffer& out) override {
    queue_.launch(kGather, grid_like(in, out), kThreads,
                  {own(in).view(), sized_like(in, out), own(columns).view().floats});
  }

  void mean_of_streams(const RowBuffer& in, RowBuffer& out) override {
    const float share = static_cast<float>(own(out).width()) / static_cast<float>(own(in).width());
    queue_.launch(kMeanOfStreams, grid_like(in, out), kThreads,
                  {own(in).view(), {}, sized_like(in, out), share, 0});
  }
  void spread_to_streams(const RowBuffer& in, const RowBuffer& weights, float scale, RowBuffer& out,
                         bool add) override {
    queue_.launch(kSpreadToStreams, grid_like(in, out), kThreads,
                  {own(in).view(), own(weights).view(), sized_like(in, out), scale, add ? 1 : 0});
  }
  void match_streams(const RowBuffer& a, const RowBuffer& b, RowBuffer& out) override {
    queue_.launch(kMatchStreams, dim3(padded(own(a).count()), own(out).width()), kThreads,
                  {own(a).view(), own(b).view(), sized_like(a, out), 0, 0});
  }

  void clamp(const RowBuffer& in, float least, float most, RowBuffer& out) override {
    queue_.launch(kClamp, grid_like(in, out), kThreads,
                  {own(in).view(), sized_like(in, out), least, most});
  }

  void norm(const RowBuffer& in, const RowBuffer& weight, const RowBuffer* bias, int run,
            float epsilon, RowBuffer& out, bool add) override {
    const NormArgs args{
        own(in).view(), for_readers(in, out), own(weight).view().floats, view_of(bias).floats, run,
        epsilon,        add ? 1 : 0,          own(weight).width()};
    const int runs = own(in).width() / run;
    const bool is_short = run <= kShortRun;
    const dim3 grid(padded(own(in).count()), is_short ? ceil_div(runs, kWarps) : runs);
    const int threads = is_short ? std::min(runs, kWarps) * kLanes
                                 : std::min(round_up(run / 4, kLanes), kMaxThreads);
    auto is_its_input = [&](const MatmulArgs& m) {
      return m.outs[0].floats == args.in.floats && m.ends[0] == m.blocks && m.gated == 0 &&
             m.addends[0] == nullptr && runs == 1 && !is_short;
    };
    if (const auto matmul = queue_.take_back(kAddSlices, is_its_input)) {
      queue_.launch(kAddSlicesAndNorm, grid, threads, {*matmul, args});
    } else {
      queue_.launch(is_short ? kShortNorm : kNorm, grid, threads, args);
    }
  }

  void activate(const RowBuffer& gate, const RowBuffer* up, const Gating& gating,
                RowBuffer& out) override {
    queue_.launch(kActivate, grid_like(gate, out), kThreads,
                  {own(gate).view(), view_of(up), sized_like(gate, out), view_of(gating), 0});
  }

  void matmul(const RowBuffer& in, std::span<const MatmulTarget> targets, bool add) override {
    while (!targets.empty()) {
      const auto together = targets.first(std::min<size_t>(targets.size(), kMaxMatmuls));
      MatmulLaunch all(own(in), add);
      for (int place = 0; const MatmulTarget& p : together) {
        all.push(own(p.weights), for_readers(in, p.out),
                 low_rank_.addends(own(in), p.weights, place++));
      }
      all.launch(queue_, partials_);
      targets = targets.subspan(together.size());
    }
  }

  void gated_matmul(const RowBuffer& in, const Matrix& gate, const Matrix& up, const Gating& gating,
                    RowBuffer& out) override {
    MatmulLaunch both(own(in), false);
    both.gate(own(up), gating, low_rank_.addends(own(in), up, 1));
    both.push(own(gate), for_readers(in, out), low_rank_.addends(own(in), gate, 0));
    both.launch(queue_, partials_);
  }

  void attend(KvCache& cache, int layer, const AttentionSpec& spec, const AttentionInputs& in,
              RowBuffer& out) override {
    attention_.run(static_cast<DeviceCache&>(cache).layer(layer), spec, in, own(out));
  }

  [[nodiscard]] size_t logit_rows(int vocabulary) const override {
    return std::clamp<size_t>(std::bit_floor(kMaxLogits / vocabulary), 32, 256);
  }
  void sample(const RowBuffer& logits, std::span<Output> outputs) override {
    const size_t most = logit_rows(own(logits).width());
    for (size_t first = 0; first < outputs.size(); first += most) {
      const size_t count = std::min(most, outputs.size() - first);
      cuda::sample(queue_, own(logits), outputs.subspan(first, count), sampler_scratch_);
    }
  }

  [[nodiscard]] int64_t cpu_ns() const override { return queue_.busy_ns() + experts_.busy_ns(); }

 private:
  static dim3 grid_like(const RowBuffer& in, const RowBuffer& out) {
    return grid_for(own(in).count(), own(out).width());
  }
  RowsView sized_like(const RowBuffer& in, RowBuffer& out) {
    return own(out).resize(queue_, own(in).count());
  }
  RowsView for_readers(const RowBuffer& in, RowBuffer& out) {
    return own(out).resize_for_readers(queue_, own(in).count());
  }

  WeightLoader loader_;
  Queue queue_;
  DeviceExperts experts_;
  Spans spans_;
  Attention attention_;
  Buffer partials_, sampler_scratch_;
  Handoffs handoffs_;
  Transfers transfers_{queue_};
  LowRankRunner low_rank_{queue_};
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, int threads, const ExpertOptions& options) {
  check(cudaSetDevice(device));
  return std::make_unique<CudaBackend>(device, threads, options);
}

}  // namespace bellpull::cuda
