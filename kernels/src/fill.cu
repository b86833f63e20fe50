// The fill kernel: repeats a pattern over a range of bytes.
//
// `cargo xtask codegen` turns this file into fill.ptx.

#include <stdint.h>

constexpr unsigned THREADS = 256;
constexpr unsigned WORD = sizeof(uint4);

// Mirrors `LONGEST` in fill.rs.
struct Pattern {
    uint32_t words[16];
};

// The threads stride by a multiple of the period, so each stores one 16-byte word over and over.
extern "C" __global__ void __launch_bounds__(THREADS)
    cuda_copy_fill(uint8_t *dst, uint64_t len, uint32_t period, const Pattern pattern) {
    // Indexing a parameter by a variable would copy it to each thread's local memory.
    __shared__ Pattern shared;
    if (threadIdx.x == 0) shared = pattern;
    __syncthreads();
    const uint8_t *bytes = period > sizeof(Pattern) ? dst - period : reinterpret_cast<const uint8_t *>(shared.words);

    const unsigned thread = blockIdx.x * THREADS + threadIdx.x;
    const unsigned to_boundary = static_cast<unsigned>(0 - reinterpret_cast<uint64_t>(dst)) % WORD;
    const unsigned head = len < to_boundary ? len : to_boundary;
    const uint64_t words = (len - head) / WORD;

    // The bytes before the first whole word and after the last, one to a thread.
    if (thread < 2 * WORD) {
        const uint64_t edge = thread < WORD ? thread : head + words * WORD + (thread - WORD);
        if (edge < (thread < WORD ? head : len)) dst[edge] = bytes[edge % period];
    }

    const unsigned stride = gridDim.x * THREADS / period * period;
    if (thread >= stride) return;
    unsigned at = (head + thread % period * WORD) % period;
    uint32_t parts[4] = {};
#pragma unroll
    for (unsigned i = 0; i < WORD; ++i) {
        parts[i / 4] |= static_cast<uint32_t>(bytes[at]) << (i % 4 * 8);
        at = at + 1 == period ? 0 : at + 1;
    }
    uint4 *aligned = reinterpret_cast<uint4 *>(dst + head);
#pragma unroll 1
    for (uint64_t index = thread; index < words; index += stride) {
        aligned[index] = make_uint4(parts[0], parts[1], parts[2], parts[3]);
    }
}
