#include "backends/cuda/weights.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cuda/repack.h"

namespace bellpull::cuda {
namespace {

constexpr size_t kPieceBytes = 1U << 20U;  // that a thread repacks and sends at a time

size_t all_strip_bytes(const MatrixView& view) { return strips_of(view) * strip_bytes(view); }
size_t bias_bytes(const Linear& linear) {
  return linear.bias ? linear.bias->size() * sizeof(float) : 0;
}

}  // namespace

size_t WeightLoader::bytes_of(const Linear& linear) {
  return all_strip_bytes(view_of(linear.source)) + bias_bytes(linear);
}

std::unique_ptr<DeviceMatrix> WeightLoader::make_slot(size_t bytes) {
  return std::make_unique<DeviceMatrix>(device_memory_.take(bytes));
}

std::unique_ptr<DeviceMatrix> WeightLoader::load(const Linear& linear) {
  std::unique_ptr<DeviceMatrix> matrix = make_slot(bytes_of(linear));
  fill(*matrix, linear, thread_pool_);
  if (!linear.adapters.empty()) load_adapters(*matrix, linear);
  return matrix;
}

template <class Write>
void WeightLoader::send(uint8_t* to, size_t bytes, size_t staged, const Write& write) {
  check(cudaSetDevice(device_));
  std::unique_lock lock(mutex_);
  if (idle_.empty()) idle_.emplace_back();
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  lock.unlock();
  if (channel.bytes < staged) {
    channel.bytes = std::max(std::bit_ceil(staged), kPieceBytes);
    channel.staging = allocate_pinned(channel.bytes);
  }
  const uint8_t* from = write(channel.staging.get());
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, channel.stream.get()));
  check(cudaStreamSynchronize(channel.stream.get()));
  lock.lock();
  idle_.push_back(std::move(channel));
}

template <class T>
const T* WeightLoader::keep(const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  uint8_t* to = device_memory_.take(bytes);
  send(to, bytes, bytes, [&](uint8_t* staging) {
    std::memcpy(staging, values.data(), bytes);
    return staging;
  });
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

void WeightLoader::fill(DeviceMatrix& slot, const Linear& linear, ThreadPool& thread_pool) {
  const TensorSource& source = linear.source;
  MatrixView& view = slot.view = view_of(source);
  uint8_t* bias = slot.memory + all_strip_bytes(view);
  view.data = slot.memory;
  view.bias = linear.bias ? reinterpret_cast<const float*>(bias) : nullptr;
  if (const auto kept = in_host_.find({source.offset, source.file.get()}); kept != in_host_.end()) {
    send(slot.memory, bytes_of(linear), 0, [&](uint8_t*) { return kept->second; });
    return;
  }
  const formats::RowReader reader(source);
  const int piece = static_cast<int>(std::max<size_t>(1, kPieceBytes / strip_bytes(view)));
  thread_pool.run(ceil_div(strips_of(view), piece), [&](int task, int) {
    const int first = task * piece;
    const int end = std::min(first + piece, strips_of(view));
    const size_t bytes = (end - first) * strip_bytes(view);
    send(slot.memory + (first * strip_bytes(view)), bytes, bytes, [&](uint8_t* staging) {
      repack(source, reader, first, end, staging);
      return staging;
    });
  });
  if (!linear.bias) return;
  const size_t bytes = bias_bytes(linear);
  send(bias, bytes, bytes, [&](uint8_t* staging) {
    std::memcpy(staging, linear.bias->data(), bytes);
    return staging;
  });
}

void WeightLoader::keep_in_host(std::span<const ExpertSpec> experts) {
  std::vector<std::pair<const Linear*, uint8_t*>> tasks;
  for (const ExpertSpec& expert : experts) {
    for (const Linear& part : expert) {
      tasks.emplace_back(&part, host_memory_.take(bytes_of(part)));
      in_host_[{part.source.offset, part.source.file.get()}] = tasks.back().second;
    }
  }
  thread_pool_.run(static_cast<int>(tasks.size()), [&](int task, int) {
    const auto [linear, to] = tasks[task];
    const MatrixView view = view_of(linear->source);
    repack(linear->source, formats::RowReader(linear->source), 0, strips_of(view), to);
    if (!linear->bias) return;
    std::memcpy(to + all_strip_bytes(view), linear->bias->data(), bias_bytes(*linear));
  });
}

}  // namespace bellpull::cuda
