#pragma once

#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "model/masks.h"
#include "model/window.h"
#include "runtime/doorbell.h"
#include "runtime/progress.h"
#include "runtime/stage.h"

namespace bellpull {

struct StageSpec {
  // Called on the stage's thread once it is pinned, so that its memory is local to its CPUs.
  std::function<std::unique_ptr<Stage>()> make;
  std::vector<int> cpus;  // empty for no pinning
};

// Carries windows through the stages, each on a thread of its own.
//
// Every stage sees windows in the order of their submission. The scheduler leans on that: a later
// window may read a page that an earlier one writes, or overwrite a page that it reads.
class Pipeline {
 public:
  // With `hands_off`, the model's last stage is in another process. Windows then end with their
  // hand-offs in host memory, and cannot have kSampled tokens.
  explicit Pipeline(std::vector<StageSpec> specs, bool hands_off = false);
  ~Pipeline() { close(); }

  // Whether every stage is ready within the time. Throws what a stage threw while loading.
  bool wait_ready(double timeout_s);
  // These two must not be called at the same time. Masks are kept until a window removes their id.
  void submit(WindowPtr window);
  void send_masks(Masks masks);
  // Readable while there are windows to collect.
  [[nodiscard]] int fd() const { return finished_.fd(); }
  std::vector<WindowPtr> collect() { return finished_.answer(); }
  // Whether any stage has done any work since the last call.
  bool take_progress() { return progress_.take(); }
  void close();

 private:
  void serve(size_t index, StageSpec& spec, std::promise<void>& ready);
  void ring(size_t index, WindowPtr window);
  const std::shared_ptr<MaskInbox>& mask_inbox(SequenceId sequence);

  bool hands_off_;
  std::unordered_map<SequenceId, std::shared_ptr<MaskInbox>> mask_inboxes_;
  Progress progress_;
  std::vector<Doorbell<Window>> doorbells_;
  LoopDoorbell finished_;
  std::vector<std::shared_future<void>> ready_;
  std::vector<std::thread> threads_;
};

}  // namespace bellpull
