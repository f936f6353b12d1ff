#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "formats/file.h"

namespace bellpull::formats {

// A file of weights in the address space.
//
// Reading a page that the file no longer has, or that the disk cannot give, raises SIGBUS. Here the
// whole mapping then turns into zeros, so that the reader runs to its end, and `check` throws.
class MappedFile {
 public:
  explicit MappedFile(std::shared_ptr<const File> file);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] const uint8_t* data() const { return data_; }
  // Throws unless all that was read from `data` so far is what the file had when it was opened.
  void check() const;

  // Has the kernel begin to read these bytes from the disk.
  void read_ahead(int64_t offset, size_t bytes) const;
  // Waits until they are in memory.
  void wait_for(int64_t offset, size_t bytes) const;
  // Makes them the first that the kernel drops when it needs memory.
  void let_go(int64_t offset, size_t bytes) const;

  struct Guard;

 private:
  std::shared_ptr<const File> file_;
  size_t bytes_;
  uint8_t* data_;
  Guard* guard_;
};

}  // namespace bellpull::formats
