#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <thread>
#include <utility>

#include "model/masks.h"
#include "model/random.h"
#include "runtime/stage.h"

namespace bellpull {

// How long a paced stage takes. It may be changed while windows run.
struct Pace {
  std::atomic<int64_t> window_ns{0};
  std::atomic<int64_t> row_ns{0};
  std::atomic<int64_t> handoff_ns{0};
};

// A stand-in for a device of its own: it sleeps instead of computing, so that a pipeline of any
// depth can be measured on a few cores. Its tokens depend on the seed and the position alone.
class PacedStage final : public Stage {
 public:
  PacedStage(std::shared_ptr<const Pace> pace, int vocabulary)
      : pace_(std::move(pace)), vocabulary_(vocabulary) {}

  [[nodiscard]] WindowLimits limits() const override {
    return {{std::numeric_limits<int>::max(), 0, 0}, vocabulary_, vocabulary_};
  }

  void receive(Window& /*window*/) override { spend(pace_->handoff_ns); }

  void run(Window& window) override {
    spend(pace_->window_ns + (pace_->row_ns * window.rows()));
    await_masks(window, window.outputs, vocabulary_);
    for (Output& output : window.outputs) {
      // Only the last stage's outputs have a sampler.
      if (output.sampler.settings) output.token = output.scored >= 0 ? output.scored : pick(output);
    }
  }

  // Its sleep counts as work, so that only oversleeping looks like a starved processor.
  [[nodiscard]] int64_t cpu_ns() const override { return spent_ns_; }

 private:
  // A random token, or the next after it that the grammar allows.
  [[nodiscard]] int pick(const Output& output) const {
    const auto first = static_cast<int>(uniform(output.sampler.random_key(), 0) * vocabulary_);
    for (int offset = 0; output.allowed && offset < vocabulary_; ++offset) {
      const unsigned token = (first + offset) % vocabulary_;
      if ((((*output.allowed)[token / 32] >> (token % 32)) & 1U) != 0)
        return static_cast<int>(token);
    }
    return first;
  }

  void spend(int64_t ns) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(ns));
    spent_ns_ += ns;
  }

  std::shared_ptr<const Pace> pace_;
  int vocabulary_;
  int64_t spent_ns_ = 0;
};

}  // namespace bellpull
