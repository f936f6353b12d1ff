// One forward pass: what goes in, what travels between stages and what comes out.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/handoff.h"
#include "model/page.h"
#include "model/sampling.h"

namespace bellpull {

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
  // The same for sliding layers, which have a pool of their own. A page that no row of the span
  // sees may be -1.
  std::vector<int> sliding_pages;
  // The recurrent layers' state, which the span advances. At position 0 it starts from nothing.
  int state = -1;
  Lookups lookups{};
};

// Rows that an encoder made, which stand in for their tokens' embeddings.
struct Encoded {
  int first_row = 0;
  std::vector<float> floats;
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
  std::vector<Encoded> encoded;
  std::vector<Draw> draws;  // in row order
  // Each is (from, to). They are made in order, before any row is written.
  std::vector<std::pair<int, int>> page_copies, sliding_copies, state_copies;
  bool keep_logits = false;

  std::vector<std::shared_ptr<Handoff>> handoffs;  // one for each register that is carried
  std::vector<Stamps> stamps;
  std::vector<int16_t> demands;  // [layer][expert]; see Demand
  std::string error;

  [[nodiscard]] int rows() const { return static_cast<int>(tokens.size()); }
};

using WindowPtr = std::shared_ptr<Window>;

}  // namespace bellpull
