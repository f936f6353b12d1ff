#include "backends/cuda/sampler.h"

#include <algorithm>

#include "model/random.h"

namespace bellpull::cuda {
namespace {

constexpr size_t kBatchDraws = 64;  // bounds the scratch rows
constexpr int kThreadTokens = 16;

int index_in(std::span<const int> rows, const Draw& draw) {
  return static_cast<int>(std::lower_bound(rows.begin(), rows.end(), draw.row) - rows.begin());
}

int count_of(const auto& list) { return static_cast<int>(list.size()); }

}  // namespace

void Sampler::draw(const DeviceRows& logits, std::span<const int> rows, std::span<Draw> draws,
                   bool keep_logits) {
  const auto kept = keep_logits ? fetch(queue_, logits) : std::span<const float>();
  for (size_t first = 0; first < draws.size(); first += kBatchDraws) {
    draw_batch(logits, rows, draws.subspan(first, std::min(kBatchDraws, draws.size() - first)));
  }
  if (!keep_logits) return;
  for (Draw& draw : draws) {
    const auto row =
        kept.subspan(size_t{1} * index_in(rows, draw) * logits.width(), logits.width());
    draw.logits.assign(row.begin(), row.end());
  }
}

void Sampler::draw_batch(const DeviceRows& logits, std::span<const int> rows,
                         std::span<Draw> draws) {
  const int vocabulary = logits.width();
  std::vector<DrawView> views;
  std::vector<StepView> steps;
  std::vector<AdjustmentView> adjustments;
  std::vector<uint32_t> words;
  int scored = 0;
  for (const Draw& draw : draws) {
    const Sampling& s = draw.sampling;
    DrawView& view = views.emplace_back(
        DrawView{draw_key(s.seed, s.choice, draw.position), index_in(rows, draw), draw.given,
                 std::min(s.logprobs, vocabulary), scored,
                 draw.allowed.empty() ? -1 : count_of(words), count_of(steps), 0, 0});
    scored += 1 + std::max(view.logprobs, 0);
    if (draw.given >= 0) continue;
    words.insert(words.end(), draw.allowed.begin(), draw.allowed.end());
    for (const Step& step : steps_of(draw)) {
      const bool adjusts = step.kind == Step::Kind::kAdjust;
      if (step.count >= vocabulary) continue;
      steps.push_back({static_cast<int>(step.kind), step.value,
                       adjusts ? count_of(step.adjustments) : step.count, count_of(adjustments)});
      for (const Adjustment& a : step.adjustments)
        adjustments.push_back({a.token, a.shrink, a.add});
      ++view.steps;
    }
  }

  const Result<Scored> result = queue_.result<Scored>(scored);
  // The number of threads decides the order of sums, so it depends on the vocabulary alone.
  const int threads =
      std::min(round_up(units_for(vocabulary, kThreadTokens), kLanes), kMostThreads);
  queue_.launch(kSample, count_of(draws), threads,
                {logits.view(), queue_.reserve<float>(scratch_, draws.size() * vocabulary),
                 queue_.stage(views), queue_.stage(steps), queue_.stage(adjustments),
                 queue_.stage(words), result.device});
  queue_.wait();
  for (size_t index = 0; index < draws.size(); ++index) {
    const auto own = result.host.subspan(views[index].first_scored);
    draws[index].token = own[0].token;
    draws[index].logprob = own[0].logprob;
    for (int top = 1; top <= views[index].logprobs; ++top) {
      draws[index].top.emplace_back(own[top].token, own[top].logprob);
    }
  }
}

}  // namespace bellpull::cuda
