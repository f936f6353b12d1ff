#include "backends/cuda/sampler.h"

#include <algorithm>

namespace bellpull::cuda {
namespace {

constexpr size_t kBatchOutputs = 64;  // bounds the scratch rows
constexpr int kThreadTokens = 16;

int index_in(std::span<const int> rows, const Output& output) {
  return static_cast<int>(std::lower_bound(rows.begin(), rows.end(), output.row) - rows.begin());
}

int count_of(const auto& list) { return static_cast<int>(list.size()); }

}  // namespace

void Sampler::run(const DeviceRows& logits, std::span<const int> rows, std::span<Output> outputs,
                  bool keep_logits) {
  const auto kept = keep_logits ? fetch(queue_, logits) : std::span<const float>();
  for (size_t first = 0; first < outputs.size(); first += kBatchOutputs) {
    run_batch(logits, rows,
              outputs.subspan(first, std::min(kBatchOutputs, outputs.size() - first)));
  }
  if (!keep_logits) return;
  for (Output& output : outputs) {
    const auto row =
        kept.subspan(size_t{1} * index_in(rows, output) * logits.width(), logits.width());
    output.logits.assign(row.begin(), row.end());
  }
}

void Sampler::run_batch(const DeviceRows& logits, std::span<const int> rows,
                        std::span<Output> outputs) {
  const int vocabulary = logits.width();
  std::vector<OutputView> views;
  std::vector<SamplerOpView> ops;
  std::vector<AdjustmentView> adjustments;
  std::vector<uint32_t> words;
  int scored = 0;
  for (const Output& output : outputs) {
    const Sampling& s = *output.sampler.settings;
    OutputView& view =
        views.emplace_back(OutputView{output.sampler.random_key(), index_in(rows, output),
                                      output.scored, std::min(s.logprobs, vocabulary), scored,
                                      output.allowed ? count_of(words) : -1, count_of(ops), 0, 0});
    scored += 1 + std::max(view.logprobs, 0);
    if (output.scored >= 0) continue;
    if (output.allowed) words.insert(words.end(), output.allowed->begin(), output.allowed->end());
    for (const SamplerOp& op : sampler_ops(output.sampler)) {
      const bool adjusts = op.kind == SamplerOp::Kind::kAdjust;
      if (op.count >= vocabulary) continue;
      ops.push_back({static_cast<int>(op.kind), op.value,
                     adjusts ? count_of(op.adjustments) : op.count, count_of(adjustments)});
      for (const Adjustment& a : op.adjustments) adjustments.push_back({a.token, a.shrink, a.add});
      ++view.ops;
    }
  }

  const Result<Scored> result = queue_.result<Scored>(scored);
  // The number of threads decides the order of sums, so it depends on the vocabulary alone.
  const int threads = std::min(round_up(ceil_div(vocabulary, kThreadTokens), kLanes), kMaxThreads);
  queue_.launch(kSample, count_of(outputs), threads,
                {logits.view(), queue_.reserve<float>(scratch_, outputs.size() * vocabulary),
                 queue_.stage(views), queue_.stage(ops), queue_.stage(adjustments),
                 queue_.stage(words), result.device});
  queue_.wait();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const auto own = result.host.subspan(views[index].first_scored);
    outputs[index].token = own[0].token;
    outputs[index].logprob = own[0].logprob;
    for (int top = 1; top <= views[index].logprobs; ++top) {
      outputs[index].top.emplace_back(own[top].token, own[top].logprob);
    }
  }
}

}  // namespace bellpull::cuda
