#include "model/model_stage.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "model/masks.h"
#include "model/require.h"
#include "runtime/progress.h"

namespace bellpull {
namespace {

template <class Step>
bool has(const Steps& steps) {
  return std::ranges::any_of(steps,
                             [](const AnyStep& s) { return std::holds_alternative<Step>(s); });
}

bool has_state(const Steps& steps) { return std::ranges::any_of(steps, is_recurrent); }

WindowLimits limits_of(const ModelSpec& spec, const Pools& pools) {
  int inputs = std::numeric_limits<int>::max();
  for (const AnyStep& step : spec.entry) {
    const auto* embed = std::get_if<step::Embed>(&step);
    if (embed != nullptr && embed->by == EmbedBy::Token)
      inputs = std::min(inputs, embed->table.rows);
  }
  int sliding_window = 0;
  for (const KvShape& kv : spec.caches)
    sliding_window = std::max(sliding_window, kv.sliding_window);
  const bool has_states =
      has_state(spec.entry) || has_state(spec.exit) || std::ranges::any_of(spec.layers, has_state);
  require(!has_states || pools.states > 0, "a model with recurrent layers needs states");
  require(!spec.is_encoder || (sliding_window == 0 && !has_states),
          "an encoder has neither sliding windows nor states");
  require(!has<step::Pool>(spec.entry) && std::ranges::none_of(spec.layers, has<step::Pool>) &&
              (spec.returns_rows || !has<step::Pool>(spec.exit)),
          "only an exit that returns its rows can pool them");
  require(!has<step::NGramEmbed>(spec.entry) && !has<step::NGramEmbed>(spec.exit),
          "only a layer can embed n-grams");
  return {
      {pools.pages, sliding_window > 0 ? pools.sliding_pages : 0, has_states ? pools.states : 0},
      inputs,
      spec.widths.at(spec.output),
      sliding_window,
      spec.returns_rows,
      spec.is_encoder,
      std::ranges::any_of(spec.layers, has<step::NGramEmbed>)};
}

std::vector<int> output_rows(const Window& window) {
  std::vector<int> rows;
  for (const Output& output : window.outputs) {
    if (rows.empty() || rows.back() != output.row) rows.push_back(output.row);
  }
  return rows;
}

// The adapters of these rows of the window, which become rows 0, 1 and so on; or of all its rows.
std::vector<AdaptedRow> adapted(const Window& window, std::span<const int> rows = {}) {
  std::vector<AdaptedRow> all;
  for (const Span& span : window.spans) {
    auto index_of = [&](int row) {
      return rows.empty() ? row
                          : static_cast<int>(std::ranges::lower_bound(rows, row) - rows.begin());
    };
    for (const auto [adapter, scale] : span.adapters) {
      const int end = index_of(span.first_row + span.rows);
      for (int row = index_of(span.first_row); row < end; ++row)
        all.push_back({adapter, row, scale});
    }
  }
  std::ranges::sort(all, {}, [](const AdaptedRow& use) { return std::pair(use.adapter, use.row); });
  return all;
}

}  // namespace

ModelStage::ModelStage(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
                       const Pools& pools, int expert_slots, const OnLoaded& on_loaded)
    : backend_(std::move(backend)),
      limits_(limits_of(spec, pools)),
      program_(*backend_, spec, on_loaded),
      is_first_(first == 0),
      is_last_(end == std::ssize(spec.layers)),
      pools_(has<step::Pool>(spec.exit)),
      carried_(spec.carried),
      output_(spec.output),
      tail_(*backend_, program_) {
  require(0 <= first && first < end && end <= std::ssize(spec.layers), "a stage has no layers");
  require(0 < carried_ && carried_ <= std::ssize(spec.widths), "no register is carried");
  for (int index = 0; index < carried_; ++index) carried_widths_.push_back(spec.widths[index]);
  if (is_first_) {
    program_.compile(spec.entry, 0, body_);
    for (int index = 0; index < carried_; ++index) {
      require(program_.is_written(index), "the entry leaves a carried register empty");
    }
  }
  for (int index = first; index < end; ++index)
    program_.compile(spec.layers[index], carried_, body_);
  if (is_last_) {
    program_.compile(spec.exit, spec.is_encoder ? carried_ : 1, exit_, CompiledProgram::Part::Exit);
    require(program_.is_written(output_), "the exit leaves its output empty");
    if (spec.draft && !spec.returns_rows) {
      draft_.emplace(*backend_, program_, spec, *spec.draft,
                     backend_->logit_rows(limits_.output_vocabulary));
    } else if (!spec.returns_rows) {
      tail_.split_off(body_);
    }
  }
  program_.allocate(pools, expert_slots);
  backend_->synchronize();
}

void ModelStage::receive(Window& window) {
  const int expected = is_first_ || window.rows() == 0 ? 0 : carried_;
  require(std::ssize(window.handoffs) == expected, "a hand-off is missing, or not wanted");
  for (int index = 0; index < expected; ++index) {
    require(window.handoffs[index]->size() == carried_widths_[index] * window.tokens.size(),
            "a hand-off does not fit its window");
    backend_->receive(window.handoffs[index], *program_.rows(index));
  }
  window.handoffs.clear();
}

void ModelStage::transfer(Window& window) {
  const size_t stage = window.timings.size() - 1;
  for (Transfer& import : window.imports) {
    const Extents extents = program_.extents(import.pool, import.entry);
    require(stage < import.parts.size() && import.parts[stage].size() == bytes_in(extents),
            "an import has another size than its entry");
    backend_->write_memory(std::exchange(import.parts[stage], {}), extents);
    Progress::note();
  }
  for (Transfer& wanted : window.exports) {
    wanted.parts.push_back(backend_->read_memory(program_.extents(wanted.pool, wanted.entry)));
    Progress::note();
  }
}

void ModelStage::run(Window& window) {
  program_.copy(window.copies);
  transfer(window);
  if (window.rows() == 0) {
    backend_->finish(window.timings.back());
    return;
  }
  program_.read_ahead(window);
  backend_->begin(window);
  backend_->set_adapters(adapted(window));
  program_.run(body_, window);
  if (!is_last_) {
    for (int index = 0; index < carried_; ++index) {
      window.handoffs.push_back(backend_->send(*program_.rows(index)));
    }
  } else if (!limits_.returns_rows) {
    if (draft_) draft_->keep_rows(window);
    if (!window.outputs.empty()) sample(window);
    if (draft_) draft_->run(window);
  } else if (!pools_ || !window.outputs.empty()) {
    program_.run(exit_, window);
    window.returned_rows = backend_->download(*program_.rows(output_));
  }
  program_.finish(window);
}

void ModelStage::sample(Window& window) {
  const std::vector<int> rows = output_rows(window);
  if (std::ssize(rows) < window.rows()) {
    tail_.select(rows);
    backend_->set_adapters(adapted(window, rows));
  }
  tail_.run(window);

  const size_t most = backend_->logit_rows(limits_.output_vocabulary);
  const bool in_batches = rows.size() > most;
  std::unique_ptr<RowBuffer>& all = program_.spare(0);
  if (in_batches) std::swap(program_.rows(0), all);
  auto next = window.outputs.begin();
  for (size_t start = 0; start < rows.size(); start += most) {
    const auto batch = std::span(rows).subspan(start, std::min(most, rows.size() - start));
    if (in_batches) {
      std::vector<int> indices(batch.size());
      std::iota(indices.begin(), indices.end(), static_cast<int>(start));
      backend_->select(*all, indices, *program_.rows(0));
      backend_->set_adapters(adapted(window, batch));
    }
    program_.run(exit_, window);
    const auto first = next;
    for (; next != window.outputs.end() && next->row <= batch.back(); ++next)
      next->logits_row = static_cast<int>(std::ranges::find(batch, next->row) - batch.begin());
    sample_batch(window, {first, next});
  }
}

void ModelStage::sample_batch(Window& window, std::span<Output> outputs) {
  const RowBuffer& logits = *program_.rows(output_);
  const int vocabulary = limits_.output_vocabulary;
  // A GPU back end queues its kernels. They should run now, while the masks are being made.
  if (std::ranges::any_of(outputs, [](const Output& o) { return o.mask_inbox != nullptr; }))
    backend_->synchronize();
  await_masks(window, outputs, vocabulary);
  backend_->sample(logits, outputs);
  if (!window.keep_logits) return;
  const std::vector<float> all = backend_->download(logits);
  for (Output& output : outputs) {
    const float* row = all.data() + (ptrdiff_t{output.logits_row} * vocabulary);
    output.logits.assign(row, row + vocabulary);
  }
}

}  // namespace bellpull
