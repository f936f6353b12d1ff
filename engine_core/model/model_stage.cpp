#include "model/model_stage.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "model/masks.h"
#include "model/require.h"
#include "runtime/progress.h"

namespace bellpull {
namespace {

// Bounds the logits held at once when a whole prompt is scored.
constexpr size_t kLogitRows = 32;

bool has_state(const Steps& steps) {
  return std::ranges::any_of(
      steps, [](const AnyStep& s) { return std::holds_alternative<step::GatedDeltaNet>(s); });
}

WindowLimits limits_of(const ModelSpec& spec, const Pools& pools) {
  int inputs = std::numeric_limits<int>::max();
  for (const AnyStep& step : spec.entry) {
    if (const auto* embed = std::get_if<step::Embed>(&step))
      inputs = std::min(inputs, embed->table.rows);
  }
  int sliding_window = 0;
  for (const KvShape& kv : spec.caches)
    sliding_window = std::max(sliding_window, kv.sliding_window);
  const bool is_recurrent =
      has_state(spec.entry) || has_state(spec.exit) || std::ranges::any_of(spec.layers, has_state);
  require(!is_recurrent || pools.states > 0, "a model with recurrent layers needs states");
  return {
      {pools.pages, sliding_window > 0 ? pools.sliding_pages : 0, is_recurrent ? pools.states : 0},
      inputs,
      spec.widths.at(spec.output),
      sliding_window};
}

std::vector<int> output_rows(const Window& window) {
  std::vector<int> rows;
  for (const Output& output : window.outputs) {
    if (rows.empty() || rows.back() != output.row) rows.push_back(output.row);
  }
  return rows;
}

void run_all(const CompiledProgram::Ops& ops, Window& window) {
  for (const CompiledProgram::Op& op : ops) {
    op.run(window);
    Progress::note();
  }
}

}  // namespace

ModelStage::ModelStage(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
                       const Pools& pools, int expert_slots, const OnLoaded& on_loaded)
    : backend_(std::move(backend)),
      limits_(limits_of(spec, pools)),
      program_(*backend_, spec, on_loaded),
      is_first_(first == 0),
      is_last_(end == std::ssize(spec.layers)),
      is_encoder_(spec.is_encoder),
      carried_(spec.carried),
      output_(spec.output) {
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
    program_.compile(spec.exit, 1, exit_);
    require(program_.is_written(output_), "the exit leaves its output empty");
    if (!is_encoder_) split_off_tail(spec);
  }
  program_.allocate(pools, expert_slots);
  backend_->synchronize();
}

void ModelStage::split_off_tail(const ModelSpec& spec) {
  std::set<int> live;  // the registers that the tail reads before it writes them
  while (!body_.empty() && !body_.back().needs_every_row) {
    const CompiledProgram::Op& op = *tail_.insert(tail_.begin(), std::move(body_.back()));
    body_.pop_back();
    for (const int index : op.writes) live.erase(index);
    live.insert(op.reads.begin(), op.reads.end());
  }
  live.insert(0);  // the residual stream, which the exit reads
  for (const int index : live)
    tail_inputs_.emplace_back(index, backend_->make_rows(spec.widths[index]));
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
  backend_->begin(window);
  run_all(body_, window);
  if (!is_last_) {
    for (int index = 0; index < carried_; ++index) {
      window.handoffs.push_back(backend_->send(*program_.rows(index)));
    }
  } else if (is_encoder_) {
    run_all(exit_, window);
    window.encoder_rows = backend_->download(*program_.rows(output_));
  } else if (!window.outputs.empty()) {
    sample(window);
  }
  program_.finish(window);
}

void ModelStage::sample(Window& window) {
  const std::vector<int> rows = output_rows(window);
  if (std::ssize(rows) < window.rows()) {
    for (auto& [index, gathered] : tail_inputs_) {
      backend_->select(*program_.rows(index), rows, *gathered);
      std::swap(program_.rows(index), gathered);
    }
  }
  run_all(tail_, window);

  const bool in_batches = rows.size() > kLogitRows;
  std::unique_ptr<RowBuffer>& all = tail_inputs_[0].second;
  if (in_batches) std::swap(program_.rows(0), all);
  auto next = window.outputs.begin();
  for (size_t start = 0; start < rows.size(); start += kLogitRows) {
    const auto batch = std::span(rows).subspan(start, std::min(kLogitRows, rows.size() - start));
    if (in_batches) {
      std::vector<int> indices(batch.size());
      std::iota(indices.begin(), indices.end(), static_cast<int>(start));
      backend_->select(*all, indices, *program_.rows(0));
    }
    run_all(exit_, window);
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
