#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/rows.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A decay that is almost 0 becomes 0, or the state would turn subnormal, which is slow.
inline float share_kept(float exponent) { return exponent < -40 ? 0 : std::exp(exponent); }

// Runs a Gated DeltaNet layer. For each span, the last window's right drafts and then its own known
// rows advance the state. Its drafts advance only a copy.
class DeltaNetRunner {
 public:
  DeltaNetRunner(const SequenceKernels& kernels, ThreadPool& thread_pool)
      : kernels_(kernels), thread_pool_(thread_pool), copies_(thread_pool.size()) {}

  // `states` are by span.
  void run(const GatedDeltaNetSpec& r, const Window& window, std::span<float* const> states,
           HostRows& in, const HostRows& a, const HostRows& b, HostRows& out) {
    const auto count = static_cast<int>(states.size());
    out.resize(in.count());
    spans_.resize(count);
    for (int index = 0; index < count; ++index) {
      const Span& span = window.spans[index];
      auto rows_from = [&](int first, int rows) {
        return Rows{in.row(first), in.stride(),    a.row(first), b.row(first),
                    a.stride(),    out.row(first), out.stride(), rows};
      };
      SpanWork& work = spans_[index];
      work.state = states[index];
      work.known = rows_from(span.first_row, span.rows - span.drafts);
      work.drafts = rows_from(span.first_row + work.known.count, span.drafts);
      exchange_drafts(r, span, work);
    }
    thread_pool_.run(count * ((2 * r.key_heads) + r.value_heads), [&](int task, int worker) {
      conv1d(r, spans_[task % count], task / count, copies_[worker]);
    });
    thread_pool_.run(count * r.value_heads, [&](int task, int worker) {
      const SpanWork& work = spans_[task % count];
      const ptrdiff_t head = task / count;
      const ptrdiff_t floats = ptrdiff_t{r.key_size} * r.value_size;
      float* matrix = work.state + r.matrices_at() + (head * floats);
      delta_rule(r, work.confirmed, head, matrix);
      delta_rule(r, work.known, head, matrix);
      if (work.drafts.count == 0) return;
      std::copy_n(matrix, floats, copies_[worker].reserve(floats));
      delta_rule(r, work.drafts, head, copies_[worker].data());
    });
  }

 private:
  struct Rows {
    float* channels;
    ptrdiff_t stride;
    const float *a, *b;
    ptrdiff_t head_stride;  // of those two
    float* out;
    ptrdiff_t out_stride;
    int count;
  };
  struct SpanWork {
    float* state;
    Rows confirmed, known, drafts;
    std::vector<float> floats;  // of the confirmed rows, and then room for a result
  };

  // Takes the confirmed drafts out of the state, and puts this span's in.
  static void exchange_drafts(const GatedDeltaNetSpec& r, const Span& span, SpanWork& work) {
    float& reached = work.state[r.position_at()];
    const float behind = static_cast<float>(span.position) - reached;
    const int count = 0 < behind && behind <= kMaxStateDrafts ? static_cast<int>(behind) : 0;
    reached = static_cast<float>(span.position + work.known.count);
    const ptrdiff_t stride = r.draft_floats();
    float* kept = work.state + r.drafts_at();
    work.floats.assign(kept, kept + (count * stride));
    work.floats.resize(count == 0 ? 0 : (count + 1) * stride);
    work.confirmed = {};
    if (float* own = work.floats.data(); count > 0) {
      const float* a = own + r.channels();
      work.confirmed = {own, stride, a, a + r.value_heads, stride, own + (count * stride),
                        0,   count};
    }
    const Rows& drafts = work.drafts;
    for (int row = 0; row < drafts.count; ++row) {
      float* to =
          std::copy_n(drafts.channels + (row * drafts.stride), r.channels(), kept + (row * stride));
      to = std::copy_n(drafts.a + (row * drafts.head_stride), r.value_heads, to);
      std::copy_n(drafts.b + (row * drafts.head_stride), r.value_heads, to);
    }
  }

  // Heads are numbered through the queries, the keys and the values.
  void conv1d(const GatedDeltaNetSpec& r, const SpanWork& work, int head,
              Scratch<float>& copy) const {
    const int keyed = std::min(head, 2 * r.key_heads);
    const ptrdiff_t channel =
        (ptrdiff_t{keyed} * r.key_size) + (ptrdiff_t{head - keyed} * r.value_size);
    const bool is_value = head >= 2 * r.key_heads;
    const int size = is_value ? r.value_size : r.key_size;
    const float length = head < r.key_heads ? 1 / std::sqrt(static_cast<float>(r.key_size)) : 1;
    auto run = [&](const Rows& rows, float* history) {
      if (rows.count == 0) return;
      kernels_.conv1d({.rows = rows.channels + channel,
                       .row_stride = rows.stride,
                       .count = rows.count,
                       .size = size,
                       .weights = r.convolution.data() + channel,
                       .history = history + channel,
                       .channels = r.channels(),
                       .taps = r.taps,
                       .length = is_value ? 0 : length});
    };
    run(work.confirmed, work.state);
    run(work.known, work.state);
    if (work.drafts.count == 0) return;
    copy.reserve(r.matrices_at());
    for (ptrdiff_t at = channel; at < r.matrices_at(); at += r.channels())
      std::copy_n(work.state + at, size, copy.data() + at);
    run(work.drafts, copy.data());
  }

  void delta_rule(const GatedDeltaNetSpec& r, const Rows& rows, ptrdiff_t head,
                  float* matrix) const {
    if (rows.count == 0) return;
    const ptrdiff_t key_head =
        r.cycles_keys ? head % r.key_heads : head / (r.value_heads / r.key_heads);
    std::vector<float> kept(rows.count);
    std::vector<float> written(rows.count);
    for (int row = 0; row < rows.count; ++row) {
      const ptrdiff_t at = (row * rows.head_stride) + head;
      kept[row] = share_kept(r.decay[head] * softplus(rows.a[at] + r.decay_bias[head]));
      written[row] = 1 / (1 + std::exp(-rows.b[at]));
    }
    const ptrdiff_t keys = ptrdiff_t{r.key_heads} * r.key_size;
    kernels_.delta_rule({.queries = rows.channels + (key_head * r.key_size),
                         .keys = rows.channels + keys + (key_head * r.key_size),
                         .values = rows.channels + (2 * keys) + (head * r.value_size),
                         .row_stride = rows.stride,
                         .kept = kept.data(),
                         .written = written.data(),
                         .count = rows.count,
                         .key_size = r.key_size,
                         .value_size = r.value_size,
                         .state = matrix,
                         .out = rows.out + (head * r.value_size),
                         .out_stride = rows.out_stride});
  }

  const SequenceKernels& kernels_;
  ThreadPool& thread_pool_;
  std::vector<SpanWork> spans_;
  std::vector<Scratch<float>> copies_;  // by worker
};

}  // namespace bellpull::cpu
