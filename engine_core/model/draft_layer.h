#pragma once

#include <memory>
#include <vector>

#include "model/tail.h"

namespace bellpull {

// Runs a model's own draft layer, on the last stage, once a window's tokens are sampled.
//
// Its row at a position takes the model's last layer there, and the token that follows. So it sees
// every row once, to fill a KV cache of its own in the same pages.
class DraftLayer {
 public:
  // `most_rows` bounds the sequences that get drafts in one window.
  DraftLayer(Backend& backend, CompiledProgram& program, const ModelSpec& spec,
             const DraftSpec& draft, size_t most_rows);

  // Call it while register 0 has all of the window's rows.
  void keep_rows(const Window& window);
  // Sets the `next_drafts` of the spans that want some.
  void run(Window& window);

 private:
  // A sequence that gets drafts.
  struct Drafting {
    Span* span;
    int row;       // of the window that runs next
    int position;  // of that row
    SamplerInput sampler;
  };

  void draft(const std::vector<Drafting>& drafting);

  Backend& backend_;
  CompiledProgram& program_;
  size_t most_rows_;
  int output_;
  int vocabulary_;
  CompiledProgram::Ops entry_, layer_, exit_;
  Tail tail_;
  std::unique_ptr<RowBuffer> kept_;
};

}  // namespace bellpull
