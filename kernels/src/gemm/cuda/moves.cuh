// Single copies between global and shared memory, and the division that finds their places.

#pragma once

#include "shared.cuh"

// Mirrors `Divisor` in gemm/staging.rs.
struct Divisor {
    uint32_t value;
    uint32_t reciprocal;

    // Exact for dividends below 2¹⁶ and values below 2¹⁴. The factor is a little over 2³¹, which makes up
    // for the rounding.
    __device__ __forceinline__ static Divisor of(uint32_t value) {
        f32 inverse;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<f32>(value)));
        return {value, __float2uint_ru(2147484672.0f * inverse)};
    }

    // Returns the quotient, and leaves the remainder in `number`.
    __device__ __forceinline__ uint32_t split(uint32_t &number) const {
        const uint32_t quotient = __umulhi(2 * number, reciprocal);
        number -= quotient * value;
        return quotient;
    }
};

enum Way { IN, OUT };

template <Way WAY, typename Unit>
__device__ __forceinline__ void move(uint32_t near, uint64_t far) {
    if constexpr (WAY == OUT) {
        *global<Unit>(far) = peek<Unit>(near);
#if __CUDA_ARCH__ >= 800
    } else if constexpr (sizeof(Unit) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(near), "l"(far));
    } else if constexpr (sizeof(Unit) >= 4) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(near), "l"(far),
                     "n"(sizeof(Unit)));
#endif
    } else {
        store(near, *global<const Unit>(far));
    }
}

// Moves 16 bytes. Blocks that all read one address queue up at the L2 cache, so one that `is_hot` goes through L1.
template <Way WAY> __device__ __forceinline__ void move_widest(uint32_t near, uint64_t far, bool is_hot) {
#if __CUDA_ARCH__ >= 800
    if (WAY == IN && is_hot) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(near), "l"(far));
        return;
    }
#endif
    move<WAY, uint4>(near, far);
}
