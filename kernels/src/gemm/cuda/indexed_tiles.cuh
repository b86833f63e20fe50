// The tiles of the indexed kernel. Each takes DEPTH terms at a time straight from global memory, where any strides
// will do, and asks for them all before it uses the first.

#pragma once

#include "guarded.cuh"
#include "warp_tile.cuh"

using In = ELEMENT;

constexpr unsigned HEIGHT = TILE_SIDE, WIDTH = TILE_SIDE;
// Mirrors `depth` in gemm/indexed.rs.
constexpr unsigned DEPTH = HEIGHT < 8 ? 4 : !IS_COMPLEX<In> && (HEIGHT == 16 || sizeof(In) == 2) ? 16 : 8;

// Mirrors `Indexed` in gemm/indexed.rs.
struct Indexed {
    Scaling scaling;
    uint64_t addresses[3], steps[3];
    uint64_t left, right, ends;
    uint32_t counts[3];
    uint32_t m, n, k;
    uint32_t strides[3][2];
    uint32_t conjugates;
    uint32_t tiles_down, tiles_across;
    uint32_t unused;
};

// The value of another lane, as `__shfl_sync` gives it.
template <typename T> __device__ __forceinline__ T of_lane(T value, uint32_t lane, uint32_t width = LANES) {
    if constexpr (IS_COMPLEX<T>) {
        return {of_lane(value.re, lane, width), of_lane(value.im, lane, width)};
    } else {
        return __shfl_sync(~0u, value, lane, width);
    }
}

// COUNT rows of A or columns of B, as elements from the start of the matrix. Those past the edge repeat the last.
template <unsigned COUNT> struct Lines {
    uint32_t offsets[COUNT];

    __device__ __forceinline__ Lines(uint32_t first, uint32_t apart, uint32_t extent, uint32_t stride) {
#pragma unroll
        for (unsigned i = 0; i < COUNT; ++i) offsets[i] = min(first + i * apart, extent - 1) * stride;
    }
};

// A thread's tile. The threads of a result take rows and columns in turn.
template <typename T> struct ThreadSums {
    static constexpr unsigned THREADS = 1, ROWS = HEIGHT, COLUMNS = WIDTH;
    const Indexed &batch;
    uint32_t down, across;
    Lines<HEIGHT> left = {down, batch.tiles_down, batch.m, batch.strides[0][0]};
    Lines<WIDTH> right = {across, batch.tiles_across, batch.n, batch.strides[1][1]};
    Sum<T> sums[ROWS][COLUMNS] = {};

    __device__ __forceinline__ uint32_t row(unsigned i) const { return down + i * batch.tiles_down; }

    __device__ __forceinline__ uint32_t column(unsigned j) const {
        return across + j * batch.tiles_across;
    }

    // Adds the next DEPTH of the `terms` that start at `a` and `b`, and moves those on.
    __device__ __forceinline__ void add(const T *&a, const T *&b, uint32_t terms) {
        T of_a[DEPTH][HEIGHT], of_b[DEPTH][WIDTH];
#pragma unroll
        for (unsigned at = 0; at < DEPTH; ++at) {
            const bool exists = at == 0 || at < terms;
#pragma unroll
            for (unsigned i = 0; i < HEIGHT; ++i) of_a[at][i] = load_or_zero(exists, past(a, left.offsets[i]));
#pragma unroll
            for (unsigned j = 0; j < WIDTH; ++j) of_b[at][j] = load_or_zero(exists, past(b, right.offsets[j]));
            a = past(a, batch.strides[0][1]), b = past(b, batch.strides[1][0]);
        }
#pragma unroll
        for (unsigned index = 0; index < DEPTH * HEIGHT * WIDTH; ++index) {
            const unsigned at = index / WIDTH / HEIGHT, i = index / WIDTH % HEIGHT, j = index % WIDTH;
            sums[i][j] = fma(as_factor<0>(widen(of_a[at][i]), batch.conjugates),
                             as_factor<1>(widen(of_b[at][j]), batch.conjugates), sums[i][j]);
        }
    }
};

// A warp's tile, laid out as the tensor cores have it: four neighbouring lanes have one line of each factor, and take
// its terms in turn. The tensor cores would round `f32`, so for that and for `c64` the lanes pass their terms round.
template <typename T> struct WarpSums {
    static constexpr unsigned THREADS = LANES, ROWS = HEIGHT / 8, COLUMNS = WIDTH / 4;
    static constexpr unsigned OWN = sizeof(T) == 2 ? 4 : 1, STEP = 4 * OWN;
    const Indexed &batch;
    uint32_t down, across;
    Lines<HEIGHT / 8> left = lines<HEIGHT / 8>(down, batch.m, batch.strides[0][0], batch.strides[0][1]);
    Lines<WIDTH / 8> right = lines<WIDTH / 8>(across, batch.n, batch.strides[1][1], batch.strides[1][0]);
    Sum<T> sums[ROWS][COLUMNS] = {};

    // This lane's lines, each from its own first term.
    template <unsigned COUNT>
    __device__ __forceinline__ static Lines<COUNT> lines(uint32_t tile, uint32_t extent, uint32_t line_step,
                                                         uint32_t term_step) {
        Lines<COUNT> all = {8 * COUNT * tile + threadIdx.x % LANES / 4, 8, extent, line_step};
#pragma unroll
        for (uint32_t &offset : all.offsets) offset = kept(offset + threadIdx.x % 4 * term_step);
        return all;
    }

    __device__ __forceinline__ uint32_t row(unsigned i) const {
        return down * HEIGHT + threadIdx.x % LANES / 4 + 8 * i;
    }

    __device__ __forceinline__ uint32_t column(unsigned j) const {
        return across * WIDTH + threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2;
    }

    // A lane's terms of one line, for one step.
    union Terms {
        T parts[OWN];
        Fragment whole;
    };

    __device__ __forceinline__ void add_step(const Terms *a, const Terms *b) {
        if constexpr (sizeof(T) == (IS_COMPLEX<T> ? 8 : 4)) {
#pragma unroll
            for (unsigned term = 0; term < STEP; ++term) {
                T of_b[COLUMNS];
#pragma unroll
                for (unsigned j = 0; j < COLUMNS; ++j) {
                    of_b[j] = of_lane(b[j / 2].parts[0], threadIdx.x % 4 * 8 + j % 2 * 4 + term);
                }
#pragma unroll
                for (unsigned i = 0; i < ROWS; ++i) {
                    const T of_a = of_lane(a[i].parts[0], term, 4);
#pragma unroll
                    for (unsigned j = 0; j < COLUMNS; ++j) sums[i][j] = fma(of_a, of_b[j], sums[i][j]);
                }
            }
        } else {
#pragma unroll
            for (unsigned at = 0; at < ROWS * WIDTH / 8; ++at) {
                const unsigned i = at / (WIDTH / 8), j = at % (WIDTH / 8);
                Sum<T> *own = &sums[i][2 * j];
                if constexpr (IS_COMPLEX<T>) {
                    const T x = a[i].parts[0], y = b[j].parts[0];
                    multiply_add_doubles(own[0].re, own[1].re, x.re, y.re);
                    multiply_add_doubles(own[0].im, own[1].im, x.re, y.im);
                    multiply_add_doubles(own[0].re, own[1].re, -x.im, y.im);
                    multiply_add_doubles(own[0].im, own[1].im, x.im, y.re);
                } else if constexpr (sizeof(T) == 8) {
                    multiply_add_doubles(own[0], own[1], a[i].parts[0], b[j].parts[0]);
                } else if (i % 2 == 0) {
                    multiply_add<T>(own, &sums[i + 1][2 * j], a[i].whole, a[i + 1].whole, b[j].whole);
                }
            }
        }
    }

    // As `ThreadSums::add`.
    __device__ __forceinline__ void add(const T *&a, const T *&b, uint32_t terms) {
        Terms of_a[DEPTH / STEP][HEIGHT / 8], of_b[DEPTH / STEP][WIDTH / 8];
#pragma unroll
        for (unsigned at = 0; at < DEPTH / 4; ++at) {
            const unsigned step = at / OWN, part = at % OWN;
            const bool exists = int32_t(4 * at) < int32_t(terms - threadIdx.x % 4);
#pragma unroll
            for (unsigned i = 0; i < HEIGHT / 8; ++i) {
                of_a[step][i].parts[part] = as_factor<0>(load_or_zero(exists, past(a, left.offsets[i])), batch.conjugates);
            }
#pragma unroll
            for (unsigned j = 0; j < WIDTH / 8; ++j) {
                of_b[step][j].parts[part] = as_factor<1>(load_or_zero(exists, past(b, right.offsets[j])), batch.conjugates);
            }
            a = past(a, 4 * batch.strides[0][1]), b = past(b, 4 * batch.strides[1][0]);
        }
#pragma unroll
        for (unsigned step = 0; step < DEPTH / STEP; ++step) {
            if (step == 0 || step * STEP < terms) add_step(of_a[step], of_b[step]);
        }
    }
};
