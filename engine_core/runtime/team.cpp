#include "runtime/team.h"

#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/clock.h"

namespace bellpull {
namespace {

// Longer than the gaps between a window's operations; short enough to leave the core to the
// gateway between windows.
constexpr int64_t kSpinNs = 100'000;
constexpr uint64_t kFirstUnit = 1ULL << 32U;

std::atomic<float>& process_share() {
  static std::atomic<float> share{1};
  return share;
}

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
void Team::Signal::wait(const Ready& ready) {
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

void Team::Signal::notify() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it is asleep.
  mutex_.lock();
  mutex_.unlock();
  wake_.notify_all();
}

void Team::use_share(float share) { process_share() = share; }

Team::Team(int size)
    : ranges_(std::max(size, 1)), working_(this->size()), clocks_{cpu_clock(pthread_self())} {
  try {
    for (int member = 1; member < size; ++member) {
      threads_.emplace_back([this, member, progress = Progress::of_this_thread()] {
        Progress::of_this_thread() = progress;
        serve(member);
      });
      clocks_.push_back(cpu_clock(threads_.back().native_handle()));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

void Team::stop() {
  stopping_ = true;
  job_posted_.notify();
  called_back_.notify();
  for (std::thread& thread : threads_) thread.join();
}

int64_t Team::cpu_ns() const {
  int64_t total = 0;
  for (const clockid_t clock : clocks_) total += now_ns(clock);
  return total / size();
}

// Returns how many members work on the next job.
int Team::muster() {
  const float share = process_share().load(std::memory_order_relaxed);
  const int wanted =
      std::clamp(static_cast<int>(std::lround(share * static_cast<float>(size()))), 1, size());
  if (wanted != working_.load(std::memory_order_relaxed)) {
    working_ = wanted;
    called_back_.notify();
  }
  return wanted;
}

void Team::share(int tasks, const void* work, Call call) {
  work_ = work;
  call_ = call;
  unfinished_ = tasks;
  const auto count = static_cast<uint64_t>(tasks);
  const auto members = static_cast<uint64_t>(working_.load());
  for (uint64_t member = 0; member < members; ++member) {
    const uint64_t first = ((count * member) + members - 1) / members;
    const uint64_t end = ((count * (member + 1)) + members - 1) / members;
    ranges_[member].bounds.store((first * kFirstUnit) + end, std::memory_order_release);
  }
  ++jobs_;
  job_posted_.notify();
  drain(0);
  job_done_.wait([&] { return unfinished_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Team::serve(int member) {
  uint64_t seen = 0;
  while (true) {
    job_posted_.wait([&] { return jobs_ != seen || stopping_; });
    // Not on `job_posted_`, or every job would wake it.
    called_back_.wait([&] { return member < working_ || stopping_; });
    if (stopping_) return;
    seen = jobs_;
    drain(member);
  }
}

int Team::claim(int range, bool from_front) {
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

int Team::after(int task, int member) const {
  if (working_.load(std::memory_order_relaxed) == 1) return task + 1;
  for (int offset = 0; offset < size(); ++offset) {
    const uint64_t bounds =
        ranges_[(member + offset) % size()].bounds.load(std::memory_order_relaxed);
    const auto first = static_cast<int>(bounds / kFirstUnit);
    const auto end = static_cast<int>(bounds % kFirstUnit);
    if (offset == 0 && first < end) return first;
    // Of a few that are left, their owner will have taken all by then.
    if (first + 2 < end) return end - 1;
  }
  return -1;
}

// A claimed task keeps its job alive until it is counted, which makes `work_` safe to read.
void Team::drain(int member) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    const int range = (member + offset) % size();
    for (int task = claim(range, offset == 0); task >= 0; task = claim(range, offset == 0)) {
      try {
        call_(work_, task, member);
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
