// All the PTX that the kernels use. The tests' shim has a file that takes this one's place.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace bellpull::cuda {

template <class Args>
const void* address_of(void (*kernel)(Args)) {
  return reinterpret_cast<const void*>(kernel);
}

__device__ __forceinline__ uint16_t round_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Repeats one of the two halves in `pair`. Written so, it costs the operation that takes it
// nothing.
__device__ __forceinline__ uint32_t twice(uint32_t pair, int index) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(index == 0 ? halves[0] : halves[1]));
  return pair;
}

// (bits & kept) | set, as one instruction.
__device__ __forceinline__ uint32_t keep_and_set(uint32_t bits, uint32_t kept, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(kept), "r"(set));
  return bits;
}

// These work on two halves at once.
__device__ __forceinline__ uint32_t subtract_halves(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

__device__ __forceinline__ uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sums (16 by 8) += a (16 by 16) * b (16 by 8), by a whole warp. Lane 4g + t has these pairs:
//
//   a.x: row g,     columns 2t, 2t + 1      a.z: row g,     columns 2t + 8, 2t + 9
//   a.y: row g + 8, columns 2t, 2t + 1      a.w: row g + 8, columns 2t + 8, 2t + 9
//   b.x: column g,  rows 2t, 2t + 1         b.y: column g,  rows 2t + 8, 2t + 9
//   sums[0, 1]: row g, columns 2t, 2t + 1   sums[2, 3]: row g + 8, columns 2t, 2t + 1
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  // Turing takes eight columns at a time.
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n\t"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#endif
}

__device__ __forceinline__ uint32_t round_to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return round_to_half(low) | (uint32_t{round_to_half(high)} << 16U);
#endif
}

__device__ __forceinline__ float two_to_the(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

__device__ __forceinline__ float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Into the L1 cache.
__device__ __forceinline__ void prefetch(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

// --- Overlapping kernels, from Hopper on. Until it has waited, a kernel may write nothing, and
// read only what no kernel of its window writes.

// The next kernel starts when every block of this one has called this, or has ended.
__device__ __forceinline__ void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// --- Shared memory

// What the launch asked for, which is at least so many bytes.
__device__ __forceinline__ uint4* dynamic_shared(size_t /*bytes*/) {
  extern __shared__ __align__(1024) uint4 dynamic_pieces[];
  return dynamic_pieces;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Unlike __syncthreads, it may be reached on different paths by different warps.
__device__ __forceinline__ void block_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

// How often the grid reads some memory. What passes through the L2 cache once should not push out
// the kernels' code and activations, which would then wait behind it in the memory's queue.
enum class Reads : uint8_t { Once, Often };

__device__ __forceinline__ uint4 load_once(const uint4* from) { return __ldcs(from); }

// If `is_wanted`, starts a copy into shared memory, or one of zeros, which reads nothing. The
// condition is here because the compiler would make a branch of it. Turing copies at once.
template <Reads kReads = Reads::Often>
__device__ __forceinline__ void copy_async(uint4* to, const uint4* from, bool is_zero,
                                           bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  if constexpr (kReads == Reads::Once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "{ .reg .pred zero, wanted; setp.ne.s32 zero, %2, 0; setp.ne.s32 wanted, %3, 0;\n\t"
      "@wanted cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zero, %4; }"
      :
      : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(int{is_zero}),
        "r"(int{is_wanted}), "l"(policy)
      : "memory");
#else
  // No kernel writes weights, and saying so lets several of their loads be made at once.
  uint4 piece{};
  if (is_wanted && !is_zero) piece = kReads == Reads::Once ? __ldg(from) : *from;
  if (is_wanted) *to = piece;
#endif
}

// The thread's copies since the last call become a group.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for the thread's groups, but for so many of the newest, 7 at most. The instruction takes a
// constant, and branches would cost more than these do.
template <int Most = 7>
__device__ __forceinline__ void wait_for_copies([[maybe_unused]] int pending) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .pred p; setp.le.s32 p, %0, %1; @p cp.async.wait_group %1; }" ::"r"(pending),
               "n"(Most)
               : "memory");
  if constexpr (Most > 0) wait_for_copies<Most - 1>(pending);
#endif
}

// Four matrices of 8 by 8 halves. Lane 8m + r names row r of matrix m, and lane 4g + t gets columns
// 2t and 2t + 1 of row g of each.
__device__ __forceinline__ uint4 load_matrices(const uint4* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row))
               : "memory");
  return v;
}

// A matrix of 8 by 8 halves, of which a lane has what `load_matrices` would give it.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// --- Hopper's tensor cores reach their full rate only when four warps drive them together.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define BELLPULL_ON_HOPPER(...) __VA_ARGS__
inline constexpr bool kMayHaveWarpgroups = true;
#else
#define BELLPULL_ON_HOPPER(...)
inline constexpr bool kMayHaveWarpgroups = false;
#endif

// Only the shim has to ask at run time.
__device__ constexpr bool has_warpgroups() { return kMayHaveWarpgroups; }

// Between a thread's writes to shared memory and the barrier after which `warpgroup_mma` reads
// them.
__device__ __forceinline__ void publish_to_warpgroups() {
  BELLPULL_ON_HOPPER(asm volatile("fence.proxy.async.shared::cta;" :: : "memory"));
}

__device__ __forceinline__ void begin_warpgroup_mmas() {
  BELLPULL_ON_HOPPER(asm volatile("wgmma.fence.sync.aligned;" :: : "memory"));
}

__device__ __forceinline__ void commit_warpgroup_mmas() {
  BELLPULL_ON_HOPPER(asm volatile("wgmma.commit_group.sync.aligned;" :: : "memory"));
}

template <int Pending>
__device__ __forceinline__ void wait_for_warpgroup_mmas() {
  BELLPULL_ON_HOPPER(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"));
}

// Keeps the compiler from moving a use of the value across the calls above.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint4& v) {
  asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory");
}

#define BELLPULL_OCTET(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define BELLPULL_OCTETS(n) \
  BELLPULL_OCTET(n), BELLPULL_OCTET(n + 1), BELLPULL_OCTET(n + 2), BELLPULL_OCTET(n + 3)
#define BELLPULL_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define BELLPULL_FIRST_32 \
  BELLPULL_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BELLPULL_FIRST_64                                                            \
  BELLPULL_FIRST_32                                                                  \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BELLPULL_WGMMA(shape, operands, ...)                                                     \
  BELLPULL_ON_HOPPER(asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands \
                                  ", 1, 1, 1, 0;" : __VA_ARGS__ : "r"(a.x),                      \
                                  "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor)))

// Starts an `mma` for each octet of columns, with the same bits. Each of four warps has its own
// `a`. `b` points into the first of those columns, each of which has 128 bytes of shared memory.
// There, the 16-byte piece p of column c lies at p ^ (c % 8), and every eighth column is aligned to
// 1,024.
template <int Octets>
__device__ __forceinline__ void warpgroup_mma([[maybe_unused]] float (&sums)[Octets][4],
                                              [[maybe_unused]] uint4 a, const uint4* b) {
  constexpr uint64_t kLayout = (1ULL << 16U) | ((1024ULL / 16) << 32U) | (1ULL << 62U);
  [[maybe_unused]] const uint64_t descriptor = kLayout | ((shared_address(b) & 0x3FFFFU) / 16);
  if constexpr (Octets == 4) {
    BELLPULL_WGMMA("m64n32k16", "{" BELLPULL_FIRST_16 "}, {%16, %17, %18, %19}, %20",
                   BELLPULL_OCTETS(0));
  } else if constexpr (Octets == 8) {
    BELLPULL_WGMMA("m64n64k16", "{" BELLPULL_FIRST_32 "}, {%32, %33, %34, %35}, %36",
                   BELLPULL_OCTETS(0), BELLPULL_OCTETS(4));
  } else {
    static_assert(Octets == 16);
    BELLPULL_WGMMA("m64n128k16", "{" BELLPULL_FIRST_64 "}, {%64, %65, %66, %67}, %68",
                   BELLPULL_OCTETS(0), BELLPULL_OCTETS(4), BELLPULL_OCTETS(8), BELLPULL_OCTETS(12));
  }
}

}  // namespace bellpull::cuda
