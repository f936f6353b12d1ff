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
uint32_t subtract_halves(uint32_t a, uint32_t b);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);
void mma(float (&sums)[4], uint4 a, uint2 b, int line = __builtin_LINE());
inline uint4 load_once(const uint4* from) { return *from; }
inline uint2 load_once(const uint2* from) { return *from; }

}  // namespace bellpull::cuda
