// What the matmul kernels share: a block's work, a warp's weights, and what follows the sums.
#pragma once

#include "backends/cuda/kernels/tiles.cuh"

namespace bellpull::cuda {

struct Work {
  const MatrixView* matrices;  // one, or a gate and an up projection
  const int* pairs;            // or null
  int matrix_index;
  int matrix_block;     // among the blocks of that matrix
  int first_row, rows;  // a block that only pads the grid has none

  __device__ __forceinline__ Work(const MatmulArgs& a, int block_rows)
      : pairs(a.pairs), matrix_index(0) {
    while (block_y() >= a.ends[matrix_index]) ++matrix_index;
    matrix_block = block_y() - (matrix_index == 0 ? 0 : a.ends[matrix_index - 1]);
    if (a.batches == nullptr) {
      matrices = &a.weights[matrix_index];
      first_row = block_x() * block_rows;
      rows = min(block_rows, *a.in.count - first_row);
    } else {
      wait_for_previous();  // which chose the experts
      const Batch batch = a.batches[block_x()];
      matrices = a.experts + (batch.expert * kExpertParts);
      first_row = batch.first;
      rows = matrices->data == nullptr ? 0 : batch.count;
    }
  }

  // Of the output.
  [[nodiscard]] __device__ __forceinline__ int row(int index) const {
    return pairs == nullptr ? first_row + index : pairs[first_row + index];
  }
  // In halves. Past the block's rows, it repeats the last.
  [[nodiscard]] __device__ __forceinline__ size_t input_at(const MatmulArgs& a, int index) const {
    return offset_of(a.in, row(min(index, rows - 1)) / a.pairs_per_row, 0);
  }
};

// A tile as the first operands of `mma`, by half of the strip and then by half of the columns.
struct Fragments {
  uint4 of[2][2];
};

// Brings some tiles of a strip to a warp, through shared memory.
//
// Registers could not hold enough of them to keep the memory busy: a warp that waits for one load
// into a register waits for all that it has made. A compact type is only prefetched.
template <Layout L>
class TileStream {
 public:
  __device__ __forceinline__ TileStream(const TileReader<L>& reader, const MatrixView& matrix,
                                        int strip, int first, int end)
      : reader_(reader),
        strip_(tile_at(matrix, strip, 0).bytes),
        tile_pieces_(matrix.tile_bytes / 16),
        end_(end),
        from_(reinterpret_cast<const uint4*>(strip_) + (first * tile_pieces_) + lane_index()),
        left_(((end - first) * tile_pieces_) - lane_index()) {}

  // Starts to copy the next step. Past the end there are zeros.
  __device__ __forceinline__ void copy_step(uint4* to) {
    constexpr int kFewest = kStepTiles * code_bytes(L) / 16;
    constexpr int kMost = kFewest + (kStepTiles * 2 * kTile * scale_bytes(L) / 16);
    const int pieces = kStepTiles * tile_pieces_;
    if constexpr (L == Layout::Compact) {
      // A lane takes 32 bytes, and a step has 1,024 at most.
      if (2 * lane_index() < pieces && lane_index() < left_) prefetch(from_ + lane_index());
    } else {
#pragma unroll
      for (int at = 0; at < kMost; at += kLanes) {
        copy_async<Reads::Once>(to + at + lane_index(), from_ + at, at >= left_,
                                at + kLanes <= kFewest || at + lane_index() < pieces);
      }
    }
    from_ += pieces;
    left_ -= pieces;
  }

  // Of a step that has arrived, and that begins at tile `first`.
  [[nodiscard]] __device__ __forceinline__ Fragments read(const uint4* step, int first,
                                                          int own) const {
    Tile<L> tile;
    if constexpr (L == Layout::Compact) {
      const int index = min(first + own, end_ - 1);
      reader_.load({strip_ + (index * tile_pieces_ * 16), index}, tile);
    } else {
      reader_.load({reinterpret_cast<const uint8_t*>(step + (own * tile_pieces_)), 0}, tile);
    }
    Fragments made;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = reader_.halves(tile, 2 * half);
      const uint4 lower = reader_.halves(tile, (2 * half) + 1);
      made.of[half][0] = {upper.x, lower.x, upper.y, lower.y};
      made.of[half][1] = {upper.z, lower.z, upper.w, lower.w};
    }
    return made;
  }

 private:
  const TileReader<L>& reader_;
  const uint8_t* strip_;
  int tile_pieces_, end_;
  const uint4* from_;
  int left_;
};

// Brings rows of activations to some threads, through shared memory. There, piece p of row r lies
// at p ^ (r % 8), so that eight rows' pieces fall in different banks.
template <int Rows, int Threads>
class InputStream {
 public:
  __device__ __forceinline__ InputStream(const MatmulArgs& a, const Work& work, int first, int end)
      : rows_(work.rows), left_(((end - first) * kTilePieces) - (own() % kInputPieces)) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      from_[i] = reinterpret_cast<const uint4*>(a.in.halves + work.input_at(a, row(i))) +
                 (first * kTilePieces) + (own() % kInputPieces);
    }
  }

  // Starts to copy the next step. Past the end there are zeros, which leave every sum as it is.
  __device__ __forceinline__ void copy_step(uint4* to) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_async(to + place(row(i), own() % kInputPieces), from_[i], left_ <= 0, row(i) < rows_);
      from_[i] += kInputPieces;
    }
    left_ -= kInputPieces;
  }

  // The second operands of `mma` for a tile and eight rows.
  [[nodiscard]] __device__ __forceinline__ uint4 read(const uint4* step, int tile,
                                                      int octet) const {
    const int own_row = min((octet * 8) + (lane_index() % 8), rows_ - 1);
    return load_matrices(step + place(own_row, (tile * kTilePieces) + (lane_index() / 8)));
  }

 private:
  static constexpr int kTilePieces = kInputPieces / kStepTiles;
  static constexpr int kCopies = Rows * kInputPieces / Threads;

  __device__ __forceinline__ static int own() { return static_cast<int>(threadIdx.x % Threads); }
  __device__ __forceinline__ static int row(int i) {
    return (i * Threads / kInputPieces) + (own() / kInputPieces);
  }
  __device__ __forceinline__ static int place(int row, int piece) {
    return (row * kInputPieces) + (piece ^ (row & 7));
  }

  const uint4* from_[kCopies];
  int rows_, left_;
};

__device__ __forceinline__ void multiply(const Fragments& weights, uint4 inputs, float (&upper)[4],
                                         float (&lower)[4]) {
  mma(upper, weights.of[0][0], {inputs.x, inputs.y});
  mma(lower, weights.of[1][0], {inputs.x, inputs.y});
  mma(upper, weights.of[0][1], {inputs.z, inputs.w});
  mma(lower, weights.of[1][1], {inputs.z, inputs.w});
}

// The columns of the output that a block of a tiled kernel has.
__device__ __forceinline__ int block_columns(const MatmulArgs& a) { return kThreads >> a.gated; }

__device__ __forceinline__ float* partials_of(const MatmulArgs& a, int row, int y, int slice) {
  return a.partials + (((((size_t{1} * a.blocks * row) + y) * a.slices) + slice) * kThreads);
}

// What follows the sums. The usual two have code without branches, in which rows overlap.
enum class Finish : uint8_t { Plain, Silu, Any };

__device__ __forceinline__ Finish finish_of(const MatmulArgs& a, const Work& work) {
  if (a.addends[work.matrix_index] != nullptr) return Finish::Any;
  if (a.gated == 0) return Finish::Plain;
  const bool is_silu = static_cast<Activation>(a.gating.activation) == Activation::Silu;
  return is_silu && a.addends[1] == nullptr ? Finish::Silu : Finish::Any;
}

// Turns the sums of a few columns into outputs.
template <int Count, Finish kFinish = Finish::Any>
class OutputColumns {
 public:
  using Values = Floats<Count>;

  __device__ __forceinline__ OutputColumns(const MatmulArgs& a, const MatrixView* matrices,
                                           int index, int first)
      : a_(a), out_(a.outs[index]), first_(first) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (!exist() || part > (kFinish == Finish::Plain ? 0 : a.gated)) break;
      const MatrixView& matrix = matrices[part];
      factors_[part] = floats_at<Count>(&factor_of(matrix, first));
      if (matrix.bias != nullptr) biases_[part] = floats_at<Count>(matrix.bias + first);
      addends_[part] = a.addends[index + part];
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool exist() const { return first_ < width_of(out_); }

  // What the results are added to. It is apart from them, so that many can be loaded at once.
  [[nodiscard]] __device__ __forceinline__ Values before(int row) const {
    return a_.add != 0 ? floats_at<Count>(out_.floats + offset_of(out_, row, first_)) : Values{};
  }

  // sums_of(0) gives the sums, and sums_of(1) those of an up projection.
  template <class SumsOf>
  [[nodiscard]] __device__ __forceinline__ Values results(int row, const SumsOf& sums_of) const {
    auto totals = [&](int part) {
      Values v = sums_of(part);
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        v.at[i] = fmaf(v.at[i] * kHalfUnit, factors_[part].at[i], biases_[part].at[i]);
      }
      if (kFinish == Finish::Any && addends_[part] != nullptr)
        v += floats_at<Count>(addends_[part] + offset_of(out_, row, first_));
      return v;
    };
    if (kFinish == Finish::Silu)
      return activate({static_cast<int>(Activation::Silu), 0, 0}, totals(0), totals(1));
    if (kFinish == Finish::Plain || a_.gated == 0) return totals(0);
    return activate(a_.gating, totals(0), totals(1));
  }

  __device__ __forceinline__ void write(int row, const Values& values) const {
    put(out_, row, first_, values);
  }

 private:
  const MatmulArgs& a_;
  RowsView out_;
  int first_;
  Values factors_[2] = {}, biases_[2] = {};
  const float* addends_[2] = {};
};

}  // namespace bellpull::cuda
