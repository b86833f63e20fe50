// Copies matrices from one pair of strides to another, and conjugates them if asked, so that cuBLAS can take them.

#include "elements.cuh"
#include "launch.cuh"

// Mirrors `Place` in gemm/mod.rs.
struct Place {
    uint64_t address;
    uint32_t steps[3];
    uint32_t unused;
};

// Mirrors `Repack` in gemm/mod.rs.
struct Repack {
    Place to;
    Place from;
    uint32_t extents[3];
    uint16_t element_bytes;
    uint16_t conjugates;
};

// The warps of all blocks with one `blockIdx.x` take pieces of lines in turn.
template <typename Element> __device__ __forceinline__ void repack_as(const Repack &job) {
    constexpr unsigned DEPTH = 8, PIECE = DEPTH * LANES;
    const uint32_t lines = job.extents[1], length = job.extents[2];
    const uint32_t pieces = (length + PIECE - 1) / PIECE, warps = blockDim.x / LANES;
    const uint64_t from_step = uint64_t{LANES} * job.from.steps[2];
    const uint64_t to_step = uint64_t{LANES} * job.to.steps[2];
    const uint64_t all = uint64_t{job.extents[0]} * lines * pieces;
#pragma unroll 1
    for (uint64_t next = blockIdx.y * warps + threadIdx.x / LANES; next < all;
         next += gridDim.y * warps) {
        const uint64_t rest = next / pieces, matrix = rest / lines, line = rest - matrix * lines;
        const uint32_t start = (next - rest * pieces) * PIECE + threadIdx.x % LANES;
        const auto first = [&](const Place &place) {
            return global<Element>(place.address) + matrix * place.steps[0] +
                   line * place.steps[1] + uint64_t{start} * place.steps[2];
        };
        const Element *from = first(job.from);
        Element *to = first(job.to), values[DEPTH] = {};
#pragma unroll
        for (unsigned i = 0; i < DEPTH; ++i) {
            if (start + i * LANES < length) values[i] = from[i * from_step];
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; ++i) {
            if (start + i * LANES < length) to[i * to_step] = as_factor<0>(values[i], job.conjugates);
        }
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) cuda_copy_repack(const Table table) {
    const Repack job = fetch<Repack>(table, blockIdx.x);
    if (job.element_bytes == 2) repack_as<uint16_t>(job);
    if (job.element_bytes == 4) repack_as<uint32_t>(job);
    // With nothing to conjugate, these keep any bits.
    if (job.element_bytes == 8) repack_as<c64>(job);
    if (job.element_bytes == 16) repack_as<c128>(job);
}
