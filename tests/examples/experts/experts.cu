// What a layer of experts needs beside its products. simulated.rs has a twin of each kernel.
//
// `cargo xtask codegen` turns this file into experts.ptx.

#include <stdint.h>

struct bf16 {
    uint16_t bits;
};

__device__ __forceinline__ float widen(bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

__device__ __forceinline__ bf16 narrow(float value) {
    const uint32_t bits = __float_as_uint(value);
    return {uint16_t(value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0)};
}

// A warp for each token: its `top_k` experts from the best down, and the softmax of their logits. Of equal logits the
// first wins. Where too few are numbers above minus infinity, the other ids are out of range and their shares zero.
extern "C" __global__ void choose(uint32_t *ids, bf16 *shares, const float *logits, uint32_t experts,
                                  uint32_t top_k) {
    logits += uint64_t{blockIdx.x} * experts;
    float last = 0, top = 0, total = 0, own = 0;
    uint32_t last_id = 0, own_id = 0;
    for (uint32_t rank = 0; rank < top_k; ++rank) {
        float best = -INFINITY;
        uint32_t id = UINT32_MAX;
        for (uint32_t expert = threadIdx.x; expert < experts; expert += 32) {
            const float logit = logits[expert];
            const bool is_left = rank == 0 || logit < last || (logit == last && expert > last_id);
            if (is_left && logit > best) best = logit, id = expert;
        }
        for (int step = 16; step > 0; step /= 2) {
            const float other = __shfl_xor_sync(~0u, best, step);
            const uint32_t other_id = __shfl_xor_sync(~0u, id, step);
            if (other > best || (other == best && other_id < id)) best = other, id = other_id;
        }
        if (rank == 0) top = best;
        const float weight = id < experts ? expf(best - top) : 0;
        if (rank == threadIdx.x) own = weight, own_id = id;
        last = best, last_id = id, total += weight;
    }
    if (threadIdx.x < top_k) {
        const uint64_t at = uint64_t{blockIdx.x} * top_k + threadIdx.x;
        ids[at] = own_id;
        shares[at] = narrow(own == 0 ? 0 : own / total);
    }
}

// A block for each row: SiLU of the first half of `both`, times its second half.
extern "C" __global__ void activate(bf16 *hidden, const bf16 *both, uint32_t width) {
    hidden += uint64_t{blockIdx.x} * width;
    both += uint64_t{blockIdx.x} * 2 * width;
    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
        const float gate = widen(both[i]);
        hidden[i] = narrow(gate / (1 + expf(-gate)) * widen(both[width + i]));
    }
}
