// The element types: how each is widened for summing, and how a result is stored.

#pragma once

#include <stdint.h>

struct f16 {
    uint16_t bits;
};

struct bf16 {
    uint16_t bits;
};

template <typename T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

using f32 = float;
using f64 = double;

__device__ __forceinline__ f32 widen(f32 value) { return value; }
__device__ __forceinline__ f64 widen(f64 value) { return value; }
__device__ __forceinline__ f32 widen(bf16 value) { return __uint_as_float(value.bits << 16); }

__device__ __forceinline__ f32 widen(f16 value) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// The type that elements of `T` are summed in.
template <typename T> using Sum = decltype(widen(T{}));

// Rounds a sum to nearest, and ties to even.
template <typename T> __device__ __forceinline__ T narrow(Sum<T> value) { return value; }

template <> __device__ __forceinline__ f16 narrow<f16>(f32 value) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
}

template <> __device__ __forceinline__ bf16 narrow<bf16>(f32 value) {
    bf16 half;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
#else
    const uint32_t bits = __float_as_uint(value);
    half.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return half;
}

// Mirrors `Scaling` in gemm/mod.rs.
struct Scaling {
    f64 alpha;
    f64 beta;
    uint32_t reads_c;
    uint32_t c_bytes;
};

// Calls `body` with a value of C's type, which is that of the inputs or of their sums.
template <typename In, typename Body>
__device__ __forceinline__ void with_output(uint32_t c_bytes, Body body) {
    if (sizeof(In) == sizeof(Sum<In>) || c_bytes == sizeof(In)) {
        body(In{});
    } else {
        body(Sum<In>{});
    }
}
