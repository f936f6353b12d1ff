// Takes the place of the back end's file of this name, which has all of its PTX.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace shim {

struct Kernel {
  void (*call)(const Kernel& kernel, const void* arguments);
  void (*function)();
  size_t argument_bytes;
};
const void* add_kernel(const Kernel& kernel);

void copy_async(uint4* to, const uint4* from);  // or zeros
void warpgroup_mma(float (*sums)[4], int octets, uint4 a, const uint4* b);
void wait_for_warpgroup_mmas(int pending);

}  // namespace shim

namespace bellpull::cuda {

template <class Args>
const void* address_of(void (*kernel)(Args)) {
  auto call = [](const shim::Kernel& self, const void* arguments) {
    reinterpret_cast<void (*)(Args)>(self.function)(*static_cast<const Args*>(arguments));
  };
  return shim::add_kernel({call, reinterpret_cast<void (*)()>(kernel), sizeof(Args)});
}

uint16_t round_to_half(float value);
float from_half(uint16_t bits);
inline uint32_t twice(uint32_t pair, int index) {
  return ((pair >> (16 * index)) & 0xFFFFU) * 0x10001U;
}
inline uint32_t keep_and_set(uint32_t bits, uint32_t kept, uint32_t set) {
  return (bits & kept) | set;
}
uint32_t subtract_halves(uint32_t a, uint32_t b);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);
void mma(float (&sums)[4], uint4 a, uint2 b, int line = __builtin_LINE());
inline float reciprocal(float value) { return 1 / value; }
uint32_t round_to_halves(float low, float high);
inline float two_to_the(float power) { return power < -126 ? 0 : exp2f(power); }

inline void prefetch(const void* from) {
  static_cast<void>(*static_cast<const volatile char*>(from));
}
uint32_t transposed(uint32_t pair, int line = __builtin_LINE());

inline void let_next_start() {}
void wait_for_previous();

uint4* dynamic_shared(size_t bytes);
inline void block_barrier(int line = __builtin_LINE()) { __syncthreads(line); }
enum class Reads : uint8_t { Once, Often };
inline uint4 load_once(const uint4* from) { return *from; }
template <Reads = Reads::Often>
void copy_async(uint4* to, const uint4* from, bool is_zero, bool is_wanted = true) {
  if (is_wanted) shim::copy_async(to, is_zero ? nullptr : from);
}
void commit_copies();
void wait_for_copies(int pending);
uint4 load_matrices(const uint4* row, int line = __builtin_LINE());

inline constexpr bool kMayHaveWarpgroups = true;
bool has_warpgroups();
inline void publish_to_warpgroups() {}
inline void begin_warpgroup_mmas() {}
void commit_warpgroup_mmas();
template <int Pending>
void wait_for_warpgroup_mmas() {
  shim::wait_for_warpgroup_mmas(Pending);
}
inline void pin(auto& /*value*/) {}
template <int Octets>
void warpgroup_mma(float (&sums)[Octets][4], uint4 a, const uint4* b) {
  shim::warpgroup_mma(sums, Octets, a, b);
}

}  // namespace bellpull::cuda
