#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <stdexcept>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels.h"

namespace bellpull::cpu {
namespace {

std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#ifdef __x86_64__
  // F16C is older than AVX2 on every processor, and not every compiler can ask for it here.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni) usable.emplace_back("avx512", &kAvx512Kernels);
  if (avx512) usable.emplace_back("avx512bw", &kAvx512BwKernels);
  if (avx2) usable.emplace_back("avx2", &kAvx2Kernels);
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) usable.emplace_back("neon", &kNeonKernels);
#endif
  usable.emplace_back("portable", &kPortableKernels);
  return usable;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable_kernels()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : usable_kernels()) {
    if (name == instruction_set) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + instruction_set + " kernels");
}

}  // namespace bellpull::cpu
