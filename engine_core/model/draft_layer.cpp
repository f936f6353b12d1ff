#include "model/draft_layer.h"

#include <algorithm>
#include <numeric>

#include "model/require.h"

namespace bellpull {
namespace {

// By row: the first output that sampled from it, or null.
std::vector<const Output*> sampled_by_row(const Window& window) {
  std::vector<const Output*> sampled(window.rows());
  for (const Output& output : window.outputs) {
    if (output.scored < 0 && sampled[output.row] == nullptr) sampled[output.row] = &output;
  }
  return sampled;
}

// A span's rows, less the drafts that were wrong.
int right_rows(const Span& span, const Window& window, std::span<const Output* const> sampled) {
  int rows = span.rows - span.drafts;
  for (; rows < span.rows; ++rows) {
    const Output* before = sampled[span.first_row + rows - 1];
    if (before == nullptr || before->token != window.tokens[span.first_row + rows]) break;
  }
  return rows;
}

void add_span(Window& to, const Span& like, int position, int rows) {
  Span& span = to.spans.emplace_back(Span{like.sequence, position, rows});
  span.first_row = to.rows();
  span.pages = like.pages;
  span.grids = like.grids;
}

}  // namespace

DraftLayer::DraftLayer(Backend& backend, CompiledProgram& program, const ModelSpec& spec,
                       const DraftSpec& draft, size_t most_rows)
    : backend_(backend),
      program_(program),
      most_rows_(most_rows),
      output_(draft.output),
      vocabulary_(spec.widths.at(spec.output)),
      tail_(backend, program),
      kept_(backend.make_rows(spec.widths[0])) {
  for (const AnyStep& step : draft.layer) {
    const auto* attend = std::get_if<step::Attend>(&step);
    const auto* embed = std::get_if<step::Embed>(&step);
    require(embed == nullptr || embed->table.rows >= vocabulary_, kMisfit);
    require(!is_recurrent(step) && !std::holds_alternative<step::NGramEmbed>(step) &&
                (attend == nullptr || spec.caches.at(attend->cache).sliding_window == 0),
            "a draft layer can only have full attention");
  }
  program.compile(draft.entry, 1, entry_, CompiledProgram::Part::Draft);
  program.compile(draft.layer, 1, layer_, CompiledProgram::Part::Draft);
  program.compile(draft.exit, 1, exit_, CompiledProgram::Part::Draft);
  require(program.is_written(output_) && spec.widths[output_] == spec.widths[spec.output],
          "a draft layer has other logits than its model");
  tail_.split_off(layer_);
}

void DraftLayer::keep_rows(const Window& window) {
  std::vector<int> all(window.rows());
  std::iota(all.begin(), all.end(), 0);
  backend_.select(*program_.rows(0), all, *kept_);
}

void DraftLayer::run(Window& window) {
  const std::vector<const Output*> sampled = sampled_by_row(window);
  Window rows;
  std::vector<int> kept;
  std::vector<Drafting> drafting;
  for (Span& span : window.spans) {
    const int count = right_rows(span, window, sampled);
    add_span(rows, span, span.position, count);
    for (int index = 0; index < count; ++index) {
      const Output* output = sampled[span.first_row + index];
      const auto next = std::min<size_t>(span.position + index + 1, span.history.size() - 1);
      rows.tokens.push_back(output != nullptr && index + 1 == count
                                ? output->token
                                : std::clamp(span.history[next], 0, vocabulary_ - 1));
      kept.push_back(span.first_row + index);
    }
    const Output* last = sampled[kept.back()];
    if (span.wanted_drafts > 0 && last != nullptr && drafting.size() < most_rows_)
      drafting.push_back({&span, rows.rows() - 1, span.position + count - 1, last->sampler});
  }
  backend_.select(*kept_, kept, *program_.rows(0));
  backend_.set_adapters({});
  program_.run(entry_, rows);
  for (;;) {
    backend_.begin(rows);
    program_.run(layer_, rows);
    if (drafting.empty()) return;
    draft(drafting);

    rows = {};
    kept.clear();
    std::vector<Drafting> further;
    for (int index = 0; index < std::ssize(drafting); ++index) {
      const auto& [span, row, position, sampler] = drafting[index];
      const bool has_page = (position + 1) / kPageTokens < std::ssize(span->pages);
      if (std::ssize(span->next_drafts) == span->wanted_drafts || !has_page) continue;
      further.push_back({span, rows.rows(), position + 1, sampler});
      add_span(rows, *span, position + 1, 1);
      rows.tokens.push_back(span->next_drafts.back());
      kept.push_back(index);
    }
    drafting = std::move(further);
    if (kept.empty()) return;
    backend_.select(*program_.rows(0), kept, *program_.spare(0));
    std::swap(program_.rows(0), program_.spare(0));
  }
}

// Samples with the sequence's own seed, which makes it likely to pick what the model will.
void DraftLayer::draft(const std::vector<Drafting>& drafting) {
  std::vector<int> picked;
  std::vector<Output> outputs(drafting.size());
  for (int index = 0; index < std::ssize(drafting); ++index) {
    picked.push_back(drafting[index].row);
    outputs[index].sampler = drafting[index].sampler;
    outputs[index].sampler.position = drafting[index].position + 2;
    outputs[index].logits_row = index;
  }
  tail_.select(picked);
  Window few;  // what an MoE step takes these rows to be
  few.tokens = picked;
  few.spans.push_back({.rows = few.rows()});
  few.timings.emplace_back();
  tail_.run(few);
  program_.run(exit_, few);
  backend_.sample(*program_.rows(output_), outputs);
  for (size_t index = 0; index < drafting.size(); ++index)
    drafting[index].span->next_drafts.push_back(outputs[index].token);
}

}  // namespace bellpull
