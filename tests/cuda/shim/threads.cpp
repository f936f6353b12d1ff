// A kernel's threads, as fibers. Blocks, warps and lanes run in an order drawn from the seed, and
// each runs as far ahead of the others as its barriers and warp instructions let it.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csetjmp>
#include <numeric>

#include "shim.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// The linker's names for the ends of the section that `__shared__` puts variables in.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_shared_memory[],
    __stop_shared_memory[];

namespace shim {

std::span<char> stacks;
int running_device = 0;
uint32_t running_chain = 0;

namespace {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = (32U << 10U) + 320;  // not a power of two, for the cache's sake

enum class Stop : uint8_t { Start, Shuffle, Mma, Barrier, Exit };

struct Thread {
  jmp_buf start, resume;
  Stop stop;
  int line;
  bool is_early;
};

// The operands and results of the running warp's instruction, by lane.
struct Exchange {
  uint64_t given[kLanes], taken[kLanes];
  int source[kLanes];
  uint4 a[kLanes];
  uint2 b[kLanes];
  float (*sums[kLanes])[4];
  int octets;
  const uint4* shared_b;  // or null, with `b` in registers
};

Thread threads[kMostThreads];
Exchange exchange;
jmp_buf scheduler;
Kernel kernel;
alignas(16) std::byte arguments[4096];
const char* trapped = nullptr;
std::array<unsigned, kLanes> lane_order;
unsigned first_thread = 0;  // of the running warp
unsigned next_lane = 0;

[[noreturn]] void resume_next_lane() {
  if (next_lane == kLanes) _longjmp(scheduler, 1);
  threadIdx.x = first_thread + lane_order[next_lane++];
  Thread& thread = threads[threadIdx.x];
  _longjmp(thread.stop == Stop::Start ? thread.start : thread.resume, 1);
}

void stop_at(Stop stop, int line) {
  Thread& thread = threads[threadIdx.x];
  thread.stop = stop;
  thread.line = line;
  if (_setjmp(thread.resume) == 0) resume_next_lane();
}

void live() {
  if (_setjmp(threads[threadIdx.x].start) == 0) _longjmp(scheduler, 1);
  kernel.call(kernel, arguments);
  // The kernel after this one waits for this one alone.
  if (is_early()) trap("a kernel ended without waiting for the previous one");
  require_nothing_pending();
  stop_at(Stop::Exit, 0);
}

// swapcontext makes a system call, so it only serves to get onto each stack once.
void make_thread(unsigned index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {&stacks[index * kStackBytes], 0, kStackBytes};
  makecontext(&context, live, 0);
  threadIdx.x = index;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void make_threads() {
  constexpr size_t kBytes = kMostThreads * kStackBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "no memory for stacks");
  stacks = {static_cast<char*>(memory), kBytes};
  for (unsigned index = 0; index < kMostThreads; ++index) make_thread(index);
  std::iota(lane_order.begin(), lane_order.end(), 0);
}

float half_of(uint32_t pair, int index) {
  return bellpull::cuda::from_half(static_cast<uint16_t>(pair >> (16 * index)));
}

using Octet = float __attribute__((vector_size(32)));

// As in "Matrix Fragments for mma.m16n8k16 with floating point type" of the PTX manual.
void read_b(Octet (&b)[16]) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto pairs = std::bit_cast<std::array<uint32_t, 2>>(exchange.b[lane]);
    for (int i = 0; i < 4; ++i) {
      b[(lane % 4 * 2) + (i & 1) + (i >= 2 ? 8 : 0)][lane >> 2] = half_of(pairs[i / 2], i % 2);
    }
  }
}

// The 128-byte swizzle works on the bits of the address.
void read_b(int octet, Octet (&b)[16]) {
  for (int piece = 0; piece < 16; ++piece) {
    const int column = piece / 2;
    const auto at =
        reinterpret_cast<uintptr_t>(exchange.shared_b + (octet * 64) + (column * 8) + (piece % 2));
    const auto* pairs = reinterpret_cast<const uint32_t*>(at ^ ((at >> 3U) & 0x70U));
    for (int i = 0; i < 8; ++i) b[(piece % 2 * 8) + i][column] = half_of(pairs[i / 2], i % 2);
  }
}

void multiply_fragments() {
  float a[16][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto pairs = std::bit_cast<std::array<uint32_t, 4>>(exchange.a[lane]);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = (lane >> 2) + (i < 2 || (4 <= i && i < 6) ? 0 : 8);
      a[row][(lane % 4 * 2) + (i & 1) + (i >= 4 ? 8 : 0)] = half_of(pairs[i / 2], i % 2);
    }
  }
  for (int octet = 0; octet < exchange.octets; ++octet) {
    Octet b[16];
    exchange.shared_b == nullptr ? read_b(b) : read_b(octet, b);
    Octet products[16] = {};
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; ++row) products[row] += a[row][k] * b[k];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        exchange.sums[lane][octet][i] +=
            products[(lane >> 2) + (i >= 2 ? 8 : 0)][(lane % 4 * 2) + (i & 1)];
      }
    }
  }
}

void run_lanes() {
  next_lane = 0;
  if (_setjmp(scheduler) == 0) resume_next_lane();
}

void require_together(const Thread* first, unsigned count, const char* fault) {
  for (const Thread& thread : std::span(first, count)) {
    if (thread.stop != first->stop || thread.line != first->line) {
      throw Refusal{fault + (", at line " + std::to_string(std::max(thread.line, first->line)))};
    }
  }
}

void run_warp(unsigned warp) {
  first_thread = warp * kLanes;
  std::shuffle(lane_order.begin(), lane_order.end(), machine().random);
  for (;;) {
    run_lanes();
    if (trapped != nullptr) throw Refusal{trapped};
    require_together(&threads[first_thread], kLanes, "a warp's lanes have parted");
    const Stop stop = threads[first_thread].stop;
    if (stop == Stop::Barrier || stop == Stop::Exit) return;
    if (stop == Stop::Mma) {
      multiply_fragments();
      continue;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      exchange.taken[lane] = exchange.given[exchange.source[lane]];
    }
  }
}

void run_block(const Launch& launch) {
  clear_dynamic_shared(launch.shared_bytes);
  std::fill(__start_shared_memory, __stop_shared_memory, static_cast<char>(0xFF));
  for (Thread& thread : std::span(threads, blockDim.x)) {
    thread.stop = Stop::Start;
    thread.is_early = launch.overlaps;
  }
  std::vector<unsigned> warps(blockDim.x / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (threads[0].stop != Stop::Exit) {
    std::shuffle(warps.begin(), warps.end(), machine().random);
    for (const unsigned warp : warps) run_warp(warp);
    require_together(threads, blockDim.x, "not all of a block's threads reached a barrier");
  }
}

}  // namespace

void run(const Launch& launch, int device) {
  if (stacks.empty()) make_threads();
  kernel = *launch.kernel;
  std::copy(launch.arguments.begin(), launch.arguments.end(), arguments);
  running_device = device;
  if (!launch.overlaps) ++running_chain;
  trapped = nullptr;
  gridDim = launch.grid;
  blockDim = {launch.threads};
  std::vector<unsigned> blocks(size_t{gridDim.x} * gridDim.y * gridDim.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), machine().random);
  for (const unsigned block : blocks) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    run_block(launch);
  }
}

bool is_early() { return threads[threadIdx.x].is_early; }

void multiply(float (*sums)[4], int octets, uint4 a, uint2 b, const uint4* shared_b, int line) {
  const unsigned lane = threadIdx.x % kLanes;
  exchange.a[lane] = a;
  exchange.b[lane] = b;
  exchange.sums[lane] = sums;
  exchange.octets = octets;
  exchange.shared_b = shared_b;
  stop_at(Stop::Mma, line);
}

void trap(const char* why) {
  trapped = why;
  _longjmp(scheduler, 1);
}

uint64_t shuffle(unsigned mask, uint64_t value, int lane, int line) {
  if (mask != ~0U || lane < 0 || lane >= kLanes) trap("a shuffle is not over one whole warp");
  const unsigned own = threadIdx.x % kLanes;
  exchange.given[own] = value;
  exchange.source[own] = lane;
  stop_at(Stop::Shuffle, line);
  return exchange.taken[own];
}

}  // namespace shim

void __syncthreads(int line) { shim::stop_at(shim::Stop::Barrier, line); }

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  // PTX gives these bits a meaning that the CUDA manual does not.
  if ((selector & 0x8888U) != 0) shim::trap("a byte selector is over 7");
  const uint64_t bytes = (uint64_t{high} << 32U) | low;
  unsigned result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    result |= ((bytes >> (8 * ((selector >> (4 * i)) & 7U))) & 0xFFU) << (8 * i);
  }
  return result;
}

namespace bellpull::cuda {

uint16_t round_to_half(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

float from_half(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  auto one = [&](int i) -> uint32_t {
    return round_to_half((shim::half_of(a, i) * shim::half_of(b, i)) + shim::half_of(c, i));
  };
  return one(0) | (one(1) << 16U);
}

uint32_t subtract_halves(uint32_t a, uint32_t b) { return fma_halves(b, 0xBC00BC00U, a); }

uint32_t round_to_halves(float low, float high) {
  return round_to_half(low) | (uint32_t{round_to_half(high)} << 16U);
}

void mma(float (&sums)[4], uint4 a, uint2 b, int line) {
  shim::multiply(&sums, 1, a, b, nullptr, line);
}

uint4 load_matrices(const uint4* row, int line) {
  const unsigned lane = threadIdx.x % shim::kLanes;
  auto of_matrix = [&](unsigned matrix) {
    const auto source = static_cast<int>((8 * matrix) + (lane / 4));
    const uint64_t address = shim::shuffle(~0U, reinterpret_cast<uintptr_t>(row), source, line);
    return reinterpret_cast<const uint32_t*>(address)[lane % 4];
  };
  return {of_matrix(0), of_matrix(1), of_matrix(2), of_matrix(3)};
}

uint32_t transposed(uint32_t pair, int line) {
  const unsigned lane = threadIdx.x % shim::kLanes;
  auto of_column = [&](unsigned column) {
    const uint64_t other =
        shim::shuffle(~0U, pair, static_cast<int>((4 * column) + (lane / 8)), line);
    return static_cast<uint32_t>(other >> (lane / 4 % 2 * 16)) & 0xFFFFU;
  };
  return of_column(lane % 4 * 2) | (of_column((lane % 4 * 2) + 1) << 16U);
}

void wait_for_previous() { shim::threads[threadIdx.x].is_early = false; }

}  // namespace bellpull::cuda
