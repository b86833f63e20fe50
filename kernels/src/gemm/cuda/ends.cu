// Copies the ends of indexed sums, each clamped to the lists' length and raised to the largest before it. The
// sums then share no term, whatever the ends were.
//
// One launch does that within each block's own ends. With several blocks, a second carries their peaks on.

#include "launch.cuh"

// These mirror `Ends` in gemm/indexed.rs.
constexpr unsigned ENDS_THREADS = 1024, ITEMS = 4;

struct Ends {
    uint64_t given, raised, peaks;
    uint32_t count, terms;
    uint32_t carries;
    uint32_t unused;
};

// The largest `value` of this lane and those before it.
__device__ __forceinline__ uint32_t rise_in_warp(uint32_t value) {
#pragma unroll
    for (unsigned distance = 1; distance < LANES; distance *= 2) {
        value = max(value, __shfl_up_sync(~0u, value, distance));
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(ENDS_THREADS) cuda_copy_ends(const Ends ends) {
    __shared__ uint32_t warp_peaks[LANES];
    const uint32_t first = (blockIdx.x * blockDim.x + threadIdx.x) * ITEMS;
    const uint32_t lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    uint32_t *raised = global<uint32_t>(ends.raised), *peaks = global<uint32_t>(ends.peaks);
    const uint32_t *source = ends.carries ? raised : global<const uint32_t>(ends.given);

    uint32_t own[ITEMS], peak = 0;
#pragma unroll
    for (unsigned i = 0; i < ITEMS; ++i) own[i] = first + i < ends.count ? source[first + i] : 0;
    if (ends.carries) {
#pragma unroll 1
        for (uint32_t block = threadIdx.x; block < blockIdx.x; block += blockDim.x) {
            peak = max(peak, peaks[block]);
        }
    } else {
#pragma unroll
        for (unsigned i = 0; i < ITEMS; ++i) own[i] = peak = max(peak, min(own[i], ends.terms));
    }

    peak = rise_in_warp(peak);
    if (lane == LANES - 1) warp_peaks[warp] = peak;
    __syncthreads();
    // The first launch wants the peak of the threads before this one, and the second that of them all.
    const uint32_t warps = ends.carries ? blockDim.x / LANES : warp;
    const uint32_t of_warps = __shfl_sync(~0u, rise_in_warp(lane < warps ? warp_peaks[lane] : 0), 31);
    const uint32_t of_lanes = __shfl_up_sync(~0u, peak, 1);
    const uint32_t floor = max(of_warps, lane > 0 ? of_lanes : 0);
#pragma unroll
    for (unsigned i = 0; i < ITEMS; ++i) {
        if (first + i < ends.count) raised[first + i] = max(own[i], floor);
    }
    const bool is_last = threadIdx.x == blockDim.x - 1;
    if (!ends.carries && gridDim.x > 1 && is_last) peaks[blockIdx.x] = max(peak, floor);
}
