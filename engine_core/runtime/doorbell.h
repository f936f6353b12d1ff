#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "model/window.h"

namespace bellpull {

// Wakes a thread for its next piece of work. Pieces are answered in the order in which they rang.
template <class Work>
class Doorbell {
 public:
  void ring(std::shared_ptr<Work> work) {
    {
      const std::scoped_lock lock(mutex_);
      if (!closed_) waiting_.push_back(std::move(work));
    }
    rung_.notify_one();
  }

  // Null once closed.
  std::shared_ptr<Work> answer() {
    std::unique_lock lock(mutex_);
    rung_.wait(lock, [&] { return closed_ || !waiting_.empty(); });
    if (closed_) return nullptr;
    std::shared_ptr<Work> work = std::move(waiting_.front());
    waiting_.pop_front();
    return work;
  }

  // Drops the work that waits, which breaks any promise in it and so frees those who wait for that.
  void close() {
    const std::scoped_lock lock(mutex_);
    waiting_.clear();
    closed_ = true;
    rung_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable rung_;
  std::deque<std::shared_ptr<Work>> waiting_;
  bool closed_ = false;
};

// Wakes an event loop, by making a file descriptor readable.
class LoopDoorbell {
 public:
  LoopDoorbell() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~LoopDoorbell() { close(fd_); }

  [[nodiscard]] int fd() const { return fd_; }

  void ring(WindowPtr window) {
    {
      const std::scoped_lock lock(mutex_);
      waiting_.push_back(std::move(window));
    }
    eventfd_write(fd_, 1);
  }

  // Never blocks.
  std::vector<WindowPtr> answer() {
    eventfd_t rings = 0;
    eventfd_read(fd_, &rings);
    const std::scoped_lock lock(mutex_);
    return std::exchange(waiting_, {});
  }

 private:
  int fd_;
  std::mutex mutex_;
  std::vector<WindowPtr> waiting_;
};

}  // namespace bellpull
