// The strided kernel: copies the words of a box that has any strides on either side. strided.rs documents the
// launch.
//
// `cargo xtask codegen` turns this file into strided.ptx.

#include <stdint.h>

#include "global.cuh"

constexpr unsigned THREADS = 256;
constexpr unsigned AXES = 6;
// The loads that a thread has in flight.
constexpr unsigned DEPTH = 4;

// These two mirror strided.rs.
struct Axis {
    uint64_t dst;
    uint64_t src;
    uint32_t start;
    uint32_t multiplier;
    uint32_t shift;
    uint32_t padding;
};

struct Walk {
    uint64_t dst;
    uint64_t src;
    uint64_t count;
    uint32_t word;
    uint32_t rank;
    Axis axes[AXES];
};

// `left` counts the words from this thread's first to the end of the launch.
template <typename Word>
__device__ __forceinline__ void move(const uint64_t (&dst)[DEPTH], const uint64_t (&src)[DEPTH], uint32_t left) {
    Word words[DEPTH] = {};
#pragma unroll
    for (unsigned i = 0; i < DEPTH; ++i) {
        if (i * THREADS < left) words[i] = *global<Word>(src[i]);
    }
#pragma unroll
    for (unsigned i = 0; i < DEPTH; ++i) {
        if (i * THREADS < left) *global<Word>(dst[i]) = words[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) cuda_copy_strided(const Walk walk) {
    const uint32_t count = walk.count, stride = gridDim.x * THREADS * DEPTH;
#pragma unroll 1
    for (uint32_t first = blockIdx.x * THREADS * DEPTH + threadIdx.x; first < count; first += stride) {
        uint64_t dst[DEPTH], src[DEPTH];
        uint32_t steps[DEPTH];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; ++i) {
            dst[i] = walk.dst;
            src[i] = walk.src;
            steps[i] = first + i * THREADS;
        }
#pragma unroll
        for (unsigned at = 0; at < AXES; ++at) {
            const Axis axis = walk.axes[at];
#pragma unroll
            for (unsigned i = 0; i < DEPTH; ++i) {
                dst[i] += steps[i] * axis.dst;
                src[i] += steps[i] * axis.src;
            }
            if (at + 1 >= walk.rank) break;
#pragma unroll
            for (unsigned i = 0; i < DEPTH; ++i) {
                const uint32_t place = steps[i] + axis.start;
                steps[i] = (__umulhi(place, axis.multiplier) + place) >> axis.shift;
            }
        }
        if (walk.word == 1) {
            move<uint8_t>(dst, src, count - first);
        } else if (walk.word == 2) {
            move<uint16_t>(dst, src, count - first);
        } else if (walk.word == 4) {
            move<uint32_t>(dst, src, count - first);
        } else if (walk.word == 8) {
            move<uint64_t>(dst, src, count - first);
        } else {
            move<uint4>(dst, src, count - first);
        }
    }
}
