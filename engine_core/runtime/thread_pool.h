#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <ctime>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/progress.h"

namespace bellpull {

// Leaves cores to other engines: from its next job on, a pool that has this uses only this share of
// its workers, and at least one. No result depends on the share.
using ThreadShare = std::shared_ptr<const std::atomic<float>>;

// Persistent threads that share out numbered tasks. The thread that makes it is worker 0.
//
// A job ends when its tasks are done, not when every worker has turned up, so a worker that the
// system has descheduled holds up one task at most. Each worker goes forwards through a range of
// its own, which keeps its reads sequential, and then steals from the end of the others' ranges.
class ThreadPool {
 public:
  explicit ThreadPool(int size, ThreadShare share = nullptr);
  ~ThreadPool();

  [[nodiscard]] int size() const { return static_cast<int>(ranges_.size()); }
  // Processor time used so far, per worker.
  [[nodiscard]] int64_t cpu_ns() const;

  // Calls work(task, worker) for each task in [0, tasks), and rethrows what a task threw.
  template <class Work>
  void run(int tasks, const Work& work) {
    if (active_workers() == 1 || tasks <= 1) {
      for (int task = 0; task < tasks; ++task) {
        work(task, 0);
        Progress::note();
      }
      return;
    }
    distribute(tasks, &work, [](const void* erased, int task, int worker) {
      (*static_cast<const Work*>(erased))(task, worker);
    });
  }

  // The task that a worker will take after `task`, unless it is stolen first, or -1.
  [[nodiscard]] int next_task(int task, int worker) const;

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // first task in the high half, end in the low half
  };

  // A condition that is polled for a moment before the thread goes to sleep.
  class Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  int active_workers();
  void distribute(int tasks, const void* work, Call call);
  void serve(int worker);
  void run_tasks(int worker);
  int claim(int range, bool from_front);
  void stop();

  ThreadShare share_;
  std::vector<Range> ranges_;
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> active_;  // how many workers take tasks; the others sleep
  std::atomic<uint64_t> jobs_{0};
  std::atomic<int> unfinished_{0};
  std::atomic<bool> stopping_{false};
  Signal job_posted_, job_done_, reactivated_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
  std::vector<clockid_t> clocks_;
};

}  // namespace bellpull
