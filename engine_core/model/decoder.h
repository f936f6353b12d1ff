#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "model/backend.h"
#include "model/program.h"
#include "runtime/stage.h"

namespace bellpull {

// Layers [first, end) of a model, with their weights and their share of the cache.
class Decoder final : public Stage {
 public:
  // `on_loaded` is called after each matrix, and may throw to give up.
  Decoder(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end,
          const Pools& pools, int expert_slots, const OnLoaded& on_loaded);

  [[nodiscard]] WindowLimits limits() const override { return limits_; }
  void receive(Window& window) override;
  void run(Window& window) override;
  [[nodiscard]] int64_t cpu_ns() const override { return backend_->cpu_ns(); }

 private:
  void find_tail(const ModelSpec& spec);
  void sample(Window& window);

  std::unique_ptr<Backend> backend_;
  WindowLimits limits_;
  Program program_;
  bool is_last_, is_encoder_;
  int carried_;
  int output_;
  // The tail is the end of the last layer. Only rows that are drawn from pass through it.
  Program::Ops body_, tail_, exit_;
  // The registers that the tail reads, each with a spare of its width.
  std::vector<std::pair<int, std::unique_ptr<Rows>>> narrowed_;
};

}  // namespace bellpull
