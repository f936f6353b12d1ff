#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backends/cuda/rows.h"

namespace bellpull::cuda {

// Samples in one launch, and waits for it. Only tokens and log-probabilities come back.
inline void sample(Queue& queue, const DeviceRows& logits, std::span<Output> outputs,
                   Buffer& scratch) {
  constexpr int kThreadTokens = 16;
  auto count_of = [](const auto& list) { return static_cast<int>(list.size()); };
  const int vocabulary = logits.width();
  std::vector<OutputView> views;
  std::vector<SamplerOpView> ops;
  std::vector<Adjustment> adjustments;
  std::vector<uint32_t> words;
  int scored = 0;
  for (const Output& output : outputs) {
    const Sampling& s = *output.sampler.settings;
    OutputView& view =
        views.emplace_back(OutputView{output.sampler.random_key(), output.logits_row, output.scored,
                                      std::min(s.logprobs, vocabulary), scored,
                                      output.allowed ? count_of(words) : -1, count_of(ops), 0, 0});
    scored += 1 + std::max(view.logprobs, 0);
    if (output.scored >= 0) continue;
    if (output.allowed) words.insert(words.end(), output.allowed->begin(), output.allowed->end());
    for (const SamplerOp& op : sampler_ops(output.sampler)) {
      const bool adjusts = op.kind == SamplerOp::Kind::kAdjust;
      if (op.count >= vocabulary) continue;
      ops.push_back({static_cast<int>(op.kind), op.value,
                     adjusts ? count_of(op.adjustments) : op.count, count_of(adjustments)});
      adjustments.insert(adjustments.end(), op.adjustments.begin(), op.adjustments.end());
      ++view.ops;
    }
  }

  const Result<Scored> result = queue.result<Scored>(scored);
  // The number of threads decides the order of sums, so it depends on the vocabulary alone.
  const int threads = std::min(round_up(ceil_div(vocabulary, kThreadTokens), kLanes), kMaxThreads);
  queue.launch(kSample, padded(count_of(outputs)), threads,
               {logits.view(), queue.reserve<float>(scratch, outputs.size() * vocabulary),
                queue.stage(views), queue.stage(ops), queue.stage(adjustments), queue.stage(words),
                result.device, queue.stage_count(count_of(outputs))});
  queue.wait();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const auto found = result.host.subspan(views[index].first_scored);
    outputs[index].token = found[0].token;
    outputs[index].logprob = found[0].logprob;
    for (int top = 1; top <= views[index].logprobs; ++top) {
      outputs[index].top.emplace_back(found[top].token, found[top].logprob);
    }
  }
}

}  // namespace bellpull::cuda
