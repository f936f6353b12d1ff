#include "backends/cpu/cached_router.h"

#include "runtime/expert_files.h"

namespace bellpull::cpu {
namespace {

constexpr size_t kAlignment = 128;  // of a GPU's cache lines

// Any slot must take any expert, and layers may differ in type.
std::array<size_t, kMlpParts> largest_parts(std::span<const MoESpec> layers) {
  std::array<size_t, kMlpParts> bytes{};
  for (const MoESpec& layer : layers) {
    for (const ExpertSpec& expert : layer.experts) {
      for (size_t part = 0; part < kMlpParts; ++part)
        bytes[part] = std::max(bytes[part], TiledMatrix::bytes_of(expert[part].source));
    }
  }
  for (size_t& part : bytes) part = round_up(part, kAlignment);
  return bytes;
}

class RouterBeside final : public HostCachedRouter {
 public:
  RouterBeside(StripDevice& device, const Kernels& kernels, std::unique_ptr<ThreadPool> threads,
               std::span<const MoESpec> layers, const ExpertFiles& files, int slots)
      : HostCachedRouter(*threads, kernels, layers, files, slots, &device),
        threads_(std::move(threads)) {}

 private:
  std::unique_ptr<ThreadPool> threads_;
};

}  // namespace

HostCachedRouter::HostCachedRouter(ThreadPool& thread_pool, const Kernels& kernels,
                                   std::span<const MoESpec> layers, const ExpertFiles& files,
                                   int slots, StripDevice* device)
    : HostRouter(thread_pool, layers),
      thread_pool_(thread_pool),
      matmul_(kernels, thread_pool, device),
      files_(files),
      device_(device) {
  const std::array<size_t, kMlpParts> parts = largest_parts(layers);
  const size_t bytes = slots * std::accumulate(parts.begin(), parts.end(), size_t{0});
  uint8_t* next = device == nullptr ? memory_.emplace(bytes).data() : device->allocate(bytes);
  for (int slot = 0; slot < slots; ++slot) {
    for (const size_t part : parts) {
      slots_.emplace_back(next, device != nullptr);
      next += part;
    }
  }
  if (device != nullptr) upload_grids();
}

void HostCachedRouter::upload_grids() {
  for (const MoESpec& layer : layers()) {
    for (const ExpertSpec& expert : layer.experts) {
      for (const Linear& part : expert) {
        const Codebook* book = part.source.codebook.get();
        if (book == nullptr || book->grid.empty() || device_grids_.contains(book)) continue;
        uint8_t* staged = device_->staging(book->grid.size());
        uint8_t* grid = device_->allocate(book->grid.size());
        std::ranges::copy(book->grid, staged);
        device_->copy(staged, grid, book->grid.size());
        device_grids_[book] = reinterpret_cast<const uint32_t*>(grid);
      }
    }
  }
}

const Linear& HostCachedRouter::linear_of(std::span<const CacheEntry> entries,
                                          size_t matrix) const {
  return routed().experts[entries[matrix / kMlpParts].expert][matrix % kMlpParts];
}

void HostCachedRouter::make_packers(std::span<const CacheEntry> entries) {
  packers_.clear();
  packers_.resize(entries.size() * kMlpParts);
  std::vector<size_t> unmapped;  // their readers may read and transpose the whole matrix
  for (size_t matrix = 0; matrix < packers_.size(); ++matrix) {
    const TensorSource& source = linear_of(entries, matrix).source;
    if (const uint8_t* mapped = files_.mapped(source)) {
      packers_[matrix] = std::make_unique<StripPacker>(source, mapped);
    } else {
      unmapped.push_back(matrix);
    }
  }
  thread_pool_.run(static_cast<int>(unmapped.size()), [&](int task, int) {
    packers_[unmapped[task]] =
        std::make_unique<StripPacker>(linear_of(entries, unmapped[task]).source);
  });
}

std::vector<size_t> HostCachedRouter::fill(std::span<const CacheEntry> entries) {
  if (entries.empty()) return {};
  make_packers(entries);
  std::vector<size_t> bytes(entries.size());
  std::vector<TiledMatrix*> matrices;
  std::vector<size_t> offsets{0};  // in the device's staging memory
  for (size_t matrix = 0; matrix < packers_.size(); ++matrix) {
    const Linear& linear = linear_of(entries, matrix);
    TiledMatrix& slot =
        slots_[(entries[matrix / kMlpParts].slot * kMlpParts) + (matrix % kMlpParts)];
    slot.describe(linear);
    matrices.push_back(&slot);
    offsets.push_back(offsets.back() + (slot.strips() * slot.strip_bytes()));
    bytes[matrix / kMlpParts] += slot.strips() * slot.strip_bytes();
    if (const auto grid = device_grids_.find(linear.source.codebook.get());
        grid != device_grids_.end())
      packers_[matrix]->set_grid(grid->second);
  }
  uint8_t* staged = device_ == nullptr ? nullptr : device_->staging(offsets.back());
  const int most_strips = std::max(matrices[kUp]->strips(), matrices[kDown]->strips());
  thread_pool_.run(static_cast<int>(matrices.size()) * most_strips, [&](int task, int) {
    const int matrix = task / most_strips;
    const int strip = task % most_strips;
    const TiledMatrix& slot = *matrices[matrix];
    if (strip >= slot.strips()) return;
    uint8_t* start = staged == nullptr ? slot.strip(0) : staged + offsets[matrix];
    packers_[matrix]->pack(matmul_.kernels(), strip, start + (strip * slot.strip_bytes()));
  });
  for (size_t at = 0; at < matrices.size() && staged != nullptr; ++at)
    device_->copy(staged + offsets[at], matrices[at]->strip(0), offsets[at + 1] - offsets[at]);
  return bytes;
}

void HostCachedRouter::run_experts(std::span<const CacheEntry> entries) {
  std::vector<CacheEntry> outside;
  std::vector<PlacedExpert> placed;
  for (const CacheEntry& entry : entries) {
    if (entry.slot == kNoSlot) {
      outside.push_back(entry);
    } else {
      auto part = [&](size_t index) { return &slots_[(entry.slot * kMlpParts) + index]; };
      placed.push_back({entry.expert, part(kGate), part(kUp), part(kDown)});
    }
  }
  make_packers(outside);
  std::deque<TiledMatrix> in_place;
  for (size_t at = 0; at < outside.size(); ++at) {
    auto part = [&](size_t index) {
      const size_t matrix = (at * kMlpParts) + index;
      return &in_place.emplace_back(linear_of(outside, matrix), *packers_[matrix]);
    };
    placed.push_back({outside[at].expert, part(kGate), part(kUp), part(kDown)});
  }
  run_placed(matmul_, placed);
}

std::unique_ptr<CachedRouter> make_router_beside(StripDevice& device, const Kernels& kernels,
                                                 int threads, std::span<const MoESpec> layers,
                                                 const ExpertFiles& files, int slots) {
  return std::make_unique<RouterBeside>(device, kernels, std::make_unique<ThreadPool>(threads),
                                        layers, files, slots);
}

}  // namespace bellpull::cpu
