// Small kernels for the tests, examples and benchmarks. tests/src/kernels.rs documents each one and
// has its twin for the simulator.
//
// `cargo xtask codegen` turns this file into suite.ptx.

#include <stdint.h>

// Calls `body` with this thread's share of the indices below `n`.
template <typename Body> __device__ __forceinline__ void for_each(uint64_t n, Body body) {
    const uint64_t step = uint64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < n; i += step) body(i);
}

__device__ __forceinline__ uint64_t now() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds) : : "memory");
    return nanoseconds;
}

__device__ __forceinline__ void wait_for(uint64_t nanoseconds) {
    const uint64_t start = now();
    while (now() - start < nanoseconds) {
    }
}

extern "C" __global__ void add_u32(uint32_t *dst, const uint32_t *src, uint32_t addend,
                                   uint64_t n) {
    for_each(n, [=](uint64_t i) { dst[i] = src[i] + addend; });
}

extern "C" __global__ void spin(uint64_t nanoseconds) { wait_for(nanoseconds); }

extern "C" __global__ void spin_then_add(uint32_t *data, uint64_t n, uint32_t addend,
                                         uint64_t nanoseconds) {
    wait_for(nanoseconds);
    for_each(n, [=](uint64_t i) { data[i] += addend; });
}

extern "C" __global__ void sum_u32(uint32_t *out, const uint32_t *src, uint64_t n) {
    __shared__ uint32_t total;
    if (blockIdx.x != 0) return;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    uint32_t mine = 0;
    for (uint64_t i = threadIdx.x; i < n; i += blockDim.x) mine += src[i];
    atomicAdd(&total, mine);
    __syncthreads();
    if (threadIdx.x == 0) *out = total;
}

extern "C" __global__ void stack_u32(uint32_t *dst, const uint32_t *const *table,
                                     const uint64_t *dims) {
    const uint64_t len = dims[1];
    for_each(dims[0] * len, [=](uint64_t i) { dst[i] = table[i / len][i % len]; });
}

extern "C" __global__ void bump_each(uint32_t *const *table, uint64_t count, uint64_t len,
                                     uint32_t addend) {
    for_each(count * len, [=](uint64_t i) { table[i / len][i % len] += addend; });
}

extern "C" __global__ void reverse_shared(uint32_t *data, uint32_t n) {
    extern __shared__ uint32_t staged[];
    if (blockIdx.x != 0) return;
    for (uint32_t i = threadIdx.x; i < n; i += blockDim.x) staged[i] = data[i];
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < n; i += blockDim.x) data[i] = staged[n - 1 - i];
}

extern "C" __global__ void empty() {}

// The first page is never mapped. The store is in assembly so that the compiler, which may assume
// that it cannot happen, leaves it alone.
extern "C" __global__ void fault() {
    asm volatile("st.global.u32 [%0], %1;" : : "l"(uint64_t{256}), "r"(1u) : "memory");
}
