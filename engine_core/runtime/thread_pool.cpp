#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/clock.h"

namespace bellpull {
namespace {

// How long a worker spins before it sleeps: longer than the gaps between a window's operations, and
// short enough to leave the core to the gateway between windows.
constexpr int64_t kSpinNs = 100'000;
constexpr uint64_t kFirstUnit = 1ULL << 32U;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

clockid_t cpu_clock(pthread_t thread) {
  clockid_t clock{};
  pthread_getcpuclockid(thread, &clock);
  return clock;
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(const Ready& ready) {
  if (ready()) return;
  const int64_t deadline = now_ns() + kSpinNs;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return;
      relax();
    }
  } while (now_ns() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it is asleep.
  mutex_.lock();
  mutex_.unlock();
  wake_.notify_all();
}

ThreadPool::ThreadPool(int size, ThreadShare share)
    : share_(std::move(share)),
      ranges_(std::max(size, 1)),
      active_(this->size()),
      clocks_{cpu_clock(pthread_self())} {
  try {
    for (int worker = 1; worker < size; ++worker) {
      threads_.emplace_back([this, worker, progress = Progress::of_this_thread()] {
        Progress::of_this_thread() = progress;
        serve(worker);
      });
      clocks_.push_back(cpu_clock(threads_.back().native_handle()));
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  job_posted_.notify();
  reactivated_.notify();
  for (std::thread& thread : threads_) thread.join();
}

int64_t ThreadPool::cpu_ns() const {
  int64_t total = 0;
  for (const clockid_t clock : clocks_) total += now_ns(clock);
  return total / size();
}

// Returns how many workers work on the next job.
int ThreadPool::active_workers() {
  const float share = share_ ? share_->load(std::memory_order_relaxed) : 1;
  const int wanted =
      std::clamp(static_cast<int>(std::lround(share * static_cast<float>(size()))), 1, size());
  if (wanted != active_.load(std::memory_order_relaxed)) {
    active_ = wanted;
    reactivated_.notify();
  }
  return wanted;
}

void ThreadPool::distribute(int tasks, const void* work, Call call) {
  work_ = work;
  call_ = call;
  unfinished_ = tasks;
  const auto count = static_cast<uint64_t>(tasks);
  const auto workers = static_cast<uint64_t>(active_.load());
  for (uint64_t worker = 0; worker < workers; ++worker) {
    const uint64_t first = ((count * worker) + workers - 1) / workers;
    const uint64_t end = ((count * (worker + 1)) + workers - 1) / workers;
    ranges_[worker].bounds.store((first * kFirstUnit) + end, std::memory_order_release);
  }
  ++jobs_;
  job_posted_.notify();
  run_tasks(0);
  job_done_.wait([&] { return unfinished_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(int worker) {
  uint64_t seen = 0;
  while (true) {
    job_posted_.wait([&] { return jobs_ != seen || stopping_; });
    // An inactive worker sleeps on a signal of its own, or every job would wake it.
    reactivated_.wait([&] { return worker < active_ || stopping_; });
    if (stopping_) return;
    seen = jobs_;
    run_tasks(worker);
  }
}

int ThreadPool::claim(int range, bool from_front) {
  std::atomic<uint64_t>& bounds = ranges_[range].bounds;
  uint64_t old = bounds.load(std::memory_order_relaxed);
  while (true) {
    const auto first = static_cast<int>(old / kFirstUnit);
    const auto end = static_cast<int>(old % kFirstUnit);
    if (first >= end) return -1;
    if (bounds.compare_exchange_weak(old, from_front ? old + kFirstUnit : old - 1,
                                     std::memory_order_acquire, std::memory_order_relaxed)) {
      return from_front ? first : end - 1;
    }
  }
}

int ThreadPool::next_task(int task, int worker) const {
  if (active_.load(std::memory_order_relaxed) == 1) return task + 1;
  for (int offset = 0; offset < size(); ++offset) {
    const uint64_t bounds =
        ranges_[(worker + offset) % size()].bounds.load(std::memory_order_relaxed);
    const auto first = static_cast<int>(bounds / kFirstUnit);
    const auto end = static_cast<int>(bounds % kFirstUnit);
    if (offset == 0 && first < end) return first;
    // A range's owner will have taken its last two tasks before this worker is done.
    if (first + 2 < end) return end - 1;
  }
  return -1;
}

// A claimed task keeps its job alive until it is counted, which makes `work_` safe to read.
void ThreadPool::run_tasks(int worker) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    const int range = (worker + offset) % size();
    for (int task = claim(range, offset == 0); task >= 0; task = claim(range, offset == 0)) {
      try {
        call_(work_, task, worker);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
      ++done;
      Progress::note();
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) job_done_.notify();
}

}  // namespace bellpull
