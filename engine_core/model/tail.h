#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "model/program.h"

namespace bellpull {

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
      for (const auto& write : op.writes) inputs_.erase(write.first);
      for (const auto& read : op.reads) inputs_.insert(read.first);
    }
    inputs_.insert(0);
    for (const int index : inputs_) {
      const auto writer = std::find_if(body.rbegin(), body.rend(),
                                       [&](const auto& op) { return op.writes.contains(index); });
      if (writer != body.rend()) writer->writes[index].others = true;  // `select` reads it
    }
  }

  // Leaves only these rows in the registers that it reads.
  void select(std::span<const int> rows) {
    for (const int index : inputs_) {
      backend_.select(*program_.rows(index), rows, *program_.spare(index));
      std::swap(program_.rows(index), program_.spare(index));
    }
  }

  void run(Window& window) const { program_.run(ops_, window); }

 private:
  Backend& backend_;
  CompiledProgram& program_;
  CompiledProgram::Ops ops_;
  std::set<int> inputs_{0};  // with the residual stream, which an exit reads
};

}  // namespace bellpull
