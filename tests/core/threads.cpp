// Keeps three stages, their expert caches, sampled tokens and masks busy, for ThreadSanitizer.
// Usage: threads SCRATCH_FILE
#include <poll.h>

#include <fstream>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "backends/cpu/backend.h"
#include "model/model_stage.h"
#include "model/random.h"
#include "runtime/pipeline.h"
#include "runtime/thread_pool.h"

namespace bellpull {
namespace {

constexpr int kWidth = 64;
constexpr int kVocabulary = 100;
constexpr int kPromptChunks = 14;  // into the second attention segment
constexpr int kChunkRows = 40;
constexpr int kDecodeSteps = 60;
constexpr int kPages = 48;
constexpr int kExperts = 6;
constexpr int kExpertsUsed = 2;
constexpr int kWeights = 1'000'000;  // more than the model has

std::shared_ptr<const formats::File> seeded_weights(const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  for (int i = 0; i < kWeights; ++i) {
    const auto weight = static_cast<float>((uniform(1, i) - 0.5) / 2);
    file.write(reinterpret_cast<const char*>(&weight), sizeof weight);
  }
  file.close();
  return std::make_shared<formats::File>(path);
}

ModelSpec seeded_model(const std::string& path) {
  const auto file = seeded_weights(path);
  int64_t offset = 0;
  auto matrix = [&](int rows, int columns) {
    const TensorSource source{file, offset, TensorType::F32, rows, columns, TensorType::Q8_0};
    offset += int64_t{sizeof(float)} * rows * columns;
    return Linear{source};
  };
  const std::vector<float> ones(kWidth, 1);
  enum : uint8_t { kStream, kNormed, kQueries, kKeys, kValues, kOut, kRouted, kPair, kLogits };
  const Linear table = matrix(kVocabulary, kWidth);
  const step::Norm norm{kStream, ones, {}, 1e-5F, kNormed, false};
  ModelSpec spec{.widths = {kWidth, kWidth, kWidth, 32, 32, kWidth, kExperts, 2, kVocabulary},
                 .carried = 1,
                 .caches = {{2, 16, 0}, {2, 16, 100}},
                 .entry = {step::Embed{table.source, 1, kStream}},
                 .layers = {},
                 .exit = {norm, step::Matmul{kNormed, {table}, {kLogits}, false}},
                 .output = kLogits};
  // Full attention, sliding attention, and then a recurrent layer.
  for (int layer = 0; layer < 3; ++layer) {
    Steps& steps = spec.layers.emplace_back(Steps{norm});
    if (layer < 2) {
      const std::vector weights{matrix(kWidth, kWidth), matrix(32, kWidth), matrix(32, kWidth)};
      const AttentionSpec attention{4, 0.25F, std::vector<float>(8, 0.1F)};
      steps.emplace_back(step::Matmul{kNormed, weights, {kQueries, kKeys, kValues}, false});
      steps.emplace_back(step::Attend{attention, layer, kQueries, kKeys, kValues, kOut});
      steps.emplace_back(step::Matmul{kOut, {matrix(kWidth, kWidth)}, {kStream}, true});
    } else {
      const std::vector weights{matrix(kWidth, kWidth), matrix(2, kWidth)};
      const GatedDeltaNetSpec recurrent{
          1, 2, 16, 16, 4, false, std::vector<float>(4L * kWidth, 0.3F), {-1, -2}, {0, 0}};
      steps.emplace_back(step::Matmul{kNormed, weights, {kQueries, kPair}, false});
      steps.emplace_back(step::GatedDeltaNet{recurrent, kQueries, kPair, kPair, kKeys});
      steps.emplace_back(step::Matmul{kKeys, {matrix(kWidth, 32)}, {kStream}, true});
    }
    MoESpec moe{std::vector<ExpertSpec>(kExperts), kExpertsUsed};
    for (ExpertSpec& expert : moe.experts) {
      expert = {matrix(32, kWidth), matrix(32, kWidth), matrix(kWidth, 32)};
      expert[kDown].source.held_as = TensorType::F32;  // so that it is read from the mapped file
    }
    steps.emplace_back(norm);
    steps.emplace_back(step::Matmul{kNormed, {matrix(kExperts, kWidth)}, {kRouted}, false});
    steps.emplace_back(step::MoE{moe, kNormed, kRouted, kStream, true});
  }
  return spec;
}

// Sequence 0 has a repeat penalty, and decodes its own tokens. Sequence 1 has a grammar.
void add_sequences(Window& window) {
  for (int id = 0; id < 2; ++id) {
    auto sampling = std::make_shared<Sampling>();
    sampling->repeat_penalty = 1.5F;
    sampling->repeat_last_n = 64;
    sampling->has_grammar = id == 1;
    std::vector<int> pages(kPages);
    std::iota(pages.begin(), pages.end(), id * kPages);
    window.removed.push_back(id);
    window.added.push_back({id, {}, 0, sampling});
    window.edits.push_back({id, Pool::kPages, 0, pages});
    window.edits.push_back({id, Pool::kSlidingPages, 0, pages});
    window.edits.push_back({id, Pool::kStates, 0, {id}});
  }
}

WindowPtr window_at(int position, int rows) {
  auto window = std::make_shared<Window>();
  if (position == 0) add_sequences(*window);
  for (int id = 0; id < 2; ++id) {
    window->spans.push_back({id, position, rows});
    for (int row = 0; row < rows; ++row) {
      window->tokens.push_back(rows == 1 && id == 0 ? kSampled
                                                    : (position + row + id) % kVocabulary);
    }
    window->outputs.push_back({id, window->rows() - 1, position + rows});
  }
  return window;
}

// They allow token 0 alone.
Masks masks_for(const Window& window) {
  return {1, window.outputs[1].position + 1, {{{1, 0, 0, 0}, kVocabulary}}};
}

std::vector<int> run(const ModelSpec& spec, const std::vector<int>& bounds, int threads,
                     int expert_slots) {
  const auto share = std::make_shared<std::atomic<float>>(1.0F);
  std::vector<StageSpec> stages;
  for (size_t stage = 1; stage < bounds.size(); ++stage) {
    auto make = [&spec, threads, share, expert_slots, first = bounds[stage - 1],
                 end = bounds[stage]] {
      return std::make_unique<ModelStage>(
          cpu::make_backend(cpu::instruction_sets()[0], threads, share), spec, first, end,
          Pools{2 * kPages, 2 * kPages, 2}, expert_slots, [](const TensorSource&) {});
    };
    stages.push_back({make, {}});
  }
  Pipeline pipeline(stages);
  while (!pipeline.wait_ready(1)) {
  }
  for (int chunk = 0; chunk < kPromptChunks; ++chunk)
    pipeline.submit(window_at(chunk * kChunkRows, kChunkRows));
  for (int step = 0; step < kDecodeSteps; ++step)
    pipeline.submit(window_at((kPromptChunks * kChunkRows) + step, 1));
  std::vector<int> tokens;
  while (std::ssize(tokens) < kPromptChunks + kDecodeSteps) {
    pollfd readable{pipeline.fd(), POLLIN, 0};
    poll(&readable, 1, -1);
    *share = static_cast<float>(3 - (tokens.size() / 4 % 3)) / 3;
    for (const WindowPtr& window : pipeline.collect()) {
      if (!window->error.empty() || window->timings.back().finished == 0) return {};
      for (const Span& span : window->spans) {
        if (span.lookups.hits + span.lookups.misses != 3L * kExpertsUsed * span.rows) return {};
      }
      // Masks race with their windows, so only sequence 0's tokens are the same in every run.
      const std::vector<int> own = window->output_tokens();
      if (own[1] != kNoToken && own[1] != 0) return {};
      tokens.push_back(own[0]);
      pipeline.send_masks(masks_for(*window));
    }
  }
  // The pipeline closes with windows in flight, and perhaps with the first stage waiting for a
  // token.
  pipeline.submit(window_at(0, kChunkRows));
  pipeline.submit(window_at(kChunkRows, 1));
  return tokens;
}

}  // namespace
}  // namespace bellpull

int main(int /*count*/, char** arguments) try {
  const auto spec = bellpull::seeded_model(arguments[1]);
  const std::vector<int> alone = bellpull::run(spec, {0, 3}, 1, 0);
  const bool same = !alone.empty() && alone == bellpull::run(spec, {0, 1, 2, 3}, 3, 3);
  std::cout << alone.size() << (same ? " tokens agree\n" : " tokens differ\n");
  return same ? 0 : 1;
} catch (...) {
  return 2;
}
