// A device that holds matrices as the CPU's strips (layout.h), and multiplies them with the bits
// that the CPU's kernels would give. So it changes no result which of the two has a matrix.
#pragma once

#include <span>

#include "backends/cpu/strip.h"
#include "model/backend.h"

namespace bellpull::cpu {

// One input row against one matrix.
struct RowMatmul {
  const uint8_t* strips;  // in the device's memory
  size_t strip_bytes;
  size_t in;        // its first ActivationBlock, or with a matrix of floats its first float
  size_t outliers;  // its index
  size_t out;       // where its results begin
  int strip_count;
  int tiles;
  int in_stride;   // ActivationBlocks from tile to tile
  int out_stride;  // floats from strip to strip
  TensorType type;
  Arithmetic arithmetic;
};

struct RowMatmuls {
  std::span<const RowMatmul> each;
  std::span<const ActivationBlock> blocks;
  std::span<const Outliers> outliers;
  std::span<const float> floats;
  size_t results;  // floats, of all together
};

class StripDevice : public Resource {
 public:
  // Memory that lasts as long as the device does.
  virtual uint8_t* allocate(size_t bytes) = 0;
  // Host memory to copy from, which is valid until the next call. Waits for the earlier copies.
  virtual uint8_t* staging(size_t bytes) = 0;
  // Begins a copy from `staging`. Matmuls that are started later come after it.
  virtual void copy(const uint8_t* from, uint8_t* to, size_t bytes) = 0;
  virtual void start(const RowMatmuls& matmuls) = 0;
  // The results of the last `start`, which are valid until the next.
  virtual const float* wait() = 0;
};

}  // namespace bellpull::cpu
