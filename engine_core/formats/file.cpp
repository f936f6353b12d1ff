#include "formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "runtime/progress.h"

namespace bellpull::formats {
namespace {

// Small enough that a slow disk shows progress.
constexpr size_t kMaxReadBytes = 4U << 20U;

}  // namespace

File::File(std::string path)
    : path_(std::move(path)), fd_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)), opened_(version()) {}

File::~File() { close(fd_); }

File::Version File::version() const {
  struct stat status{};
  if (fd_ < 0 || fstat(fd_, &status) != 0) {
    throw std::system_error(errno, std::generic_category(), path_);
  }
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void File::check_unchanged() const {
  if (version() == opened_) return;
  throw std::runtime_error(path_ +
                           " was written to while in use; to replace a model that is being "
                           "served, move the new file over it with mv");
}

void File::read(uint8_t* to, size_t bytes, int64_t offset) const {
  while (bytes > 0) {
    const ssize_t got = pread(fd_, to, std::min(bytes, kMaxReadBytes), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw std::system_error(errno, std::generic_category(), path_);
    if (got == 0) break;
    to += got;
    offset += got;
    bytes -= got;
    Progress::note();
  }
  check_unchanged();
  if (bytes > 0) throw std::runtime_error(path_ + " is cut short");
}

}  // namespace bellpull::formats
