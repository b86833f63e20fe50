// The gather/scatter kernel: copies a table of byte ranges, one warp to a range.
//
// Either side of a copy, and the table, may be host memory behind the PCIe link, where a load
// takes microseconds. So every loop issues all the loads it can before it uses the first.
//
// `cargo xtask codegen` turns this file into segments.ptx.

#include <stdint.h>

#include "global.cuh"

// Mirrors `Segment` in lib.rs.
struct Segment {
    uint64_t dst;
    uint64_t src;
    uint64_t len;
};

constexpr unsigned THREADS = 256;
constexpr unsigned LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr unsigned FIELDS = sizeof(Segment) / sizeof(uint64_t);

// Loads in flight per lane. With 16-byte words a warp moves 4 KiB per round trip.
constexpr unsigned DEPTH = 8;

// Copies `count` aligned words with the whole warp.
template <typename Word>
__device__ __forceinline__ void copy_words(Word *dst, const Word *src, uint64_t count,
                                           unsigned lane) {
    constexpr unsigned ROUND = DEPTH * LANES;
    dst += lane;
    src += lane;
#pragma unroll 1
    while (count != 0) {
        const unsigned now = count < ROUND ? static_cast<unsigned>(count) : ROUND;
        // Left uninitialized, these would stay live across the outer loop and double the registers.
        Word words[DEPTH] = {};
#pragma unroll
        for (unsigned i = 0; i < DEPTH; ++i) {
            if (lane + i * LANES < now) words[i] = src[i * LANES];
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; ++i) {
            if (lane + i * LANES < now) dst[i * LANES] = words[i];
        }
        dst += ROUND;
        src += ROUND;
        count -= now;
    }
}

// Copies a segment whose two addresses are congruent modulo the size of `Word`: whole words in
// the middle, and single bytes before the first word boundary and after the last.
template <typename Word> __device__ __forceinline__ void copy_as(Segment segment, unsigned lane) {
    constexpr unsigned WIDTH = sizeof(Word);
    constexpr unsigned HALF = LANES / 2;
    static_assert(WIDTH <= HALF, "half a warp covers a head or a tail");

    const unsigned to_boundary = static_cast<unsigned>(0 - segment.dst) % WIDTH;
    const unsigned head = segment.len < to_boundary ? segment.len : to_boundary;
    const uint64_t words = (segment.len - head) / WIDTH;

    // The lower half of the warp takes the head and the upper half the tail, a byte to a lane.
    const uint64_t edge = lane < HALF ? lane : head + words * WIDTH + (lane - HALF);
    const bool has_edge = WIDTH > 1 && edge < (lane < HALF ? head : segment.len);

    uint8_t byte = 0;
    if (has_edge) byte = *global<uint8_t>(segment.src + edge);
    copy_words(global<Word>(segment.dst + head), global<Word>(segment.src + head), words, lane);
    if (has_edge) *global<uint8_t>(segment.dst + edge) = byte;
}

// Copies a segment with the widest word that both of its addresses can be aligned to.
__device__ __forceinline__ void copy(Segment segment, unsigned lane) {
    const unsigned skew = static_cast<unsigned>(segment.dst ^ segment.src);
    if (skew % 16 == 0) {
        copy_as<uint4>(segment, lane);
    } else if (skew % 8 == 0) {
        copy_as<uint64_t>(segment, lane);
    } else if (skew % 4 == 0) {
        copy_as<uint32_t>(segment, lane);
    } else if (skew % 2 == 0) {
        copy_as<uint16_t>(segment, lane);
    } else {
        copy_as<uint8_t>(segment, lane);
    }
}

// Starts reading a table entry, a field to a lane, so that it takes the warp one request.
__device__ __forceinline__ uint64_t fetch(const Segment *table, uint64_t index, uint64_t count,
                                          unsigned lane) {
    const uint64_t *fields = reinterpret_cast<const uint64_t *>(table + index);
    return index < count && lane < FIELDS ? fields[lane] : 0;
}

// Hands the entry that `fetch` spread over the first lanes to all of them.
__device__ __forceinline__ Segment share(uint64_t field) {
    return {__shfl_sync(ALL_LANES, field, 0), __shfl_sync(ALL_LANES, field, 1),
            __shfl_sync(ALL_LANES, field, 2)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cuda_copy_segments(const Segment *table, uint64_t count) {
    const unsigned lane = threadIdx.x % LANES;
    const uint64_t warps_per_block = blockDim.x / LANES;
    const uint64_t warps = gridDim.x * warps_per_block;

    uint64_t index = blockIdx.x * warps_per_block + threadIdx.x / LANES;
    uint64_t field = fetch(table, index, count, lane);
    while (index < count) {
        const Segment segment = share(field);
        index += warps;
        // The next entry arrives while this one is being copied.
        field = fetch(table, index, count, lane);
        copy(segment, lane);
    }
}
