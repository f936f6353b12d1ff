#include "formats/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "runtime/progress.h"

namespace bellpull::formats {

// The signal handler walks a list of these without a lock, so they are reused and never freed.
struct MappedFile::Guard {
  std::atomic<uint8_t*> start{nullptr};  // null while it is unused
  std::atomic<size_t> bytes{0};
  std::atomic<bool> has_failed{false};
  Guard* next = nullptr;
};

namespace {

// The kernel cuts one request for read-ahead down to the disk's own limit, which may be this low.
constexpr size_t kReadAheadBytes = 128U << 10U;
constexpr size_t kLeastPageBytes = 4096;

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<MappedFile::Guard*> guards{nullptr};
struct sigaction earlier_action;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  const bool is_fault = info->si_code > 0;  // and not sent by kill
  for (MappedFile::Guard* guard = guards; guard != nullptr && is_fault; guard = guard->next) {
    uint8_t* start = guard->start;
    if (start == nullptr || address - reinterpret_cast<uintptr_t>(start) >= guard->bytes) continue;
    guard->has_failed = true;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (mmap(start, guard->bytes, PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
  }
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0) {
    earlier_action.sa_sigaction(signal, info, context);
  } else {
    sigaction(signal, &earlier_action, nullptr);
    raise(signal);
  }
}

MappedFile::Guard* guard_for(uint8_t* start, size_t bytes) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (guards == nullptr) {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  MappedFile::Guard* guard = guards;
  while (guard != nullptr && guard->start != nullptr) guard = guard->next;
  if (guard == nullptr) guards = guard = new MappedFile::Guard{.next = guards};
  guard->has_failed = false;
  guard->bytes = bytes;
  guard->start = start;
  return guard;
}

uint8_t* map(const File& file) {
  void* start = mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, file.fd(), 0);
  if (start == MAP_FAILED) {
    file.check_unchanged();
    throw std::system_error(errno, std::generic_category(), "cannot map " + file.path());
  }
  return static_cast<uint8_t*>(start);
}

}  // namespace

MappedFile::MappedFile(std::shared_ptr<const File> file)
    : file_(std::move(file)),
      bytes_(file_->size()),
      data_(map(*file_)),
      guard_(guard_for(data_, bytes_)) {}

MappedFile::~MappedFile() {
  guard_->start = nullptr;
  munmap(data_, bytes_);
}

void MappedFile::check() const {
  file_->check_unchanged();
  if (guard_->has_failed) {
    throw std::runtime_error(file_->path() + " could not be read; check the disk that it is on");
  }
}

void MappedFile::read_ahead(int64_t offset, size_t bytes) const {
  for (size_t done = 0; done < bytes; done += kReadAheadBytes) {
    posix_fadvise(file_->fd(), offset + static_cast<int64_t>(done),
                  static_cast<int64_t>(std::min(kReadAheadBytes, bytes - done)),
                  POSIX_FADV_WILLNEED);
    Progress::note();
  }
}

void MappedFile::wait_for(int64_t offset, size_t bytes) const {
  const volatile uint8_t* first = data_ + offset;
  for (size_t at = 0; at < bytes; at += kLeastPageBytes) {
    static_cast<void>(first[at]);
    Progress::note();
  }
}

void MappedFile::let_go(int64_t offset, size_t bytes) const {
  constexpr int kCold = 20;  // MADV_COLD, which older headers lack and older kernels refuse
  const int64_t within = offset % sysconf(_SC_PAGESIZE);
  madvise(data_ + offset - within, bytes + within, kCold);
}

}  // namespace bellpull::formats
