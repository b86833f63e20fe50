// Products of many shapes, a block to each. They are too few, or too unlike, for staging to pay, so
// threads read global memory directly and leave the reuse to the cache.

#include "elements.cuh"
#include "launch.cuh"

using In = ELEMENT;

extern "C" __global__ void __launch_bounds__(MOST_THREADS, sizeof(In) == 16 ? 1 : 2)
    ENTRY(const Scaling scaling, const Table table) {
    constexpr unsigned SIDE = 4;
    const Product product = fetch<Product>(table, blockIdx.x);
    const auto &a_strides = product.strides[0], &b_strides = product.strides[1];
    const uint32_t m = product.m, n = product.n, depth = scaling.alpha.is_zero() ? 0 : product.k;
    const uint32_t tiles_down = (m + SIDE - 1) / SIDE, tiles_across = (n + SIDE - 1) / SIDE;

#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < tiles_down * tiles_across; tile += blockDim.x) {
        // As in `ThreadTile`, threads take rows and columns in turn, and repeat the last.
        const uint32_t down = tile / tiles_across, across = tile % tiles_across;
        const In *rows[SIDE], *columns[SIDE];
#pragma unroll
        for (unsigned i = 0; i < SIDE; ++i) {
            const uint64_t row = min(down + i * tiles_down, m - 1);
            const uint64_t column = min(across + i * tiles_across, n - 1);
            rows[i] = global<const In>(product.a) + row * a_strides[0];
            columns[i] = global<const In>(product.b) + column * b_strides[1];
        }

        Sum<In> sums[SIDE][SIDE] = {};
        const uint64_t a_step = a_strides[1], b_step = b_strides[0];
#pragma unroll(IS_COMPLEX<In> ? 1 : 4)
        for (uint32_t k = 0; k < depth; ++k) {
            Sum<In> left[SIDE], right[SIDE];
#pragma unroll
            for (unsigned i = 0; i < SIDE; ++i) {
                left[i] = as_factor<0>(widen(rows[i][k * a_step]), product.conjugates);
                right[i] = as_factor<1>(widen(columns[i][k * b_step]), product.conjugates);
            }
#pragma unroll
            for (unsigned at = 0; at < SIDE * SIDE; ++at) {
                Sum<In> &sum = sums[at / SIDE][at % SIDE];
                sum = fma(left[at / SIDE], right[at % SIDE], sum);
            }
        }

        // An infinite alpha times an empty sum is still nothing.
        const Sum<In> alpha = depth == 0 ? Sum<In>{} : scaling.alpha.as<In>(), beta = scaling.beta.as<In>();
        with_output<In>(scaling.c_bytes, [&](auto element) {
            using Out = decltype(element);
            const uint64_t c_down = product.strides[2][0], c_across = product.strides[2][1];
#pragma unroll
            for (unsigned at = 0; at < SIDE * SIDE; ++at) {
                const uint32_t row = down + at / SIDE * tiles_down;
                const uint32_t column = across + at % SIDE * tiles_across;
                if (row >= m || column >= n) continue;
                Out *cell = global<Out>(product.c) + row * c_down + column * c_across;
                const Sum<In> sum = alpha * sums[at / SIDE][at % SIDE];
                *cell = narrow<Out>(scaling.reads_c ? fma(beta, widen(*cell), sum) : sum);
            }
        });
    }
}
