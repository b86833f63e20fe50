// What every product kernel is launched with: its blocks and its table.

#pragma once

#include <stdint.h>

constexpr unsigned LANES = 32;
constexpr unsigned MOST_THREADS = 256;

// Tells the compiler that an address is global memory, which spares a look-up on each access. Given
// `__cvta_global_to_generic` in its place, nvcc 12.0 may never finish.
template <typename T> __device__ __forceinline__ T *global(uint64_t address) {
    T *pointer;
    asm("cvta.global.u64 %0, %1;" : "=l"(pointer) : "l"(address));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Mirrors `Product` in gemm/mod.rs.
struct Product {
    uint64_t a, b, c;
    uint32_t m, n, k;
    uint32_t strides[3][2];
    uint32_t conjugates;
};

// Mirrors `Levels` in gemm/levels.rs.
struct Levels {
    uint64_t counts[2];
    uint64_t steps[2][3];

    // The elements from each operand's first matrix to that of product `index`.
    template <typename Index>
    __device__ __forceinline__ void locate(Index index, uint64_t (&offsets)[3]) const {
        Index outer = 0;
        if (index >= counts[1]) outer = index / Index(counts[1]), index -= outer * Index(counts[1]);
#pragma unroll
        for (unsigned i = 0; i < 3; ++i) offsets[i] = outer * steps[0][i] + index * steps[1][i];
    }
};

// A table that is in the launch's own parameters if it fits there. Mirrors `Table` in gemm/mod.rs.
struct Table {
    uint64_t address;
    uint64_t words[192];

    __device__ __forceinline__ uint64_t operator[](uint64_t index) const {
        return address != 0 ? global<const uint64_t>(address)[index] : words[index];
    }
};

// Has the block copy entry `index` of `table` into shared memory. The table may be behind the link,
// which this crosses once.
template <typename Entry>
__device__ __forceinline__ const Entry &fetch(const Table &table, uint64_t index) {
    constexpr unsigned WORDS = sizeof(Entry) / sizeof(uint64_t);
    __shared__ union {
        uint64_t words[WORDS];
        Entry entry;
    } found;
    if (threadIdx.x < WORDS) found.words[threadIdx.x] = table[index * WORDS + threadIdx.x];
    __syncthreads();
    return found.entry;
}
