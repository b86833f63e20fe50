// Stacks tensors along a new axis. Compile it with `nvcc --ptx stack.cu`; in this repository,
// `cargo xtask codegen` does.

#include <stdint.h>

// Each tensor is `[outer, inner]` and the result is `[outer, count, inner]`, where
// `dims = {outer, count, inner}`. `extern "C"` keeps the name that Rust looks up.
extern "C" __global__ void stack(float *out, const float *const *tensors, const uint64_t *dims) {
    const uint64_t count = dims[1], inner = dims[2], total = dims[0] * count * inner;
    const uint64_t step = uint64_t{gridDim.x} * blockDim.x;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < total; i += step) {
        const uint64_t row = i / inner;
        out[i] = tensors[row % count][row / count * inner + i % inner];
    }
}
