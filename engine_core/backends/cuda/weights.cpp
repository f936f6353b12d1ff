#include "backends/cuda/weights.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cuda/repack.h"

namespace bellpull::cuda {
namespace {

constexpr size_t kPieceBytes = 1U << 20U;  // that a thread repacks and sends at a time

}  // namespace

template <class Write>
void WeightLoader::send(uint8_t* to, size_t bytes, const Write& write) {
  check(cudaSetDevice(device_));
  std::unique_lock lock(mutex_);
  if (idle_.empty()) idle_.emplace_back();
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  lock.unlock();
  if (channel.bytes < bytes) {
    channel.bytes = std::max(std::bit_ceil(bytes), kPieceBytes);
    channel.staging = allocate_pinned(channel.bytes);
  }
  write(channel.staging.get());
  check(cudaMemcpyAsync(to, channel.staging.get(), bytes, cudaMemcpyHostToDevice,
                        channel.stream.get()));
  check(cudaStreamSynchronize(channel.stream.get()));
  lock.lock();
  idle_.push_back(std::move(channel));
}

template <class T>
const T* WeightLoader::keep(const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  uint8_t* to = device_memory_.take(bytes);
  send(to, bytes, [&](uint8_t* staging) { std::memcpy(staging, values.data(), bytes); });
  return reinterpret_cast<const T*>(to);
}

void WeightLoader::load_adapters(DeviceMatrix& matrix, const Linear& linear) {
  std::vector<LowRankView> views(linear.adapters.back()->adapter + 1);
  for (const auto& own : linear.adapters) {
    views[own->adapter] = {keep(own->a), keep(own->b), keep(own->units), own->rank,
                           own->is_int8 ? 1 : 0};
    matrix.most_rank = std::max(matrix.most_rank, own->rank);
  }
  matrix.adapters = keep(views);
  matrix.adapter_count = static_cast<int>(views.size());
}

std::unique_ptr<DeviceMatrix> WeightLoader::load(const Linear& linear) {
  const TensorSource& source = linear.source;
  auto matrix = std::make_unique<DeviceMatrix>();
  MatrixView& view = matrix->view = view_of(source);
  uint8_t* memory = device_memory_.take(strips_of(view) * strip_bytes(view));
  view.data = memory;
  const formats::RowReader reader(source);
  const int piece = static_cast<int>(std::max<size_t>(1, kPieceBytes / strip_bytes(view)));
  thread_pool_.run(ceil_div(strips_of(view), piece), [&](int task, int) {
    const int first = task * piece;
    const int end = std::min(first + piece, strips_of(view));
    send(memory + (first * strip_bytes(view)), (end - first) * strip_bytes(view),
         [&](uint8_t* staging) { repack(source, reader, first, end, staging); });
  });
  if (source.codebook && !source.codebook->grid.empty()) {
    const uint8_t*& grid = grids_[source.codebook];
    if (grid == nullptr) grid = keep(source.codebook->grid);
    view.grid = reinterpret_cast<const uint32_t*>(grid);
  }
  if (linear.bias) view.bias = keep(*linear.bias);
  if (!linear.adapters.empty()) load_adapters(*matrix, linear);
  return matrix;
}

}  // namespace bellpull::cuda
