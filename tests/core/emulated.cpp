// What test_neon.py runs under an emulator: `emulated FOLDER TYPE ROWS COLUMNS` multiplies the
// folder's files, and `emulated` alone checks the vector functions that the other kernels use.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>

#include "backends/cpu/backend.h"
#include "backends/cpu/bare_products.h"
#include "backends/cpu/kernels/simd.h"
#include "formats/floats.h"

namespace bellpull::cpu {
namespace {

template <class T>
std::vector<T> read_all(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  std::vector<T> all(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(all.data()));
  return all;
}

// All rows together, then the first 1, 2... 13 of them.
void multiply(const std::string& folder, TensorType type, int rows, int columns) {
  TensorSource source{folder + "/weights", 4, type, rows, columns, type};
  auto book = std::make_shared<Codebook>(Codebook{{}, read_all<uint8_t>(folder + "/grid")});
  std::ranges::copy(read_all<int8_t>(folder + "/levels"), book->levels.begin());
  source.codebook = book;
  BareProducts products("neon", 2);
  const int matrix = products.load(source);
  const auto in = read_all<float>(folder + "/in");
  for (size_t count = 0; count < 14; ++count) {
    const auto out =
        products.multiply(matrix, {in.data(), count > 0 ? count * columns : in.size()});
    std::cout.write(reinterpret_cast<const char*>(out.data()),
                    static_cast<std::streamsize>(out.size() * sizeof(float)));
  }
}

int count_wrong_results() {
  int wrong = 0;
  for (int n = 0; n < 1000; ++n) {
    const Ints whole{(n % 255) - 127, 127 - (n % 200), n % 7, -(n % 100)};
    const Floats x = to_floats(whole) * 0.37F;
    Half halves[kLanes];
    Brain brains[kLanes];
    int8_t bytes[kLanes];
    narrow(halves, x);
    narrow(bytes, whole);
    for (int i = 0; i < kLanes; ++i) brains[i] = {static_cast<uint16_t>(as<Words>(x)[i] >> 16U)};
    wrong += sum(whole) != whole[0] + whole[1] + whole[2] + whole[3];
    wrong += sum(x) != (x[0] + x[1]) + (x[2] + x[3]);
    wrong += largest(x) != std::max({x[0], x[1], x[2], x[3]});
    for (int i = 0; i < kLanes; ++i) {
      wrong += halves[i].bits != formats::to_half(x[i]).bits;
      wrong += widen(halves)[i] != formats::to_float(halves[i]);
      wrong += widen(brains)[i] != formats::to_float(brains[i]);
      wrong += bytes[i] != whole[i] || widen(bytes)[i] != static_cast<float>(whole[i]);
      wrong += fma(x, splat(3.0F), splat(0.1F))[i] != std::fma(x[i], 3.0F, 0.1F);
      wrong += std::abs((exp(x)[i] / std::exp(x[i])) - 1) > 1e-6F;
    }
  }
  return wrong;
}

}  // namespace
}  // namespace bellpull::cpu

int main(int count, char** arguments) {
  using namespace bellpull;
  if (count == 5) {
    cpu::multiply(arguments[1], static_cast<TensorType>(std::stoi(arguments[2])),
                  std::stoi(arguments[3]), std::stoi(arguments[4]));
    return 0;
  }
  std::cout << cpu::instruction_sets()[0] << ", " << cpu::count_wrong_results() << " wrong\n";
}
