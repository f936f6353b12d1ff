#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "backends/cpu/products.h"

namespace bellpull::cpu {

// Matrices and their products with no model around them, for tests and benchmarks.
class BareProducts {
 public:
  BareProducts(const std::string& instruction_set, int threads);

  // Returns the matrix's number.
  int load(const TensorSource& source);
  [[nodiscard]] std::vector<float> weights(int matrix) const;
  std::vector<float> multiply(int matrix, std::span<const float> in);

  // Products that run together, as (matrix, first row, rows). All have the same columns.
  using Step = std::vector<std::tuple<int, int, int>>;
  // Runs the steps on made-up rows, and returns the seconds that they took.
  double run(const std::vector<Step>& steps);
  // Only reads all matrices, and returns the bytes per second.
  double read_memory();

 private:
  struct Held {
    Held(uint8_t* data, const TensorSource& source)
        : matrix(data), rows(source.rows), columns(source.columns) {}
    TiledMatrix matrix;
    int rows;
    int columns;
  };

  Team team_;
  Arena arena_;
  Products products_;
  std::deque<Held> held_;
  std::map<int, HostRows> inputs_;
  std::map<std::pair<int, ptrdiff_t>, HostRows> outputs_;
};

}  // namespace bellpull::cpu
