#include "model/decoder.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "model/require.h"
#include "runtime/progress.h"

namespace bellpull {
namespace {

// Bounds the logits held at once when a whole prompt is scored.
constexpr size_t kLogitRows = 32;

std::vector<int> drawn_rows(const Window& window) {
  std::vector<int> rows;
  for (const Draw& draw : window.draws) {
    if (rows.empty() || rows.back() != draw.row) rows.push_back(draw.row);
  }
  return rows;
}

void run_all(const Program::Ops& ops, Window& window) {
  for (const Program::Op& op : ops) {
    op.run(window);
    Progress::note();
  }
}

}  // namespace

Decoder::Decoder(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
                 const Pools& pools, int expert_slots, const OnLoaded& on_loaded)
    : backend_(std::move(backend)),
      limits_(spec, pools),
      program_(*backend_, spec, on_loaded),
      is_first_(first == 0),
      is_last_(end == std::ssize(spec.layers)),
      is_encoder_(spec.is_encoder),
      carried_(spec.carried),
      output_(spec.output),
      vocabulary_(spec.widths.at(spec.output)) {
  require(0 <= first && first < end && end <= std::ssize(spec.layers), "a stage has no layers");
  require(0 < carried_ && carried_ <= std::ssize(spec.widths), "no register is carried");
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
    if (!is_encoder_) find_tail(spec);
  }
  program_.allocate(pools, expert_slots);
  backend_->settle();
}

void Decoder::find_tail(const ModelSpec& spec) {
  std::set<int> live{0};
  while (!body_.empty() && !body_.back().needs_every_row) {
    const Program::Op& op = *tail_.insert(tail_.begin(), std::move(body_.back()));
    body_.pop_back();
    for (const int index : op.writes) live.erase(index);
    live.insert(op.reads.begin(), op.reads.end());
  }
  live.insert(0);
  for (const int index : live)
    narrowed_.emplace_back(index, backend_->make_rows(spec.widths[index]));
}

void Decoder::receive(Window& window) {
  if (is_first_) {
    limits_.check(window);
    return;
  }
  for (int index = 0; index < carried_; ++index) {
    backend_->receive(window.handoffs[index], *program_.rows(index));
  }
  window.handoffs.clear();
}

void Decoder::run(Window& window) {
  program_.begin(window);
  run_all(body_, window);
  if (!is_last_) {
    for (int index = 0; index < carried_; ++index) {
      window.handoffs.push_back(backend_->send(*program_.rows(index)));
    }
  } else if (is_encoder_) {
    run_all(exit_, window);
    window.encoded.assign(1, {});
    backend_->download(*program_.rows(output_), window.encoded[0].floats);
  } else if (!window.draws.empty()) {
    draw(window);
  }
  program_.finish(window);
}

void Decoder::draw(Window& window) {
  const std::vector<int> rows = drawn_rows(window);
  if (std::ssize(rows) < window.rows()) {
    for (auto& [index, spare] : narrowed_) {
      backend_->select(*program_.rows(index), rows, *spare);
      std::swap(program_.rows(index), spare);
    }
  }
  run_all(tail_, window);

  const bool in_batches = rows.size() > kLogitRows;
  std::unique_ptr<Rows>& all = narrowed_[0].second;
  if (in_batches) std::swap(program_.rows(0), all);
  auto next = window.draws.begin();
  for (size_t start = 0; start < rows.size(); start += kLogitRows) {
    const auto batch = std::span(rows).subspan(start, std::min(kLogitRows, rows.size() - start));
    if (in_batches) {
      std::vector<int> indices(batch.size());
      std::iota(indices.begin(), indices.end(), static_cast<int>(start));
      backend_->select(*all, indices, *program_.rows(0));
    }
    run_all(exit_, window);
    const auto end =
        std::find_if(next, window.draws.end(), [&](const Draw& d) { return d.row > batch.back(); });
    if (std::any_of(next, end, [](const Draw& d) { return d.mask.valid(); })) backend_->settle();
    await_masks({next, end}, vocabulary_);
    backend_->sample(*program_.rows(output_), batch, {next, end}, window.keep_logits);
    next = end;
  }
}

}  // namespace bellpull
