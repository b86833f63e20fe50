// Converts elements to f16, bf16, f32 or f64, rounding once to nearest even. Among those four, a NaN keeps its
// sign and the top of its payload, and becomes quiet. convert.rs documents the launch.
//
// `cargo xtask codegen` turns this file into convert.ptx.

#include <stdint.h>

#define INLINE __device__ __forceinline__

enum Format : uint32_t { F16, BF16, F32, F64, F8E4M3, F8E5M2, U8, I8, U16, I16 };

constexpr int THREADS = 256;
// A thread's elements: 16 bytes of a half, which is a whole request over the link.
constexpr int RUN = 8;

template <typename T> struct Vector { using Type = uint4; };
template <> struct Vector<uint8_t> { using Type = uint2; };

template <typename T> union alignas(16) Run {
    using Word = typename Vector<T>::Type;
    static constexpr int WORDS = RUN * sizeof(T) / sizeof(Word);
    T elements[RUN];
    Word words[WORDS];
};

// Where a thread's elements are. In a whole and aligned block of halves they are neighbours, and move as vectors.
// In any other they lie a block's threads apart. A warp then stores to neighbours, which is four times as fast as
// several vectors to a thread.
struct Place {
    uint64_t first;
    // The elements from the first to the end of the block.
    int left;
    bool is_vector;
};

// Gives `each(i, element)` the thread's elements, and zeros for those past the end.
template <typename T, typename Each> INLINE void load(const void *all, Place place, Each each) {
    const T *from = static_cast<const T *>(all) + place.first;
    Run<T> run;
    if (place.is_vector) {
#pragma unroll
        for (int i = 0; i < run.WORDS; i++) run.words[i] = reinterpret_cast<const typename Run<T>::Word *>(from)[i];
    } else {
#pragma unroll
        for (int i = 0; i < RUN; i++) run.elements[i] = i * THREADS < place.left ? from[i * THREADS] : 0;
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) each(i, run.elements[i]);
}

// Sets the thread's elements to `each(i)`.
template <typename T, typename Each> INLINE void store(void *all, Place place, Each each) {
    T *to = static_cast<T *>(all) + place.first;
    Run<T> run;
#pragma unroll
    for (int i = 0; i < RUN; i++) run.elements[i] = each(i);
    if (run.WORDS == 1 && place.is_vector) {
        *reinterpret_cast<uint4 *>(to) = run.words[0];
    } else {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            if (i * THREADS < place.left) to[i * THREADS] = run.elements[i];
        }
    }
}

// Values pass through the bits of an f32. The GPU's own conversions may lose a NaN's payload.

INLINE bool is_nan(uint32_t bits) { return (bits & 0x7fffffff) > 0x7f800000; }

INLINE uint32_t from_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    const uint32_t nan = (bits & 0x8000u) << 16 | 0x7fc00000 | (bits & 0x3ffu) << 13;
    return (bits & 0x7fff) > 0x7c00 ? nan : __float_as_uint(value);
}

INLINE uint32_t from_bf16(uint16_t bits) {
    const uint32_t wide = uint32_t{bits} << 16;
    return is_nan(wide) ? wide | 0x400000 : wide;
}

// Both are the top of an f16, the one with 4 bits of exponent a factor of 256 off. A NaN keeps only its sign.
INLINE uint32_t from_f8(uint8_t bits, bool is_e4m3) {
    const uint16_t magnitude = bits & 0x7f;
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(magnitude << (is_e4m3 ? 7 : 8))));
    const bool is_number = magnitude <= (is_e4m3 ? 0x7e : 0x7c);
    return (bits & 0x80u) << 24 | (is_number ? __float_as_uint(value * (is_e4m3 ? 256 : 1)) : 0x7fc00000);
}

INLINE uint32_t from_integer(int value) { return __float_as_uint(static_cast<float>(value)); }

// Rounding to odd keeps what a second rounding, to a half, needs to come out as one would.
INLINE uint32_t from_f64(uint64_t bits, bool to_odd) {
    const double value = __longlong_as_double(bits);
    if (value != value) return (bits >> 32 & 0x80000000) | 0x7fc00000 | (bits >> 29 & 0x7fffff);
    if (!to_odd) return __float_as_uint(__double2float_rn(value));
    const float cut = __double2float_rz(value);
    return __float_as_uint(cut) | (cut != value);
}

INLINE uint16_t to_f16(uint32_t bits) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(__uint_as_float(bits)));
    return is_nan(bits) ? (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x3ff) : half;
}

INLINE uint16_t to_bf16(uint32_t bits) {
    return is_nan(bits) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint64_t to_f64(uint32_t bits) {
    const uint64_t nan = uint64_t{bits >> 31} << 63 | 0x7ff8ull << 48 | uint64_t{bits & 0x7fffff} << 29;
    return is_nan(bits) ? nan : __double_as_longlong(__uint_as_float(bits));
}

INLINE uint64_t scaled(uint64_t bits, double scale, double offset) {
    return __double_as_longlong(fma(__longlong_as_double(bits), scale, offset));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cuda_copy_convert(void *dst, const void *src, uint64_t count, Format to, Format from, uint32_t is_scaled,
                      double scale, double offset) {
    constexpr int BLOCK = THREADS * RUN;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(dst) | reinterpret_cast<uintptr_t>(src)) % 16 == 0;
#pragma unroll 1
    for (uint64_t at = uint64_t{blockIdx.x} * BLOCK; at < count; at += uint64_t{gridDim.x} * BLOCK) {
        const int len = count - at < BLOCK ? count - at : BLOCK;
        const bool is_vector = is_aligned && len == BLOCK && (to == F16 || to == BF16);
        const int first = threadIdx.x * (is_vector ? RUN : 1);
        const Place place = {at + first, len - first, is_vector};
        if (from == F64 && to == F64) {
            uint64_t doubles[RUN];
            load<uint64_t>(src, place, [&](int i, uint64_t bits) { doubles[i] = bits; });
            store<uint64_t>(dst, place, [&](int i) { return scaled(doubles[i], scale, offset); });
            continue;
        }

        uint32_t values[RUN];
        if (from == F64) {
            load<uint64_t>(src, place, [&](int i, uint64_t bits) {
                values[i] = from_f64(bits, to != F32 && !is_scaled);
            });
        } else if (from == F32) {
            load<uint32_t>(src, place, [&](int i, uint32_t bits) { values[i] = bits; });
        } else if (from == F16 || from == BF16) {
            load<uint16_t>(src, place, [&](int i, uint16_t bits) {
                values[i] = from == F16 ? from_f16(bits) : from_bf16(bits);
            });
        } else if (from == U16 || from == I16) {
            load<uint16_t>(src, place, [&](int i, uint16_t bits) {
                values[i] = from_integer(from == U16 ? bits : int{int16_t(bits)});
            });
        } else if (from == U8 || from == I8) {
            load<uint8_t>(src, place, [&](int i, uint8_t bits) {
                values[i] = from_integer(from == U8 ? bits : int{int8_t(bits)});
            });
        } else {
            load<uint8_t>(src, place, [&](int i, uint8_t bits) { values[i] = from_f8(bits, from == F8E4M3); });
        }

        if (to == F64) {
            store<uint64_t>(dst, place, [&](int i) {
                const uint64_t bits = to_f64(values[i]);
                return is_scaled ? scaled(bits, scale, offset) : bits;
            });
            continue;
        }
        if (is_scaled) {
#pragma unroll
            for (int i = 0; i < RUN; i++) values[i] = __float_as_uint(fmaf(__uint_as_float(values[i]), scale, offset));
        }
        if (to == F32) {
            store<uint32_t>(dst, place, [&](int i) { return values[i]; });
        } else {
            store<uint16_t>(dst, place, [&](int i) { return to == F16 ? to_f16(values[i]) : to_bf16(values[i]); });
        }
    }
}
