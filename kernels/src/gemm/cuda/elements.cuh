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

template <typename Part> struct alignas(2 * sizeof(Part)) Complex {
    Part re, im;
};

// Named for their bits in all, as NumPy does.
using c64 = Complex<f32>;
using c128 = Complex<f64>;

template <typename T> constexpr bool IS_COMPLEX = false;
template <typename Part> constexpr bool IS_COMPLEX<Complex<Part>> = true;

template <typename Part>
__device__ __forceinline__ Complex<Part> fma(Complex<Part> x, Complex<Part> y, Complex<Part> z) {
    return {fma(-x.im, y.im, fma(x.re, y.re, z.re)), fma(x.im, y.re, fma(x.re, y.im, z.im))};
}

template <typename Part>
__device__ __forceinline__ Complex<Part> operator*(Complex<Part> x, Complex<Part> y) {
    return {fma(-x.im, y.im, x.re * y.re), fma(x.im, y.re, x.re * y.im)};
}

template <typename Part> __device__ __forceinline__ void operator+=(Complex<Part> &x, Complex<Part> y) {
    x.re += y.re, x.im += y.im;
}

// An element of A (0) or of B (1), as it counts in a product. `conjugates` is that of `Shape` in gemm/mod.rs.
template <unsigned INPUT, typename T> __device__ __forceinline__ T as_factor(T value, uint32_t conjugates) {
    const uint32_t sign = conjugates >> INPUT << 31;
    if constexpr (IS_COMPLEX<T> && sizeof(T) == 8) {
        value.im = __uint_as_float(__float_as_uint(value.im) ^ sign);
    } else if constexpr (IS_COMPLEX<T>) {
        value.im = __hiloint2double(__double2hiint(value.im) ^ sign, __double2loint(value.im));
    }
    return value;
}

template <typename T> __device__ __forceinline__ T widen(T value) { return value; }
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

// An alpha or a beta.
struct Scalar {
    f64 re, im;

    __device__ __forceinline__ bool is_zero() const { return re == 0 && im == 0; }

    template <typename In> __device__ __forceinline__ Sum<In> as() const {
        if constexpr (IS_COMPLEX<In>) {
            using Part = decltype(In::re);
            return {static_cast<Part>(re), static_cast<Part>(im)};
        } else {
            return re;
        }
    }
};

// Mirrors `Scaling` in gemm/mod.rs.
struct Scaling {
    Scalar alpha, beta;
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
