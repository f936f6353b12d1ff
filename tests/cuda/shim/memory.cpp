// Device and pinned memory, and a check of every access that the back end's code makes.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "shim.h"

// The linker's names for the two ends of this library.
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];

namespace shim {
namespace {

constexpr size_t kSpace = size_t{64} << 30U;
constexpr size_t kGranule = 256;  // cudaMalloc's alignment
constexpr int kPoison = 0xFF;     // NaN as a float or a half, and -1 as an index

struct Granule {
  uint16_t bytes : 12;
  uint16_t device : 4;
  uint32_t chain;  // of the last kernel that wrote to it
};

struct Allocation {
  size_t bytes;
  int device;
  int machine = 0;  // the configuration whose memory it counts against
};

void* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) std::abort();
  return start;
}

// No address is used twice, so a stale pointer never finds live memory.
char* const space = static_cast<char*>(reserve(kSpace));
auto* const granules = static_cast<Granule*>(reserve(kSpace / kGranule * sizeof(Granule)));
size_t space_used = kGranule;
auto& allocations = *new std::map<const void*, Allocation>;

void mark(size_t offset, size_t bytes, int device, bool is_live) {
  for (size_t at = 0; at < bytes; at += kGranule) {
    Granule& granule = granules[(offset + at) / kGranule];
    granule.bytes = is_live ? std::min(kGranule, bytes - at) : 0;
    granule.device = device;
  }
}

Allocation release(void* memory, bool is_pinned) {
  const auto found = allocations.find(memory);
  require(found != allocations.end() && (found->second.device == kPinned) == is_pinned,
          "freeing what was not allocated");
  return allocations.extract(found).mapped();
}

bool within(uintptr_t address, const void* start, size_t bytes) {
  return address - reinterpret_cast<uintptr_t>(start) < bytes;
}

void check(uintptr_t address, size_t bytes, bool is_store) {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  const bool is_kernel = within(frame, stacks.data(), stacks.size());
  if (!within(address, space, kSpace)) {
    if (is_kernel && !within(address, stacks.data(), stacks.size()) &&
        !within(address, __ehdr_start, _end - __ehdr_start)) {
      trap("a kernel touched host memory");
    }
    return;
  }
  if (!is_kernel) {
    std::fputs("the host touched device memory\n", stderr);
    std::abort();
  }
  const size_t last = address + bytes - 1 - reinterpret_cast<uintptr_t>(space);
  Granule& granule = granules[last / kGranule];
  if (last % kGranule >= granule.bytes) trap("an illegal memory access was encountered");
  if (granule.device != running_device) trap("a kernel touched another device's memory");
  if ((is_store || granule.chain == running_chain) && is_early()) {
    trap("a kernel did not wait for the previous one");
  }
  if (is_store) granule.chain = running_chain;
}

}  // namespace

void check_load(const void* from, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  if (address % 16 != 0) trap("misaligned address");
  check(address, bytes, false);
}

bool holds(int device, const void* start, size_t bytes) {
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return false;
  --found;
  const size_t offset = static_cast<const char*>(start) - static_cast<const char*>(found->first);
  return found->second.device == device && offset + bytes <= found->second.bytes;
}

}  // namespace shim

using namespace shim;

// Under -fsanitize=kernel-address the compiler calls these before each load and store.
#define CHECK_ACCESSES_OF(bytes)                                    \
  extern "C" void __asan_load##bytes##_noabort(uintptr_t address) { \
    check(address, bytes, false);                                   \
  }                                                                 \
  extern "C" void __asan_store##bytes##_noabort(uintptr_t address) { check(address, bytes, true); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
extern "C" void __asan_loadN_noabort(uintptr_t address, size_t bytes) {
  check(address, bytes, false);
}
extern "C" void __asan_storeN_noabort(uintptr_t address, size_t bytes) {
  check(address, bytes, true);
}
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char* /*module*/) {}
extern "C" void __asan_after_dynamic_init() {}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return call([&] {
    const int index = current_device();
    Device& device = machine().devices[index];
    require(bytes > 0, "an empty allocation");
    if (device.used_bytes + bytes > device.total_bytes || space_used + bytes > kSpace / 2) {
      throw Refusal{"out of memory", cudaErrorMemoryAllocation};
    }
    device.used_bytes += bytes;
    *memory = std::memset(space + space_used, kPoison, bytes);
    mark(space_used, bytes, index, true);
    allocations[*memory] = {bytes, index, machine().configurations};
    space_used += ((bytes / kGranule) + 16) * kGranule;
  });
}

// Unlike CUDA's, it does not wait for the device first.
cudaError_t cudaFree(void* memory) {
  return call([&] {
    const auto [bytes, device, made_on] = release(memory, false);
    if (made_on == machine().configurations) machine().devices[device].used_bytes -= bytes;
    const size_t offset = static_cast<char*>(memory) - space;
    mark(offset, bytes, device, false);
    constexpr size_t kPage = 1U << 16U;
    const size_t first = (offset + kPage - 1) / kPage * kPage;
    const size_t end = (offset + bytes) / kPage * kPage;
    if (first < end) madvise(space + first, end - first, MADV_DONTNEED);
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  return call([&] {
    current_device();
    require(bytes > 0 && flags == cudaHostAllocPortable, "pinned memory must be portable");
    *memory = std::memset(reserve(bytes), kPoison, bytes);
    allocations[*memory] = {bytes, kPinned};
    machine().counts.pinned_bytes += static_cast<long>(bytes);
  });
}

cudaError_t cudaFreeHost(void* memory) {
  return call([&] { munmap(memory, release(memory, true).bytes); });
}
