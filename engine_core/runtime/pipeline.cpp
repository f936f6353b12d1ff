#include "runtime/pipeline.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/clock.h"
#include "runtime/sequence_table.h"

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

// On the stage's thread, so that the event loop never waits for a GPU.
void download_handoffs(Window& window) {
  for (std::shared_ptr<Handoff>& handoff : window.handoffs) {
    const std::span<const float> floats = handoff->floats();
    handoff = std::make_shared<HostHandoff>(std::vector(floats.begin(), floats.end()));
  }
}

void run_window(Stage& stage, SequenceTable& sequences, Window& window, bool leaves_process) {
  StageTiming& timing = window.timings.back();
  timing.answered = timing.received = now_ns();
  try {
    sequences.apply_changes(window);
    if (window.error.empty()) {
      sequences.bind(window);
      stage.receive(window);
      timing.received = now_ns();
      const int64_t cpu_before = stage.cpu_ns();
      stage.run(window);
      if (leaves_process) download_handoffs(window);
      timing.cpu = stage.cpu_ns() - cpu_before;
    }
  } catch (const std::exception& error) {
    window.error = error.what();
  }
  timing.finished = now_ns();
  Progress::note();
}

}  // namespace

Pipeline::Pipeline(std::vector<StageSpec> specs, bool hands_off)
    : hands_off_(hands_off), doorbells_(specs.size()) {
  if (specs.empty()) throw std::invalid_argument("a pipeline needs a stage");
  for (size_t index = 0; index < specs.size(); ++index) {
    std::promise<void> ready;
    ready_.push_back(ready.get_future().share());
    threads_.emplace_back([this, index, spec = std::move(specs[index]),
                           ready = std::move(ready)]() mutable { serve(index, spec, ready); });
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

const std::shared_ptr<MaskInbox>& Pipeline::mask_inbox(SequenceId sequence) {
  std::shared_ptr<MaskInbox>& inbox = mask_inboxes_[sequence];
  if (!inbox) inbox = std::make_shared<MaskInbox>();
  return inbox;
}

// A window may remove a sequence and add another with its id. The new one gets its inbox here, so
// that masks sent from now on reach it, while windows in flight still read the old one's.
void Pipeline::submit(WindowPtr window) {
  for (const SequenceId sequence : window->removed) {
    if (const auto removed = mask_inboxes_.extract(sequence)) removed.mapped()->close();
  }
  for (NewSequence& added : window->added) {
    if (added.sampling->has_grammar) added.masks = mask_inbox(added.id);
  }
  ring(0, std::move(window));
}

void Pipeline::send_masks(Masks masks) {
  MaskInbox& inbox = *mask_inbox(masks.sequence);
  inbox.put(std::move(masks));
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
  window->timings.emplace_back().rung = now_ns();
  doorbells_[index].ring(std::move(window));
}

void Pipeline::serve(size_t index, StageSpec& spec, std::promise<void>& ready) {
  // The stage's thread pool inherits the name and the pinning.
  pthread_setname_np(pthread_self(), ("stage-" + std::to_string(index)).c_str());
  Progress::of_this_thread() = &progress_;
  std::unique_ptr<Stage> stage;
  try {
    pin(spec.cpus);
    stage = std::exchange(spec.make, {})();  // what it holds, such as adapters, may be large
  } catch (...) {
    ready.set_exception(std::current_exception());
    return;
  }
  const bool ends_here = index + 1 == doorbells_.size();
  const bool is_last = ends_here && !hands_off_;
  SequenceTable sequences(stage->limits(), is_last);
  int64_t free = now_ns();
  ready.set_value();
  while (WindowPtr window = doorbells_[index].answer()) {
    StageTiming& timing = window->timings.back();
    timing.free = free;
    run_window(*stage, sequences, *window, ends_here && hands_off_);
    if (index == 0) sequences.expect_samples(*window);
    if (is_last) window->sampled.set_value({window->output_tokens(), timing.finished});
    free = timing.finished;
    ring(index + 1, std::move(window));
  }
}

}  // namespace bellpull
