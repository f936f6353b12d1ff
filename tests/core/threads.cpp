// Keeps three stages and their expert caches busy, for ThreadSanitizer to watch. Usage: threads
// SCRATCH_FILE
#include <poll.h>

#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "backends/cpu/backend.h"
#include "model/decoder.h"
#include "model/random.h"
#include "runtime/pipeline.h"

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

ModelSpec seeded_model(const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  int drawn = 0;
  auto matrix = [&](int rows, int columns) {
    TensorSource source{path, file.tellp(), TensorType::F32, rows, columns, TensorType::Q8_0, 0};
    for (int i = 0; i < rows * columns; ++i) {
      const auto weight = static_cast<float>((uniform(1, 0, drawn++) - 0.5) / 2);
      file.write(reinterpret_cast<const char*>(&weight), sizeof weight);
    }
    return source;
  };
  const std::vector<float> ones(kWidth, 1);
  ModelSpec spec{1e-5F, matrix(kVocabulary, kWidth), {}, ones, {}};
  for (int layer = 0; layer < 3; ++layer) {
    std::vector<ExpertSpec> experts(kExperts);
    for (ExpertSpec& expert : experts)
      expert = {matrix(32, kWidth), matrix(32, kWidth), matrix(kWidth, 32)};
    spec.layers.push_back({{4, 2, 16, 0.25F, std::vector<float>(8, 0.1F)},
                           ones,
                           matrix(kWidth, kWidth),
                           matrix(32, kWidth),
                           matrix(32, kWidth),
                           matrix(kWidth, kWidth),
                           ones,
                           experts,
                           matrix(kExperts, kWidth),
                           kExpertsUsed});
  }
  return spec;
}

WindowPtr window_at(int position, int rows) {
  auto window = std::make_shared<Window>();
  for (int sequence = 0; sequence < 2; ++sequence) {
    Span span{window->rows(), rows, position, {}};
    for (int page = 0; page < kPages; ++page) span.pages.push_back((sequence * kPages) + page);
    for (int row = 0; row < rows; ++row)
      window->tokens.push_back((position + row + sequence) % kVocabulary);
    window->spans.push_back(span);
    Draw& draw = window->draws.emplace_back();
    draw.row = window->rows() - 1;
    draw.position = position;
    draw.sampling.temperature = 1;
  }
  return window;
}

std::vector<int> run(const ModelSpec& spec, const std::vector<int>& bounds, int threads,
                     int expert_slots) {
  std::vector<StagePlan> plans;
  for (size_t stage = 1; stage < bounds.size(); ++stage) {
    auto make = [&spec, threads, expert_slots, first = bounds[stage - 1], end = bounds[stage]] {
      return std::make_unique<Decoder>(cpu::make_backend(cpu::instruction_sets()[0], threads), spec,
                                       first, end, 2 * kPages, expert_slots,
                                       [](const TensorSource&) {});
    };
    plans.push_back({make, {}});
  }
  Pipeline pipeline(plans);
  while (!pipeline.wait_ready(1)) {
  }
  for (int chunk = 0; chunk < kPromptChunks; ++chunk)
    pipeline.submit(window_at(chunk * kChunkRows, kChunkRows));
  for (int step = 0; step < kDecodeSteps; ++step)
    pipeline.submit(window_at((kPromptChunks * kChunkRows) + step, 1));
  std::vector<int> tokens;
  while (std::ssize(tokens) < 2L * (kPromptChunks + kDecodeSteps)) {
    pollfd readable{pipeline.fd(), POLLIN, 0};
    poll(&readable, 1, -1);
    for (const WindowPtr& window : pipeline.collect()) {
      if (!window->error.empty() || window->stamps.back().finished == 0) return {};
      for (const Span& span : window->spans) {
        if (span.lookups.hits + span.lookups.misses != 3L * kExpertsUsed * span.rows) return {};
      }
      for (const Draw& draw : window->draws) tokens.push_back(draw.token);
    }
  }
  pipeline.submit(window_at(0, kChunkRows));  // closing with a window in flight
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
