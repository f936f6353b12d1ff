#pragma once

#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "model/program.h"
#include "runtime/progress.h"

namespace bellpull {

inline void run_all(const CompiledProgram::Ops& ops, Window& window) {
  for (const CompiledProgram::Op& op : ops) {
    op.run(window);
    Progress::note();
  }
}

// What follows the last op that needs every row, such as the last MLP. Only the rows that are
// sampled from pass through it.
class Tail {
 public:
  Tail(Backend& backend, CompiledProgram& program) : backend_(backend), program_(program) {}

  // Takes it from the end of `body`. Without this it has no ops.
  void split_off(CompiledProgram::Ops& body) {
    while (!body.empty() && !body.back().needs_every_row) {
      const CompiledProgram::Op& op = *ops_.insert(ops_.begin(), std::move(body.back()));
      body.pop_back();
      for (const int index : op.writes) inputs_.erase(index);
      inputs_.insert(op.reads.begin(), op.reads.end());
    }
    inputs_.insert(0);
  }

  // Leaves only these rows in the registers that it reads.
  void select(std::span<const int> rows) {
    for (const int index : inputs_) {
      backend_.select(*program_.rows(index), rows, *program_.spare(index));
      std::swap(program_.rows(index), program_.spare(index));
    }
  }

  void run(Window& window) const { run_all(ops_, window); }

 private:
  Backend& backend_;
  CompiledProgram& program_;
  CompiledProgram::Ops ops_;
  std::set<int> inputs_{0};  // with the residual stream, which an exit reads
};

}  // namespace bellpull
