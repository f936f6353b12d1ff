#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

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

  void receive(Window& /*window*/) override { spend(pace_->handoff_ns); }

  void run(Window& window) override {
    spend(pace_->window_ns + (pace_->row_ns * window.rows()));
    for (Draw& draw : window.draws) {
      const Sampling& s = draw.sampling;
      const double share = uniform(draw_key(s.seed, s.choice, draw.position), 0);
      draw.token = draw.given >= 0 ? draw.given : static_cast<int>(share * vocabulary_);
    }
  }

  // Its sleep counts as work, so that only oversleeping looks like a starved processor.
  [[nodiscard]] int64_t cpu_ns() const override { return spent_ns_; }

 private:
  void spend(int64_t ns) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(ns));
    spent_ns_ += ns;
  }

  std::shared_ptr<const Pace> pace_;
  int vocabulary_;
  int64_t spent_ns_ = 0;
};

}  // namespace bellpull
