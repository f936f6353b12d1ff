#include "bare_matmuls.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "backends/cpu/backend.h"

namespace bellpull::cpu {
namespace {

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void make_up(HostRows& rows, int count) {
  if (count <= rows.count()) return;
  rows.resize(count);
  for (int i = 0; i < count * rows.width(); ++i)
    rows.row(0)[i] = static_cast<float>(i % 37 * ((i % 101) - 50));
}

}  // namespace

BareMatmuls::BareMatmuls(const std::string& instruction_set, int threads)
    : thread_pool_(threads), matmul_(kernels_for(instruction_set), thread_pool_) {}

int BareMatmuls::load(const TensorSource& source, bool in_place) {
  const size_t bytes = TiledMatrix::bytes_of(source);
  if (in_place) {
    held_.emplace_back(source, mapped_.try_emplace(source.file.get(), source.file).first->second);
  } else {
    held_.emplace_back(arena_.take(bytes), source)
        .matrix.fill({source}, matmul_.kernels(), thread_pool_);
  }
  return static_cast<int>(held_.size()) - 1;
}

std::vector<float> BareMatmuls::weights(int matrix) const {
  const Loaded& held = held_.at(matrix);
  if (held.packer) throw std::invalid_argument("the matrix is not held");
  const size_t columns = held.columns;
  std::vector<float> all(held.rows * columns);
  for (int row = 0; row < held.rows; ++row) held.matrix.read_row(row, &all[row * columns]);
  return all;
}

std::vector<float> BareMatmuls::matmul(int matrix, std::span<const float> in) {
  const Loaded& held = held_.at(matrix);
  if (in.empty() || in.size() % held.columns != 0) {
    throw std::invalid_argument("the input is not whole rows");
  }
  HostRows from(held.columns);
  HostRows to(held.rows);
  from.resize(static_cast<int>(in.size() / held.columns));
  std::ranges::copy(in, from.row(0));
  const MatmulJob job{&held.matrix, &to, 0, from.count()};
  matmul_.run(from, {&job, 1}, false);
  std::vector<float> out;
  for (int row = 0; row < to.count(); ++row)
    out.insert(out.end(), to.row(row), to.row(row) + held.rows);
  return out;
}

double BareMatmuls::run(const std::vector<Group>& groups) {
  std::vector<std::pair<const HostRows*, std::vector<MatmulJob>>> plan;
  for (const Group& group : groups) {
    const int columns = held_.at(std::get<0>(group.at(0))).columns;
    HostRows& in = inputs_.try_emplace(columns, columns).first->second;
    auto& jobs = plan.emplace_back(&in, 0).second;
    for (const auto& [matrix, first, rows] : group) {
      const Loaded& held = held_.at(matrix);
      if (held.columns != columns || first < 0 || rows < 1) {
        throw std::invalid_argument("a group's matrices or rows do not fit together");
      }
      make_up(in, first + rows);
      // Jobs on the same rows must not write to the same place.
      const auto before = std::ranges::count(jobs, first, &MatmulJob::first);
      HostRows& out = outputs_.try_emplace({held.rows, before}, held.rows).first->second;
      jobs.push_back({&held.matrix, &out, first, rows});
    }
  }
  return seconds_for([&] {
    for (const auto& [in, jobs] : plan) matmul_.run(*in, jobs, false);
  });
}

double BareMatmuls::read_memory() {
  constexpr ptrdiff_t kPieceBytes = 1 << 20;
  constexpr size_t kStreams = 4;  // as in the matmuls, several are faster than one
  std::vector<std::span<const uint8_t>> pieces;
  ptrdiff_t bytes = 0;
  for (const Loaded& held : held_) {
    if (held.packer) continue;
    const uint8_t* end = held.matrix.strip(held.matrix.strips());
    bytes += end - held.matrix.strip(0);
    for (const uint8_t* at = held.matrix.strip(0); at < end;
         at = pieces.back().data() + pieces.back().size()) {
      pieces.emplace_back(at, std::min(kPieceBytes, end - at));
    }
  }
  return static_cast<double>(bytes) / seconds_for([&] {
           thread_pool_.run(static_cast<int>(pieces.size()), [&](int task, int) {
             // One byte brings in its whole cache line.
             const volatile uint8_t* data = pieces[task].data();
             const size_t apart = pieces[task].size() / kStreams;
             for (size_t line = 0; line < apart; line += 64) {
               for (size_t at = line; at < kStreams * apart; at += apart) {
                 __builtin_prefetch(pieces[task].data() + at + 2048, 0, 2);
                 (void)data[at];
               }
             }
           });
         });
}

}  // namespace bellpull::cpu
