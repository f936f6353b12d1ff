#include "runtime/pipeline.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/clock.h"

namespace bellpull {
namespace {

void pin(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  const int error = pthread_setaffinity_np(pthread_self(), sizeof set, &set);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot pin a stage");
}

void pass(Stage& stage, Window& window, Stamps& stamps) {
  stamps.answered = stamps.received = now_ns();
  try {
    if (window.error.empty()) {
      stage.receive(window);
      stamps.received = now_ns();
      const int64_t cpu_before = stage.cpu_ns();
      stage.run(window);
      stamps.cpu = stage.cpu_ns() - cpu_before;
    }
  } catch (const std::exception& error) {
    window.error = error.what();
  }
  stamps.finished = now_ns();
  Progress::note();
}

}  // namespace

Pipeline::Pipeline(std::vector<StagePlan> plans) : doorbells_(plans.size()) {
  if (plans.empty()) throw std::invalid_argument("a pipeline needs a stage");
  for (size_t index = 0; index < plans.size(); ++index) {
    std::promise<void> ready;
    ready_.push_back(ready.get_future().share());
    threads_.emplace_back([this, index, plan = std::move(plans[index]),
                           ready = std::move(ready)]() mutable { serve(index, plan, ready); });
  }
}

bool Pipeline::wait_ready(double timeout_s) {
  for (const auto& ready : ready_) {
    if (ready.wait_for(std::chrono::duration<double>(timeout_s)) != std::future_status::ready) {
      return false;
    }
    ready.get();
  }
  return true;
}

void Pipeline::close() {
  for (auto& doorbell : doorbells_) doorbell.close();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Pipeline::ring(size_t index, WindowPtr window) {
  if (index == doorbells_.size()) {
    finished_.ring(std::move(window));
    return;
  }
  window->stamps.emplace_back().rung = now_ns();
  doorbells_[index].ring(std::move(window));
}

void Pipeline::serve(size_t index, const StagePlan& plan, std::promise<void>& ready) {
  // The stage's team inherits the name and the pinning.
  pthread_setname_np(pthread_self(), ("stage-" + std::to_string(index)).c_str());
  Progress::of_this_thread() = &progress_;
  std::unique_ptr<Stage> stage;
  try {
    pin(plan.cpus);
    stage = plan.make();
  } catch (...) {
    ready.set_exception(std::current_exception());
    return;
  }
  int64_t free = now_ns();
  ready.set_value();
  while (WindowPtr window = doorbells_[index].answer()) {
    Stamps& stamps = window->stamps.back();
    stamps.free = free;
    pass(*stage, *window, stamps);
    free = stamps.finished;
    ring(index + 1, std::move(window));
  }
}

}  // namespace bellpull
