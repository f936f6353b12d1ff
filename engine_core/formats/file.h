#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>

namespace bellpull::formats {

// A file of weights, held open so that another file under its name changes nothing.
class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  // When it was opened.
  [[nodiscard]] int64_t size() const { return std::get<0>(opened_); }
  // Throws if the file was written to since it was opened.
  void check_unchanged() const;
  // Throws like `check_unchanged`, too.
  void read(uint8_t* to, size_t bytes, int64_t offset) const;

 private:
  using Version = std::tuple<int64_t, int64_t, int64_t>;  // size, and modification time in s and ns
  [[nodiscard]] Version version() const;

  std::string path_;
  int fd_;
  Version opened_;
};

}  // namespace bellpull::formats
