#include "backends/cpu/products.h"

#include <algorithm>
#include <array>

namespace bellpull::cpu {
namespace {

constexpr size_t kPanelBytes = 512U << 10U;
constexpr int kMostPanelRows = 264;
constexpr int kFewestPanelRows = 24;

}  // namespace

void Products::prepare(const HostRows& in, std::span<const Target> targets) {
  const int tiles = in.width() / kTile;
  // Even blocks: 8 rows go as 4 and 4, which keeps more sums in flight than 6 and 2.
  row_blocks_ = (in.count() + kernels_.block_rows - 1) / kernels_.block_rows;
  block_rows_ = (in.count() + row_blocks_ - 1) / row_blocks_;
  const size_t per_layout = static_cast<size_t>(row_blocks_) * block_rows_ * tiles;
  Block* blocks = blocks_.reserve(per_layout * targets.size());
  Outliers* outliers = outliers_.reserve(in.count());
  operands_.clear();
  for (const Target& target : targets) {
    const TiledMatrix* weights = target.weights;
    if (!weights->coded()) {
      operands_.push_back(
          {weights, reinterpret_cast<const uint8_t*>(in.row(0)), in.stride() * sizeof(float)});
    } else if (!operands_.empty() && operands_.back().weights->layout() == weights->layout()) {
      operands_.push_back({weights, operands_.back().in, operands_.back().row_bytes});
    } else {
      for_rows(team_, in.count(), [&](int row) {
        const ptrdiff_t within = row % block_rows_;
        thread_local Scratch<float> rest;
        kernels_.take_outliers(in.row(row), tiles, rest.reserve(in.width()), outliers[row]);
        kernels_.quantize(weights->layout(), rest.data(), tiles,
                          blocks + ((row - within) * tiles) + within, block_rows_);
      });
      operands_.push_back(
          {weights, reinterpret_cast<const uint8_t*>(blocks), tiles * sizeof(Block)});
      blocks += per_layout;
    }
  }
}

StripProduct Products::product(const Operand& operand, int strip, Panel panel) const {
  const TiledMatrix& weights = *operand.weights;
  // Matrices lie in the order of their use, so past the last strip comes the next one's first.
  return {.layout = weights.layout(),
          .strip = weights.strip(strip),
          .next = weights.strip(strip + 1),
          .tiles = weights.tiles(),
          .in = operand.in + (panel.first * operand.row_bytes),
          .outliers = outliers_.data() + panel.first,
          .rows = panel.rows,
          .block_rows = block_rows_,
          .out = nullptr,
          .out_stride = kTile,
          .add = false};
}

template <class Work>
void Products::for_strips(int rows, int strips, const Work& work) {
  const int most = std::clamp(static_cast<int>(kPanelBytes / operands_[0].row_bytes),
                              kFewestPanelRows, kMostPanelRows);
  const int panels = (row_blocks_ + (most / block_rows_) - 1) / (most / block_rows_);
  team_.run(panels * strips, [&](int task, int) {
    const int panel = task / strips;
    const int first = row_blocks_ * panel / panels * block_rows_;
    const int end = std::min(rows, row_blocks_ * (panel + 1) / panels * block_rows_);
    work(task % strips, Panel{first, end - first});
  });
}

void Products::multiply(const HostRows& in, std::span<const Target> targets, bool add) {
  prepare(in, targets);
  int strips = 0;
  for (const Target& target : targets) {
    strips += target.weights->strips();
    if (!add) target.out->resize(in.count());
  }
  for_strips(in.count(), strips, [&](int strip, Panel panel) {
    size_t index = 0;
    for (; strip >= targets[index].weights->strips(); ++index)
      strip -= targets[index].weights->strips();
    HostRows& out = *targets[index].out;
    StripProduct p = product(operands_[index], strip, panel);
    p.out = out.row(panel.first) + (ptrdiff_t{strip} * kTile);
    p.out_stride = out.stride();
    p.add = add;
    kernels_.multiply(p);
  });
}

void Products::multiply_gated(const HostRows& in, const TiledMatrix& gate, const TiledMatrix& up,
                              HostRows& out) {
  prepare(in, std::array<Target, 2>{{{&gate, &out}, {&up, &out}}});
  out.resize(in.count());
  for_strips(in.count(), gate.strips(), [&](int strip, Panel panel) {
    alignas(64) float results[2][kMostPanelRows * kTile];
    StripProduct gates = product(operands_[0], strip, panel);
    StripProduct ups = product(operands_[1], strip, panel);
    gates.out = results[0];
    ups.out = results[1];
    ups.next = gates.next;
    gates.next = ups.strip;
    kernels_.multiply(gates);
    kernels_.multiply(ups);
    kernels_.gate(gates.out, ups.out, panel.rows, out.row(panel.first) + (ptrdiff_t{strip} * kTile),
                  out.stride());
  });
}

}  // namespace bellpull::cpu
