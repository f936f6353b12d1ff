// Grammar masks, which Python makes while the window that needs them is already running.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "model/window.h"

namespace bellpull {

struct Mask {
  std::vector<uint32_t> words;  // bit t % 32 of word t / 32 allows token t
  size_t tokens = 0;            // how many it covers
};

// See Masks in schemas/bellpull_schemas/window.py.
struct Masks {
  SequenceId sequence = 0;
  int position = 0;
  std::vector<Mask> bits;
};

// One sequence's latest masks. The pipeline's caller writes them, and the last stage reads them.
class MaskInbox {
 public:
  void put(Masks masks);
  // No more masks will come, so nobody should wait for them.
  void close();
  // Null if the masks for `position` are not there by the deadline.
  std::shared_ptr<const Masks> wait(int position, std::chrono::steady_clock::time_point deadline);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<const Masks> latest_;
  bool closed_ = false;
};

// Gives their masks to those of `outputs` that have a grammar. A slow grammar must not hold up the
// other rows, so all of a window's calls together wait for 10 ms at most.
void await_masks(Window& window, std::span<Output> outputs, int vocabulary);

}  // namespace bellpull
