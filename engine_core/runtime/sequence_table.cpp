#include "runtime/sequence_table.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>
#include <utility>

#include "model/require.h"
#include "runtime/clock.h"

namespace bellpull {
namespace {

// RoPE takes a position as a float, which is exact up to here.
constexpr int kMaxPositions = 1 << 24;
constexpr const char* kUnknownToken = "a token is outside the vocabulary";

bool all_within(std::span<const int> values, int first, int end) {
  return std::ranges::all_of(values, [&](int value) { return first <= value && value < end; });
}

bool are_in_order(std::span<const Grid> grids) {
  int64_t end = 0;
  for (const auto [position, height, width, block] : grids) {
    if (position < end || height <= 0 || width <= 0 || block <= 0) return false;
    if (height % block != 0 || width % block != 0) return false;
    end = position + (int64_t{height} * width);
  }
  return end <= kMaxPositions;
}

}  // namespace

SequenceTable::SequenceTable(const WindowLimits& limits, bool is_last_stage)
    : limits_(limits),
      is_last_stage_(is_last_stage),
      keeps_histories_(limits.reads_history || (is_last_stage && !limits.returns_rows)),
      scratch_pages_(limits.is_encoder ? size_of(Pool::kPages) : 0) {
  std::iota(scratch_pages_.begin(), scratch_pages_.end(), 0);
}

SequenceTable::Sequence& SequenceTable::find(SequenceId id) {
  const auto found = sequences_.find(id);
  require(found != sequences_.end(), "the window names an unknown sequence");
  return found->second;
}

int SequenceTable::size_of(Pool pool) const {
  require(static_cast<unsigned>(pool) < kPools, "the window names an unknown pool");
  return limits_.pool_sizes[static_cast<int>(pool)];
}

void SequenceTable::apply_changes(Window& window) {
  for (const SequenceId id : window.removed) sequences_.erase(id);
  for (NewSequence& added : window.added) {
    const auto [entry, is_new] = sequences_.try_emplace(added.id);
    if (!is_new) window.error = "the window adds a sequence that is already there";
    if (!is_new) continue;
    Sequence& sequence = entry->second;
    sequence.adapters = added.adapters;
    if (are_in_order(added.grids)) {
      sequence.grids = added.grids;
    } else {
      window.error = "a sequence's grids overlap, or are not whole blocks";
    }
    if (keeps_histories_ && !is_last_stage_) sequence.given.tokens = added.tokens;
    if (is_last_stage_) sequence.given = std::move(added);
  }
  for (const TableEdit& edit : window.edits) {
    try {
      apply(edit);
    } catch (const std::invalid_argument& error) {
      window.error = error.what();
    }
  }
}

void SequenceTable::apply(const TableEdit& edit) {
  Sequence& sequence = find(edit.sequence);
  const int pool_size = size_of(edit.pool);
  if (pool_size == 0) return;  // no layer of this model uses the pool
  const int64_t end = edit.first + std::ssize(edit.entries);
  require(edit.first >= 0 && end <= kMaxPositions / kPageTokens, "an edit is outside its table");
  require(all_within(edit.entries, -1, pool_size), "a table's entry is outside its pool");
  std::vector<int>& table = sequence.tables[static_cast<int>(edit.pool)];
  if (std::ssize(table) < end) table.resize(end, -1);
  std::ranges::copy(edit.entries, table.begin() + edit.first);
  if (edit.pool != Pool::kPages) return;
  const auto unchecked = table.begin() + std::min(sequence.pages_before_gap, edit.first);
  sequence.pages_before_gap =
      static_cast<int>(std::find(unchecked, table.end(), -1) - table.begin());
}

void SequenceTable::bind(Window& window) {
  for (const auto [pool, source, target] : window.copies) {
    require(all_within(std::array{source, target}, 0, size_of(pool)) && source != target,
            "a copy is outside its pool");
  }
  for (const auto* transfers : {&window.imports, &window.exports}) {
    for (const Transfer& transfer : *transfers) {
      require(0 <= transfer.entry && transfer.entry < size_of(transfer.pool),
              "an import or an export is outside its pool");
    }
  }
  int rows = 0;
  std::set<int> states;
  std::span<const int> unused_pages = scratch_pages_;
  for (Span& span : window.spans) {
    require(0 < span.rows && span.rows <= window.rows() - rows, "a span is outside the window");
    span.first_row = std::exchange(rows, rows + span.rows);
    const Sequence& sequence = find(span.sequence);
    span.adapters = sequence.adapters;
    span.grids = sequence.grids;
    require(0 <= span.drafts && span.drafts < span.rows && span.wanted_drafts >= 0 &&
                (size_of(Pool::kStates) == 0 || span.drafts <= kMaxStateDrafts),
            "a span has too many drafts");
    if (limits_.is_encoder) {
      bind_scratch_pages(span, unused_pages);
    } else {
      bind_tables(span);
    }
    require(size_of(Pool::kStates) == 0 || (span.state >= 0 && states.insert(span.state).second),
            "a span needs a state of its own");
    await_sampled(span, window);
  }
  require(rows == window.rows(), "a row belongs to no span");
  require(all_within(window.tokens, 0, limits_.input_vocabulary), kUnknownToken);
  if (keeps_histories_) {
    for (const Span& span : window.spans) record_tokens(span, window);
    // Afterwards, since two spans may belong to one sequence.
    for (Span& span : window.spans) span.history = find(span.sequence).given.tokens;
  }
  if (is_last_stage_) bind_outputs(window);
}

void SequenceTable::bind_scratch_pages(Span& span, std::span<const int>& unused) {
  const size_t count = (span.rows + kPageTokens - 1) / kPageTokens;
  require(span.position == 0, "an encoder's span must be a whole input");
  require(count <= unused.size(), "a window's spans need more pages than the pool has");
  span.pages = unused.first(count);
  unused = unused.subspan(count);
}

void SequenceTable::bind_tables(Span& span) {
  const Sequence& sequence = find(span.sequence);
  const auto& [pages, sliding_pages, states] = sequence.tables;
  require(0 <= span.position && span.position <= kMaxPositions - span.rows,
          "a span's position is out of range");
  const int end = (span.position + span.rows + kPageTokens - 1) / kPageTokens;
  require(end <= sequence.pages_before_gap, "a span has too few pages");
  span.pages = std::span(pages).first(sequence.pages_before_gap);
  span.sliding_pages = sliding_pages;
  span.state = states.empty() ? -1 : states[0];
  if (limits_.sliding_window == 0) return;
  const int first = std::max(0, span.position + 1 - limits_.sliding_window) / kPageTokens;
  require(
      end <= std::ssize(sliding_pages) && all_within(span.sliding_pages.subspan(first, end - first),
                                                     0, size_of(Pool::kSlidingPages)),
      "a span has too few sliding pages");
}

// Waits for the earlier window that samples each kSampled token of the span, and writes it in.
void SequenceTable::await_sampled(const Span& span, Window& window) {
  for (int row = 0; row < span.rows; ++row) {
    int& token = window.tokens[span.first_row + row];
    if (token != kSampled) continue;
    const PendingSample& latest = find(span.sequence).latest;
    require(latest.position == span.position + row, "no earlier window sampled a SAMPLED token");
    const SampledTokens& sampled = latest.window.get();
    StageTiming& timing = window.timings.back();
    timing.free = std::max(timing.free, sampled.finished);
    if (timing.answered < timing.free) timing.answered = timing.received = now_ns();
    token = sampled.tokens[latest.output];
    require(token != kNoToken, "the window that was to sample a SAMPLED token failed");
  }
}

void SequenceTable::expect_samples(Window& window) {
  const std::shared_future<SampledTokens> sampled = window.sampled.get_future();
  for (size_t index = 0; index < window.outputs.size(); ++index) {
    const Output& output = window.outputs[index];
    const auto found = sequences_.find(output.sequence);
    if (found != sequences_.end() && output.scored < 0) {
      found->second.latest = {output.position, index, sampled};
    }
  }
}

void SequenceTable::record_tokens(const Span& span, const Window& window) {
  std::vector<int>& history = find(span.sequence).given.tokens;
  require(span.position <= std::ssize(history), "a span leaves a gap in its sequence's tokens");
  history.resize(std::max<size_t>(history.size(), span.position + span.rows));
  std::copy_n(window.tokens.begin() + span.first_row, span.rows, history.begin() + span.position);
}

void SequenceTable::bind_outputs(Window& window) {
  int row = 0;
  std::unordered_map<SequenceId, int> first_positions;  // of the sequences that have a grammar
  for (Output& output : window.outputs) {
    require(row <= output.row && output.row < window.rows(), "outputs must follow the rows");
    row = output.row;
    if (limits_.returns_rows) continue;
    require(0 <= output.position && output.position <= kMaxPositions,
            "an output's position is out of range");
    require(-1 <= output.scored && output.scored < limits_.output_vocabulary, kUnknownToken);
    const NewSequence& sequence = find(output.sequence).given;
    output.sampler = {sequence.sampling, sequence.choice, output.position};
    if (output.scored >= 0) continue;
    output.sampler.take_history(sequence.tokens, sequence.prompt_length);
    require(output.sampler.is_within(limits_.output_vocabulary), kUnknownToken);
    if (!sequence.masks) continue;
    output.mask_inbox = sequence.masks.get();
    output.masks_position =
        first_positions.try_emplace(output.sequence, output.position).first->second;
  }
}

}  // namespace bellpull
