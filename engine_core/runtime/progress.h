#pragma once

#include <atomic>

namespace bellpull {

// Tells a slow pipeline from a hung one. Its threads set it after every small piece of work, and a
// watcher clears it.
class Progress {
 public:
  // The calling thread's pipeline's, or null. A thread passes it to those that it starts.
  static Progress*& of_this_thread() {
    // NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables)
    static thread_local Progress* progress = nullptr;
    return progress;
  }

  static void note() {
    Progress* progress = of_this_thread();
    // Reading first keeps the cache line shared among the threads.
    if (progress != nullptr && !progress->has_moved_.load(std::memory_order_relaxed)) {
      progress->has_moved_.store(true, std::memory_order_relaxed);
    }
  }

  // Whether any work was done since the last call.
  bool take() { return has_moved_.exchange(false, std::memory_order_relaxed); }

 private:
  std::atomic<bool> has_moved_{false};
};

}  // namespace bellpull
