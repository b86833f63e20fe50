// Accesses to global memory under a condition. In C each would get a branch of its own, and the loads would no
// longer go out together.

#pragma once

#include "elements.cuh"

#define GUARDED(TYPE, SUFFIX, REGISTER, FIELD)                                                     \
    __device__ __forceinline__ TYPE load_or_zero(bool wanted, const TYPE *far) {                   \
        TYPE value{};                                                                              \
        asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p ld.global." SUFFIX " %0,[%1];}"        \
                     : "+" REGISTER(value FIELD)                                                   \
                     : "l"(far), "r"(uint32_t{wanted}));                                           \
        return value;                                                                              \
    }                                                                                              \
    __device__ __forceinline__ void store_far_if(bool wanted, TYPE *far, TYPE value) {             \
        asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p st.global." SUFFIX " [%0],%1;}"        \
                     :                                                                             \
                     : "l"(far), REGISTER(value FIELD), "r"(uint32_t{wanted}));                    \
    }

GUARDED(f16, "b16", "h", .bits)
GUARDED(bf16, "b16", "h", .bits)
GUARDED(f32, "f32", "f", )
GUARDED(f64, "f64", "d", )
GUARDED(uint32_t, "b32", "r", )
#undef GUARDED

#define GUARDED(TYPE, SUFFIX, REGISTER)                                                            \
    __device__ __forceinline__ TYPE load_or_zero(bool wanted, const TYPE *far) {                   \
        TYPE value{};                                                                              \
        asm volatile("{.reg .pred p; setp.ne.u32 p,%3,0; @p ld.global.v2." SUFFIX " {%0,%1},[%2];}" \
                     : "+" REGISTER(value.re), "+" REGISTER(value.im)                              \
                     : "l"(far), "r"(uint32_t{wanted}));                                           \
        return value;                                                                              \
    }                                                                                              \
    __device__ __forceinline__ void store_far_if(bool wanted, TYPE *far, TYPE value) {             \
        asm volatile("{.reg .pred p; setp.ne.u32 p,%3,0; @p st.global.v2." SUFFIX " [%0],{%1,%2};}" \
                     :                                                                             \
                     : "l"(far), REGISTER(value.re), REGISTER(value.im), "r"(uint32_t{wanted}));   \
    }

GUARDED(c64, "f32", "f")
GUARDED(c128, "f64", "d")
#undef GUARDED

// An address in global memory, for the accesses above alone. It is no generic pointer.
template <typename T> __device__ __forceinline__ T *guarded(uint64_t address) {
    return reinterpret_cast<T *>(address);
}

// `far + elements`, in one instruction. The compiler would take a sum of several such apart, and add in 64 bits.
template <typename T> __device__ __forceinline__ T *past(T *far, uint32_t elements) {
    T *result;
    asm("mad.wide.u32 %0,%1,%2,%3;" : "=l"(result) : "r"(elements), "n"(sizeof(T)), "l"(far));
    return result;
}
