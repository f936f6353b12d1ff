#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "backends/cpu/matmul.h"
#include "formats/mapped_file.h"

namespace bellpull::cpu {

// Matrices and their matmuls with no model around them, for tests and benchmarks.
class BareMatmuls {
 public:
  BareMatmuls(const std::string& instruction_set, int threads);

  // Returns the matrix's number.
  int load(const TensorSource& source, bool in_place);
  [[nodiscard]] std::vector<float> weights(int matrix) const;
  std::vector<float> matmul(int matrix, std::span<const float> in);

  // Matmuls that run together, as (matrix, first row, rows). All have the same columns.
  using Group = std::vector<std::tuple<int, int, int>>;
  // Runs the groups on made-up rows, and returns the seconds that they took.
  double run(const std::vector<Group>& groups);
  // Only reads all matrices, and returns the bytes per second.
  double read_memory();

 private:
  struct Loaded {
    Loaded(uint8_t* data, const TensorSource& source)
        : matrix(data), rows(source.rows), columns(source.columns) {}
    Loaded(const TensorSource& source, const formats::MappedFile& file)
        : linear{source},
          packer(std::in_place, linear.source, file.data()),
          matrix(linear, *packer),
          rows(source.rows),
          columns(source.columns) {}
    Linear linear{};
    std::optional<StripPacker> packer;
    TiledMatrix matrix;
    int rows;
    int columns;
  };

  ThreadPool thread_pool_;
  Arena arena_;
  MatmulRunner matmul_;
  std::map<const formats::File*, formats::MappedFile> mapped_;
  std::deque<Loaded> held_;
  std::map<int, HostRows> inputs_;
  std::map<std::pair<int, ptrdiff_t>, HostRows> outputs_;
};

}  // namespace bellpull::cpu
