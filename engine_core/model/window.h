// One forward pass: what goes in, what travels between stages and what comes out.
//
// schemas/bellpull_schemas/window.py defines what the fields mean. The comments here are on those
// that only the core has.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/handoff.h"
#include "model/low_rank.h"
#include "model/positions.h"
#include "model/sampling.h"
#include "model/sizes.h"

namespace bellpull {

using SequenceId = int64_t;

inline constexpr int kSampled = -1;
inline constexpr int kNoToken = -1;

// NOLINTNEXTLINE(performance-enum-size): it holds any number that Python sent, until the checks
enum class Pool : int { kPages, kSlidingPages, kStates };
inline constexpr int kPools = 3;

class MaskInbox;

struct NewSequence {
  SequenceId id = 0;
  std::vector<int> tokens;
  int prompt_length = 0;
  std::shared_ptr<const Sampling> sampling;
  int choice = 0;
  std::vector<AdapterUse> adapters{};
  std::vector<Grid> grids{};
  std::shared_ptr<MaskInbox> masks{};  // set by the pipeline, if the sequence has a grammar
};

struct TableEdit {
  SequenceId sequence = 0;
  Pool pool = Pool::kPages;
  int first = 0;
  std::vector<int> entries;
};

struct Copy {
  Pool pool = Pool::kPages;
  int source = 0;
  int target = 0;
};

using Bytes = std::vector<uint8_t>;

// An Import or an Export.
struct Transfer {
  Pool pool = Pool::kPages;
  int entry = 0;
  std::vector<Bytes> parts{};  // by stage
};

struct Lookups {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t loaded_bytes = 0;
};

struct Span {
  SequenceId sequence = 0;
  int position = 0;
  int rows = 0;
  int second_text = 0;
  int drafts = 0;
  int wanted_drafts = 0;

  // Each stage's SequenceTable sets these, for as long as the window is at that stage.
  int first_row = 0;
  std::span<const int> pages{}, sliding_pages{};  // from position 0
  int state = -1;  // the span advances it, from nothing if the span is at position 0
  std::span<const AdapterUse> adapters{};
  std::span<const Grid> grids{};
  std::span<const int> history{};  // the sequence's tokens, on the stages that need them

  Lookups lookups{};
  std::vector<int> next_drafts{};
};

struct Output {
  SequenceId sequence = 0;
  int row = 0;
  int position = 0;
  int scored = -1;

  // The last stage's SequenceTable sets these.
  SamplerInput sampler{};
  MaskInbox* mask_inbox = nullptr;  // if the sequence has a grammar
  int masks_position = 0;           // of the Masks to wait for

  // `await_masks` sets these.
  std::shared_ptr<const std::vector<uint32_t>> allowed{};  // null if every token is allowed
  bool lacks_mask = false;  // the back end samples all the same, and the token is thrown away

  // The last stage sets these.
  int logits_row = 0;  // among the rows of logits that the back end is given
  int token = 0;
  float logprob = 0;
  std::vector<std::pair<int, float>> top{};
  std::vector<float> logits{};  // only with Window::keep_logits
};

struct Embeddings {
  int first_row = 0;
  std::vector<float> floats;
};

// In these two, times are nanoseconds of the monotonic clock.
struct ExpertFetch {
  int experts = 0;
  int64_t rung = 0;
  int64_t answered = 0;
  int64_t finished = 0;
};

struct StageTiming {
  int64_t rung = 0;
  int64_t free = 0;
  int64_t answered = 0;
  int64_t received = 0;
  int64_t finished = 0;
  int64_t cpu = 0;
  std::vector<ExpertFetch> fetches;
};

// What the last stage tells the first about a window, for later windows' kSampled tokens.
struct SampledTokens {
  std::vector<int> tokens;  // by output
  int64_t finished = 0;
};

struct Window {
  int64_t id = 0;
  std::vector<SequenceId> removed;
  std::vector<NewSequence> added;
  std::vector<TableEdit> edits;
  std::vector<Copy> copies;
  std::vector<Transfer> imports, exports;
  std::vector<int> tokens;
  std::vector<Embeddings> embeddings;
  std::vector<Span> spans;
  std::vector<Output> outputs;
  bool keep_logits = false;

  std::vector<std::shared_ptr<Handoff>> handoffs;  // one for each register that is carried
  std::promise<SampledTokens> sampled;             // broken if the pipeline closes first

  std::vector<float> returned_rows;
  std::vector<StageTiming> timings;  // the last is that of the stage that has the window
  int64_t mask_wait_ns = 0;
  std::vector<int16_t> expert_demand;
  std::string error;

  [[nodiscard]] int rows() const { return static_cast<int>(tokens.size()); }
  // As WindowResult.tokens has them.
  [[nodiscard]] std::vector<int> output_tokens() const {
    std::vector<int> all;
    all.reserve(outputs.size());
    for (const Output& o : outputs)
      all.push_back(!error.empty() || o.lacks_mask ? kNoToken : o.token);
    return all;
  }
};

using WindowPtr = std::shared_ptr<Window>;

}  // namespace bellpull
