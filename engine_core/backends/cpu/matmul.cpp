#include "backends/cpu/matmul.h"

#include <tuple>
#include <utility>

namespace bellpull::cpu {
namespace {

constexpr size_t kPanelBytes = 512U << 10U;
constexpr int kMinPanelRows = 24;
constexpr int kFewTasks = 3;  // for each thread; with fewer, the work would be uneven

// Even blocks: 8 rows go as 4 and 4, which keeps more sums in flight than 6 and 2.
int block_rows(int rows, int most) {
  const int blocks = (rows + most - 1) / most;
  return (rows + blocks - 1) / blocks;
}

bool is_all_floats(const MatmulJob& job) {
  return !job.weights->quantized() && (job.up == nullptr || !job.up->quantized());
}

// Writes a strip's results, which are [row][32], times a factor.
void put_results(const StripMatmul& p, const float* results, float factor) {
  for (ptrdiff_t row = 0; row < p.rows; ++row, results += kTile) {
    float* out = p.out + (row * p.out_stride);
    if (factor == 1 && !p.add) {
      std::copy_n(results, kTile, out);
    } else {
      for (int i = 0; i < kTile; ++i) out[i] = (p.add ? out[i] : 0) + (results[i] * factor);
    }
  }
}

// Goes through a buffer, so that with `add` the factor does not reach what `out` already holds.
void matmul_with_factor(const Kernels& kernels, const StripMatmul& p, float factor) {
  alignas(64) float results[kMaxStripRows * kTile];
  StripMatmul plain = p;
  plain.out = results;
  plain.out_stride = kTile;
  plain.add = false;
  kernels.matmul(plain);
  put_results(p, results, factor);
}

}  // namespace

void MatmulRunner::finish_strip(const StripMatmul& p, const TiledMatrix& weights, int strip,
                                int first_row) const {
  const std::vector<float>& bias = weights.bias();
  for (ptrdiff_t row = 0; row < p.rows && !bias.empty(); ++row) {
    for (int i = 0; i < kTile; ++i) p.out[(row * p.out_stride) + i] += bias[(strip * kTile) + i];
  }
  low_rank_.expand(weights, strip, first_row, p);
}

void MatmulRunner::run_strip(StripMatmul p, const TiledMatrix& weights, int strip,
                             int first_row) const {
  low_rank_.prefetch(weights, strip);
  if (const StripPacker* packer = weights.packer()) {
    // The strip stays in this core's cache, and memory is kept busy through both steps.
    thread_local Scratch<uint8_t> scratch;
    uint8_t* packed = scratch.reserve(weights.strip_bytes());
    packer->pack(kernels_, strip, packed, p.next);
    p.strip = packed;
    p.prefetches_half = !packer->is_compact();
    if (p.prefetches_half && p.next != nullptr) p.next += weights.strip_bytes() / 2;
  }
  if (p.next == nullptr) p.next = p.strip;
  if (weights.on_device()) {
    put_results(p, static_cast<const float*>(p.in), weights.factor());
  } else if (weights.factor() == 1) {
    kernels_.matmul(p);
  } else {
    matmul_with_factor(kernels_, p, weights.factor());
  }
  finish_strip(p, weights, strip, first_row);
}

void MatmulRunner::cut(const HostRows& in, const MatmulJob& job) {
  const size_t row_bytes =
      in.width() / kTile *
      (job.weights->quantized() ? sizeof(ActivationBlock) : kTile * sizeof(float));
  const int in_block = is_all_floats(job) ? kernels_.float_block_rows : kernels_.block_rows;
  // In whole blocks, or rounding `step` up could pass it.
  const int most = std::min(
      round_up(std::max(static_cast<int>(kPanelBytes / row_bytes), kMinPanelRows), in_block),
      kMaxStripRows / in_block * in_block);
  const int panels = (job.rows + most - 1) / most;
  const int step = round_up((job.rows + panels - 1) / panels, in_block);
  for (int done = 0; done < job.rows; done += step) {
    MatmulJob part = job;
    part.first += done;
    part.rows = std::min(step, job.rows - done);
    // Until the tasks are numbered, `first_task` keeps the order of the jobs.
    panels_.push_back({part,
                       {},
                       static_cast<int>(panels_.size()),
                       block_rows(part.rows, in_block),
                       false,
                       0,
                       {}});
  }
}

void MatmulRunner::share_strips(Panel& panel, int all_strips) const {
  const MatmulJob& job = panel.job;
  auto can_stream = [&](const TiledMatrix& weights) {
    return weights.packer() == nullptr && !weights.on_device() && weights.factor() == 1 &&
           weights.type() == job.weights->type();
  };
  panel.streams = job.rows <= kernels_.streamed_rows(job.weights->type()) &&
                  can_stream(*job.weights) && (job.up == nullptr || can_stream(*job.up));
  const int most = panel.streams ? kMaxStreams / (job.up == nullptr ? 1 : 2) : 1;
  const int each = std::clamp(all_strips / (kFewTasks * thread_pool_.size()), 1, most);
  panel.tasks = (job.weights->strips() + each - 1) / each;
}

int MatmulRunner::operand_for(const TiledMatrix* weights, const MatmulJob& job) {
  if (weights == nullptr || !weights->quantized()) return -1;
  auto index = static_cast<int>(operands_.size());
  for (int old = index - 1; old >= 0 && operands_[old].first == job.first; --old) {
    if (operands_[old].type == weights->type() && operands_[old].rows == job.rows) return old;
  }
  operands_.push_back({weights->type(), job.first, job.rows, operand_rows_});
  operand_rows_ += round_up(job.rows, block_rows(job.rows, kernels_.block_rows));
  return index;
}

const HostRows& MatmulRunner::gather(const HostRows& in, std::span<const int> picks) {
  if (!gathered_ || gathered_->width() != in.width()) gathered_.emplace(in.width());
  HostRows& rows = *gathered_;
  rows.resize(static_cast<int>(picks.size()));
  for_rows(thread_pool_, rows.count(),
           [&](int row) { std::copy_n(in.row(picks[row]), in.width(), rows.row(row)); });
  return rows;
}

void MatmulRunner::list_uses(int tiles, std::span<const int> picks) {
  uses_.clear();
  for (const Operand& operand : operands_) {
    const int stride = block_rows(operand.rows, kernels_.block_rows);
    for (int row = 0; row < operand.rows; ++row) {
      const size_t at = operand.first_row + row;
      const size_t within = row % stride;
      uses_.push_back({picks.empty() ? operand.first + row : picks[operand.first + row],
                       operand.type, stride, at, ((at - within) * tiles) + within});
    }
  }
  auto key = [](const RowUse& use) { return std::pair(use.source, use.type); };
  if (!picks.empty()) std::ranges::sort(uses_, {}, key);
  first_uses_.clear();
  for (int at = 0; std::cmp_less(at, uses_.size()); ++at) {
    if (at == 0 || key(uses_[at]) != key(uses_[at - 1])) first_uses_.push_back(at);
  }
  first_uses_.push_back(static_cast<int>(uses_.size()));
}

void MatmulRunner::quantize_row(const HostRows& in, int index) const {
  thread_local Scratch<float> scratch;
  const int tiles = in.width() / kTile;
  ActivationBlock* blocks = blocks_.data();
  Outliers* outliers = outliers_.data();
  const RowUse& first = uses_[first_uses_[index]];
  ActivationBlock* made = blocks + first.first_block;
  kernels_.quantize({first.type, in.row(first.source), tiles, scratch.reserve(in.width()),
                     outliers + first.at, made, first.stride});
  for (int other = first_uses_[index] + 1; other < first_uses_[index + 1]; ++other) {
    const RowUse& use = uses_[other];
    outliers[use.at] = outliers[first.at];
    for (ptrdiff_t tile = 0; tile < tiles; ++tile) {
      blocks[use.first_block + (tile * use.stride)] = made[tile * first.stride];
    }
  }
}

// One job quantises the rows and takes them through the adapters' first products. Each task has a
// share of both, so that the threads' ranges are even.
void MatmulRunner::prepare_rows(const HostRows& in, std::span<const int> picks) {
  const int tiles = in.width() / kTile;
  blocks_.reserve(operand_rows_ * tiles);
  outliers_.reserve(operand_rows_);
  list_uses(tiles, picks);
  const int64_t rows = std::ssize(first_uses_) - 1;
  const int64_t shrinks = low_rank_.tasks();
  const int64_t count = std::max(rows, shrinks);
  for_rows(thread_pool_, static_cast<int>(count), [&](int index) {
    if (const int64_t row = index * rows / count; row < (index + 1) * rows / count)
      quantize_row(in, static_cast<int>(row));
    if (const int64_t task = index * shrinks / count; task < (index + 1) * shrinks / count)
      low_rank_.shrink(in, static_cast<int>(task));
  });
}

StripMatmul MatmulRunner::operands(const HostRows& in, const Panel& panel, bool of_up,
                                   int strip) const {
  const MatmulJob& job = panel.job;
  const TiledMatrix& weights = of_up ? *job.up : *job.weights;
  StripMatmul p{.type = weights.type(),
                .add = false,
                .prefetches_half = false,
                .tiles = weights.tiles(),
                .strip = weights.source_of(strip),
                .next = nullptr,
                .in = weights.quantized() ? nullptr : in.row(job.first),
                .outliers = nullptr,
                .rows = job.rows,
                .block_rows = panel.block_rows,
                .out = job.out->row(job.first) + (ptrdiff_t{strip} * kTile),
                .out_stride = job.out->stride()};
  if (weights.on_device()) {  // which has done the products, and leaves the rest
    p.in = device_results_ + panel.device_results[of_up ? 1 : 0] +
           (ptrdiff_t{strip} * job.rows * kTile);
  } else if (const int operand = panel.operands[of_up ? 1 : 0]; operand >= 0) {
    p.in = blocks_.data() + (operands_[operand].first_row * weights.tiles());
    p.outliers = outliers_.data() + operands_[operand].first_row;
  }
  return p;
}

const MatmulRunner::Panel& MatmulRunner::panel_of(int task) const {
  return *(std::ranges::upper_bound(panels_, task, {}, &Panel::first_task) - 1);
}

// What to prefetch. A strip that another worker will take would go to the wrong core's cache.
const uint8_t* MatmulRunner::strip_after(int task, int worker) const {
  if (task >= host_tasks_) return nullptr;
  if (const int next = thread_pool_.next_task(task, worker); 0 <= next && next < tasks_) {
    const Panel& panel = panel_of(next);
    return panel.job.weights->source_of(next - panel.first_task);
  }
  // A matmul of one strip is an MoE router's, after which the next matrix is not yet known.
  if (worker > 0 || tasks_ == 1) return nullptr;
  // Matrices lie in the order of their use, so past the very last strip comes the next one's first.
  const MatmulJob& job = panels_.back().job;
  const TiledMatrix& last = job.up == nullptr ? *job.weights : *job.up;
  return last.source_of(last.strips());
}

void MatmulRunner::run_streams(const HostRows& in, const Panel& panel, int first_strip,
                               bool add) const {
  const MatmulJob& job = panel.job;
  const int sides = job.up == nullptr ? 1 : 2;
  auto weights_of = [&](int at) -> const TiledMatrix& {
    return at % sides == 0 ? *job.weights : *job.up;
  };
  auto strip_of = [&](int at) { return first_strip + (at / sides * panel.tasks); };
  StripMatmul all[kMaxStreams] = {};
  alignas(64) float results[kMaxStreams][kMaxStreamedRows * kTile];
  int count = 0;
  for (; strip_of(count) < job.weights->strips(); ++count) {
    low_rank_.prefetch(weights_of(count), strip_of(count));
    StripMatmul& p = all[count] = operands(in, panel, count % sides == 1, strip_of(count));
    p.add = add && sides == 1;
    if (sides == 1) continue;
    p.out = results[count];
    p.out_stride = kTile;
  }
  kernels_.matmul_streams(all, count);
  for (int at = 0; at < count; ++at) {
    finish_strip(all[at], weights_of(at), strip_of(at), job.first);
    if (at % sides == 0) continue;
    kernels_.gate(job.gating, results[at - 1], results[at], job.rows,
                  job.out->row(job.first) + (ptrdiff_t{strip_of(at)} * kTile), job.out->stride());
  }
}

void MatmulRunner::run_task(const HostRows& in, int task, int worker, bool add) const {
  const Panel& panel = panel_of(task);
  const int strip = task - panel.first_task;
  if (panel.streams) {
    run_streams(in, panel, strip, add);
    return;
  }
  const uint8_t* next = strip_after(task, worker);
  StripMatmul p = operands(in, panel, false, strip);
  if (panel.job.up == nullptr) {
    p.next = next;
    p.add = add;
    run_strip(p, *panel.job.weights, strip, panel.job.first);
    return;
  }
  alignas(64) float results[2][kMaxStripRows * kTile];
  StripMatmul gates = p;
  StripMatmul ups = operands(in, panel, true, strip);
  gates.out = results[0];
  ups.out = results[1];
  gates.out_stride = ups.out_stride = kTile;
  gates.next = ups.strip;
  ups.next = next;
  run_strip(gates, *panel.job.weights, strip, panel.job.first);
  run_strip(ups, *panel.job.up, strip, panel.job.first);
  kernels_.gate(panel.job.gating, gates.out, ups.out, p.rows, p.out, p.out_stride);
}

void MatmulRunner::start_device(const HostRows& in) {
  std::vector<RowMatmul> each;
  size_t results = 0;
  bool needs_floats = false;
  for (Panel& panel : panels_) {
    const MatmulJob& job = panel.job;
    for (int side = 0; side < (job.up == nullptr ? 1 : 2) && job.weights->on_device(); ++side) {
      const TiledMatrix& weights = side == 0 ? *job.weights : *job.up;
      const size_t first = weights.quantized() ? operands_[panel.operands[side]].first_row : 0;
      needs_floats |= !weights.quantized();
      panel.device_results[side] = results;
      for (int row = 0; row < job.rows; ++row) {
        const size_t within = row % panel.block_rows;
        const size_t block = ((first + row - within) * weights.tiles()) + within;
        each.push_back({.strips = weights.strip(0),
                        .strip_bytes = weights.strip_bytes(),
                        .in = weights.quantized()
                                  ? block
                                  : (job.first + row) * static_cast<size_t>(in.stride()),
                        .outliers = first + row,
                        .out = results + (static_cast<size_t>(row) * kTile),
                        .strip_count = weights.strips(),
                        .tiles = weights.tiles(),
                        .in_stride = panel.block_rows,
                        .out_stride = job.rows * kTile,
                        .type = weights.type(),
                        .arithmetic = kernels_.arithmetic_of(weights.type())});
      }
      results += static_cast<size_t>(weights.strips()) * job.rows * kTile;
    }
  }
  device_->start({each,
                  {blocks_.data(), operand_rows_ * (in.width() / kTile)},
                  {outliers_.data(), operand_rows_},
                  {in.row(0), needs_floats ? static_cast<size_t>(in.count() * in.stride()) : 0},
                  results});
}

void MatmulRunner::run(const HostRows& in, std::span<const MatmulJob> jobs, bool add,
                       std::span<const int> picks) {
  panels_.clear();
  operands_.clear();
  operand_rows_ = 0;
  low_rank_.begin();
  for (const MatmulJob& job : jobs) {
    low_rank_.add(*job.weights);
    if (job.up != nullptr) low_rank_.add(*job.up);
    job.out->resize(picks.empty() ? in.count() : static_cast<int>(picks.size()));
    cut(in, job);
  }
  // Panels of the same input rows go next to each other, so that those rows stay in the cache.
  auto order = [](const Panel& p) {
    return std::tuple(p.job.weights->on_device(), p.job.first, p.first_task);
  };
  if (panels_.size() > jobs.size() || device_ != nullptr) std::ranges::sort(panels_, {}, order);
  tasks_ = host_tasks_ = 0;
  int strips = 0;
  for (const Panel& panel : panels_) strips += panel.job.weights->strips();
  for (Panel& panel : panels_) {
    share_strips(panel, strips);
    panel.operands[0] = operand_for(panel.job.weights, panel.job);
    panel.operands[1] = operand_for(panel.job.up, panel.job);
    panel.first_task = tasks_;
    tasks_ += panel.tasks;
    if (!panel.job.weights->on_device()) host_tasks_ = tasks_;
  }
  prepare_rows(in, picks);
  const bool needs_floats = std::ranges::any_of(jobs, [](const MatmulJob& job) {
    return !job.weights->quantized() || (job.up != nullptr && !job.up->quantized());
  });
  const HostRows& floats = needs_floats && !picks.empty() ? gather(in, picks) : in;
  if (host_tasks_ < tasks_) start_device(floats);
  thread_pool_.run(host_tasks_, [&](int task, int worker) { run_task(floats, task, worker, add); });
  if (host_tasks_ == tasks_) return;
  device_results_ = device_->wait();
  thread_pool_.run(tasks_ - host_tasks_, [&](int task, int worker) {
    run_task(floats, host_tasks_ + task, worker, add);
  });
}

}  // namespace bellpull::cpu
