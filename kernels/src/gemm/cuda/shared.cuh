// Shared memory by 32-bit address.
//
// Through a C pointer the compiler works the window's base out again at each access, and puts a
// branch around each conditional one. That made a tile's stores cost more than its sums.

#pragma once

#include "elements.cuh"
#include "launch.cuh"

#ifndef SHARED_ALIGNMENT
#define SHARED_ALIGNMENT 16
#endif

// `value`, in a register that the compiler keeps. It would work a cheap value out again in each round of a loop.
template <typename T> __device__ __forceinline__ T kept(T value) {
    return __shfl_sync(0xffffffffu, value, threadIdx.x % LANES);
}

// The address of the block's dynamic shared memory.
__device__ __forceinline__ uint32_t shared_base() {
    extern __shared__ __align__(SHARED_ALIGNMENT) char shared[];
    // A shuffle's result cannot be recomputed, so it stays in its register.
    return __shfl_sync(0xffffffffu, static_cast<uint32_t>(__cvta_generic_to_shared(shared)), 0);
}

// `load_if` leaves `value` as it is if not `wanted`.
#define ACCESSES(TYPE, SUFFIX, REGISTER, FIELD)                                                    \
    __device__ __forceinline__ void load(TYPE &value, uint32_t address) {                          \
        asm volatile("ld.shared." SUFFIX " %0, [%1];" : "=" REGISTER(value FIELD) : "r"(address)); \
    }                                                                                              \
    __device__ __forceinline__ void load_if(bool wanted, TYPE &value, uint32_t address) {          \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared." SUFFIX " %0, [%1];}"     \
                     : "+" REGISTER(value FIELD)                                                   \
                     : "r"(address), "r"(uint32_t{wanted}));                                       \
    }                                                                                              \
    __device__ __forceinline__ void store_if(bool wanted, uint32_t address, TYPE value) {          \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.shared." SUFFIX " [%0], %1;}"     \
                     :                                                                             \
                     : "r"(address), REGISTER(value FIELD), "r"(uint32_t{wanted}));                \
    }

ACCESSES(f16, "b16", "h", .bits)
ACCESSES(bf16, "b16", "h", .bits)
ACCESSES(f32, "f32", "f", )
ACCESSES(f64, "f64", "d", )
ACCESSES(uint16_t, "b16", "h", )
ACCESSES(uint32_t, "b32", "r", )
ACCESSES(uint64_t, "b64", "l", )
#undef ACCESSES

#define ACCESSES(TYPE, SUFFIX, REGISTER)                                                           \
    __device__ __forceinline__ void load(TYPE &value, uint32_t address) {                          \
        asm volatile("ld.shared.v2." SUFFIX " {%0, %1}, [%2];"                                     \
                     : "=" REGISTER(value.re), "=" REGISTER(value.im)                              \
                     : "r"(address));                                                              \
    }                                                                                              \
    __device__ __forceinline__ void load_if(bool wanted, TYPE &value, uint32_t address) {          \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.shared.v2." SUFFIX " {%0, %1}, [%2];}" \
                     : "+" REGISTER(value.re), "+" REGISTER(value.im)                              \
                     : "r"(address), "r"(uint32_t{wanted}));                                       \
    }                                                                                              \
    __device__ __forceinline__ void store_if(bool wanted, uint32_t address, TYPE value) {          \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.shared.v2." SUFFIX " [%0], {%1, %2};}" \
                     :                                                                             \
                     : "r"(address), REGISTER(value.re), REGISTER(value.im), "r"(uint32_t{wanted})); \
    }

ACCESSES(c64, "f32", "f")
ACCESSES(c128, "f64", "d")
#undef ACCESSES

template <typename T> __device__ __forceinline__ void store(uint32_t address, T value) {
    store_if(true, address, value);
}

__device__ __forceinline__ void load(uint4 &value, uint32_t address) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address));
}

__device__ __forceinline__ void store(uint32_t address, uint4 value) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

template <typename T> __device__ __forceinline__ T peek(uint32_t address) {
    T value;
    load(value, address);
    return value;
}

// Zero if not `wanted`.
template <typename T> __device__ __forceinline__ T peek_if(bool wanted, uint32_t address) {
    T value{};
    load_if(wanted, value, address);
    return value;
}
