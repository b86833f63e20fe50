// Writes cuBLAS's pointer tables for a batch of two levels, so that the host need not.

#include "launch.cuh"

// Mirrors `Tables` in gemm/levels.rs.
struct Tables {
    uint64_t address;
    uint64_t first[3];
    Levels levels;
    uint64_t element_bytes[3];
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) cuda_copy_tables(const Tables tables) {
    const uint64_t count = tables.levels.counts[0] * tables.levels.counts[1];
    const uint64_t index = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index >= count) return;
    uint64_t offsets[3];
    tables.levels.locate(index, offsets);
#pragma unroll
    for (unsigned i = 0; i < 3; ++i) {
        global<uint64_t>(tables.address)[i * count + index] = tables.first[i] + offsets[i] * tables.element_bytes[i];
    }
}
