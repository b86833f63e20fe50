// Addresses that the copy kernels get as numbers.

#pragma once

#include <stdint.h>

// Tells the compiler that an address is global memory, which spares a look-up on each access.
template <typename T> __device__ __forceinline__ T *global(uint64_t address) {
    return static_cast<T *>(__cvta_global_to_generic(address));
}
