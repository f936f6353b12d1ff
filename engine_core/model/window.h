// One forward pass: what goes in, what travels between stages and what comes out.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/page.h"

namespace bellpull {

struct Sampling {
  uint64_t seed = 0;
  int choice = 0;
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<std::pair<int, float>> logit_bias;
  int logprobs = -1;  // how many alternatives to report; -1 for no log-probabilities at all
};

// A lookup is one (row, layer, chosen expert).
struct Lookups {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t loaded_bytes = 0;
};

// Consecutive tokens of one sequence.
struct Span {
  int first_row = 0;
  int rows = 0;
  int position = 0;
  std::vector<int> pages;  // the sequence's pages, from position 0
  Lookups lookups{};
};

// One token to take from a row's logits. Several draws may share a row.
struct Draw {
  int row = 0;
  int position = 0;  // of the token being drawn
  Sampling sampling;
  int given = -1;              // score this token instead of sampling one
  std::vector<int> recent;     // for the repeat penalty
  std::vector<int> generated;  // for the frequency and presence penalties

  int token = 0;
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
  std::vector<float> logits;  // only with Window::keep_logits
};

// Experts that a stage asked its loader for at one time.
struct Fetch {
  int experts = 0;
  int64_t rung = 0;
  int64_t answered = 0;
  int64_t finished = 0;
};

// A window's passage through one stage, in nanoseconds of the monotonic clock.
struct Stamps {
  int64_t rung = 0;      // the doorbell of this stage was rung
  int64_t free = 0;      // the stage had finished the window before
  int64_t answered = 0;  // the stage took the window
  int64_t received = 0;  // the hand-off was complete
  int64_t finished = 0;
  int64_t cpu = 0;  // processor time between `received` and `finished`, per thread
  std::vector<Fetch> fetches;
};

struct Window {
  std::vector<int> tokens;  // one per row
  std::vector<Span> spans;
  std::vector<Draw> draws;                       // in row order
  std::vector<std::pair<int, int>> page_copies;  // (from, to), made before any row is written
  bool keep_logits = false;

  std::vector<float> handoff;
  std::vector<Stamps> stamps;
  std::vector<int16_t> demands;  // [layer][expert]; see Demand
  std::string error;

  [[nodiscard]] int rows() const { return static_cast<int>(tokens.size()); }
};

using WindowPtr = std::shared_ptr<Window>;

}  // namespace bellpull
