#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "model/backend.h"
#include "model/draft_layer.h"
#include "model/tail.h"
#include "runtime/stage.h"

namespace bellpull {

// Layers [first, end) of a decoder or an encoder, with their weights and KV cache.
class ModelStage final : public Stage {
 public:
  // `on_loaded` is called after each matrix, and may throw to give up.
  ModelStage(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
             const Pools& pools, int expert_slots, const OnLoaded& on_loaded);

  [[nodiscard]] WindowLimits limits() const override { return limits_; }
  void receive(Window& window) override;
  void run(Window& window) override;
  [[nodiscard]] int64_t cpu_ns() const override { return backend_->cpu_ns(); }

 private:
  void transfer(Window& window);
  void sample(Window& window);
  void sample_batch(Window& window, std::span<Output> outputs);

  std::unique_ptr<Backend> backend_;
  WindowLimits limits_;
  CompiledProgram program_;
  bool is_first_, is_last_;
  bool pools_;  // whether the exit has a Pool step
  int carried_;
  std::vector<size_t> carried_widths_;
  int output_;
  CompiledProgram::Ops body_, exit_;
  Tail tail_;
  std::optional<DraftLayer> draft_;
};

}  // namespace bellpull
