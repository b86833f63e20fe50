// Sorts routed rows into tiles, each of which has one matrix. Each id is read once, and one that is out of range
// counts as the matrix after the last.
//
// Atomics decide where a row goes, so that differs from run to run. No result depends on it.

#include "launch.cuh"

// These mirror `Sort` and `Phase` in gemm/sort.rs.
constexpr unsigned SORT_THREADS = 1024, ITEMS = 4, NEAR_COUNTS = 4096;
enum Phase : uint32_t { ALL, CLEAR, COUNT, RESERVE, PLACE };

struct Sort {
    uint64_t ids;
    uint64_t total, tiles, order;
    uint64_t counts, starts, ranks;
    uint32_t rows, matrices;
    uint32_t tile_shift;
    Phase phase;
};

// A thread's rows. Each has its matrix in `x`, and its place among that matrix's rows in `y`.
struct Ranks {
    const Sort &sort;
    uint2 ranks[ITEMS];

    template <typename Visit> __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (unsigned i = 0; i < ITEMS; ++i) {
            const uint32_t row = (blockIdx.x * ITEMS + i) * blockDim.x + threadIdx.x;
            if (row < sort.rows) visit(row, ranks[i]);
        }
    }

    __device__ __forceinline__ void count(uint32_t *counts) {
        each([&](uint32_t, uint2 &rank) {
            rank.x = min(rank.x, sort.matrices);
            rank.y = atomicAdd(counts + rank.x, 1);
        });
    }

    // The first row of each tile describes it.
    __device__ __forceinline__ void place(const uint32_t *counts, const uint32_t *starts) {
        const uint32_t height = 1 << sort.tile_shift;
        each([&](uint32_t row, uint2 rank) {
            const uint32_t at = (starts[rank.x] << sort.tile_shift) + rank.y;
            global<uint32_t>(sort.order)[at] = row;
            if ((at & (height - 1)) != 0) return;
            global<uint2>(sort.tiles)[at >> sort.tile_shift] = {
                rank.x, min(counts[rank.x] - rank.y, height)};
        });
    }
};

// Takes the tiles for `count` rows, and returns the first.
__device__ __forceinline__ uint32_t reserve(const Sort &sort, uint32_t *total, uint32_t count) {
    return count == 0 ? 0 : atomicAdd(total, ((count - 1) >> sort.tile_shift) + 1);
}

extern "C" __global__ void __launch_bounds__(SORT_THREADS) cuda_copy_sort(const Sort sort) {
    __shared__ uint32_t near_counts[NEAR_COUNTS], near_starts[NEAR_COUNTS], near_total;
    uint32_t *total = global<uint32_t>(sort.total), *counts = global<uint32_t>(sort.counts),
             *starts = global<uint32_t>(sort.starts);
    const auto each_matrix = [&](auto visit) {
#pragma unroll 1
        for (uint32_t matrix = threadIdx.x; matrix <= sort.matrices; matrix += blockDim.x) {
            visit(matrix);
        }
        __syncthreads();
    };
    Ranks own = {sort};
    if (sort.rows == 0) return;

    if (sort.phase == CLEAR || sort.phase == RESERVE) {
        const uint32_t matrix = blockIdx.x * blockDim.x + threadIdx.x;
        if (matrix > sort.matrices) return;
        if (sort.phase == RESERVE) {
            starts[matrix] = reserve(sort, total, counts[matrix]);
        } else {
            counts[matrix] = 0;
            if (matrix == 0) *total = 0;
        }
        return;
    }
    if (sort.phase == PLACE) {
        own.each([&](uint32_t row, uint2 &rank) { rank = global<uint2>(sort.ranks)[row]; });
        return own.place(counts, starts);
    }

    own.each([&](uint32_t row, uint2 &rank) { rank.x = global<const uint32_t>(sort.ids)[row]; });
    if (sort.matrices >= NEAR_COUNTS) {
        own.count(counts);
    } else {
        if (threadIdx.x == 0) near_total = 0;
        each_matrix([&](uint32_t matrix) { near_counts[matrix] = 0; });
        own.count(near_counts);
        __syncthreads();
        if (sort.phase == ALL) {
            each_matrix([&](uint32_t matrix) {
                near_starts[matrix] = reserve(sort, &near_total, near_counts[matrix]);
            });
            if (threadIdx.x == 0) *total = near_total;
            return own.place(near_counts, near_starts);
        }
        each_matrix([&](uint32_t matrix) {
            const uint32_t count = near_counts[matrix];
            if (count != 0) near_starts[matrix] = atomicAdd(counts + matrix, count);
        });
        own.each([&](uint32_t, uint2 &rank) { rank.y += near_starts[rank.x]; });
    }
    own.each([&](uint32_t row, uint2 rank) { global<uint2>(sort.ranks)[row] = rank; });
}
