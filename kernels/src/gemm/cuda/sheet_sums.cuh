// A block's sums in the routed kernel: on the tensor cores for 16-bit inputs from compute capability 8.0, and
// otherwise by fused multiply-adds.
//
// Either way a sum is one chain in the order of k, which no other thread shares. That is why a row's bits do not
// depend on the sheet, or on the other rows.

#pragma once

#include <type_traits>

#include "stages.cuh"
#if __CUDA_ARCH__ >= 800
#include "warp_tile.cuh"
#endif

constexpr unsigned WARPS = THREADS / LANES;

// Finished sums lie in shared memory by rows of this many bytes, which keeps a warp's stores in different banks.
constexpr unsigned SUMS_PITCH = (COLUMNS + 8) * sizeof(Sum<In>);

// Lanes take columns in turn, and warps take rows in turn.
struct LaneSums {
    static constexpr unsigned HEIGHT = ROWS / WARPS, WIDTH = COLUMNS / LANES;
    uint32_t warp;
    bool has_columns;
    Sum<In> sums[HEIGHT][WIDTH] = {};

    union Terms {
        uint4 whole;
        In parts[PER_UNIT];
    };

    // `right(terms, j, unit)` loads a unit's terms of this lane's column number `j`.
    template <typename Right>
    __device__ __forceinline__ void add_with(uint32_t stage, Right right) {
        const uint32_t own = swizzle(TERM_SHIFT, warp, 0);
#pragma unroll(HEIGHT * WIDTH * PER_UNIT > 16 ? 1 : 4)
        for (uint32_t unit = 0; unit < DEPTH / PER_UNIT; ++unit) {
            Terms of_weights[WIDTH];
#pragma unroll
            for (unsigned j = 0; j < WIDTH; ++j) right(of_weights[j], j, unit);
#pragma unroll
            for (unsigned i = 0; i < HEIGHT; ++i) {
                Terms left;
                load(left.whole, stage + moved(own ^ swizzle(TERM_SHIFT, 0, unit), swizzle(TERM_SHIFT, WARPS * i, 0)));
#pragma unroll
                for (unsigned at = 0; at < PER_UNIT * WIDTH; ++at) {
                    const unsigned term = at / WIDTH, j = at % WIDTH;
                    sums[i][j] = fma(widen(left.parts[term]), widen(of_weights[j].parts[term]), sums[i][j]);
                }
            }
        }
    }

    __device__ __forceinline__ void add(uint32_t stage, uint32_t rows) {
        if (warp >= rows) return;
        const uint32_t lane = threadIdx.x % LANES, weights = stage + ROW_UNITS * UNIT;
        if (has_columns) {
            const uint32_t own = swizzle(TERM_SHIFT, lane, 0);
            add_with(stage, [&](Terms &terms, unsigned j, uint32_t unit) {
                const uint32_t first = own ^ swizzle(TERM_SHIFT, 0, unit);
                load(terms.whole, weights + moved(first, swizzle(TERM_SHIFT, LANES * j, 0)));
            });
        } else {
            const uint32_t own = swizzle(COLUMN_SHIFT, 0, lane / PER_UNIT) + lane % PER_UNIT * sizeof(In);
            add_with(stage, [&](Terms &terms, unsigned j, uint32_t unit) {
                const uint32_t first = own ^ swizzle(COLUMN_SHIFT, unit * PER_UNIT, 0);
#pragma unroll
                for (unsigned at = 0; at < PER_UNIT; ++at) {
                    const uint32_t by = swizzle(COLUMN_SHIFT, at, LANES / PER_UNIT * j);
                    load(terms.parts[at], weights + moved(first, by));
                }
            });
        }
    }

    __device__ __forceinline__ void put(uint32_t near) const {
        near += warp * SUMS_PITCH + threadIdx.x % LANES * sizeof(Sum<In>);
#pragma unroll
        for (unsigned at = 0; at < HEIGHT * WIDTH; ++at) {
            const unsigned i = at / WIDTH, j = at % WIDTH;
            store(near + WARPS * i * SUMS_PITCH + LANES * j * sizeof(Sum<In>), sums[i][j]);
        }
    }
};

// Stores sums that are laid out as the tensor cores have them. The warp's groups of 16 rows are `apart`.
template <unsigned GROUPS, unsigned WIDTH>
__device__ __forceinline__ void put_fragments(const f32 (&sums)[GROUPS][WIDTH][4], uint32_t near,
                                              unsigned apart) {
    near += threadIdx.x % LANES / 4 * SUMS_PITCH + threadIdx.x % 4 * 2 * sizeof(f32);
#pragma unroll
    for (unsigned at = 0; at < GROUPS * WIDTH * 2; ++at) {
        const unsigned i = at / 2 / WIDTH, j = at / 2 % WIDTH, half = at % 2;
        const uint32_t pair = near + (apart * i + 8 * half) * SUMS_PITCH + 8 * j * sizeof(f32);
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(pair), "f"(sums[i][j][2 * half]),
                     "f"(sums[i][j][2 * half + 1]));
    }
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
// The block's four warps multiply 64 rows by 128 columns in one instruction, which reads shared memory itself.
// It rounds as `multiply_add` does.
struct Sums {
    static_assert(WARPS == 4 && COLUMNS == 128 && DEPTH == 64 && sizeof(In) == 2);
    static constexpr unsigned GROUPS = ROWS / 64;
    uint32_t warp;
    bool has_columns;
    f32 sums[GROUPS][COLUMNS / 8][4] = {};

    // Describes swizzled blocks from `near` on: 1 KiB apart along the lines, and `apart` across them.
    __device__ __forceinline__ static uint64_t describe(uint32_t near, uint64_t apart) {
        return uint64_t{1} << 62 | apart >> 4 << 32 | 1024 >> 4 << 16 | (near & 0x3ffff) >> 4;
    }

    template <bool IS_TRANSPOSED>
    __device__ __forceinline__ static void start(f32 (&own)[COLUMNS / 8][4], uint64_t left, uint64_t right) {
#define FOUR(J) "+f"(own[J][0]), "+f"(own[J][1]), "+f"(own[J][2]), "+f"(own[J][3])
#define SIXTEEN(J) FOUR(J), FOUR(J + 1), FOUR(J + 2), FOUR(J + 3)
#define MULTIPLY_ADD(TYPE)                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE " "                  \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "    \
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "     \
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, "     \
                 "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, "     \
                 "%62, %63}, "                                                                     \
                 "%64, %65, 1, 1, 1, 0, %66;"                                                      \
                 : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)                                 \
                 : "l"(left), "l"(right), "n"(int{IS_TRANSPOSED}))
        if constexpr (IS_BF16<In>) {
            MULTIPLY_ADD("bf16");
        } else {
            MULTIPLY_ADD("f16");
        }
#undef MULTIPLY_ADD
#undef SIXTEEN
#undef FOUR
    }

    template <bool IS_TRANSPOSED> __device__ __forceinline__ void add_as(uint32_t stage, uint32_t rows) {
        constexpr uint32_t SHIFT = IS_TRANSPOSED ? COLUMN_SHIFT : TERM_SHIFT;
        const uint64_t left = describe(stage, swizzle(TERM_SHIFT, 8, 0));
        const uint64_t right = describe(stage + ROW_UNITS * UNIT, swizzle(SHIFT, 8, 0));
#pragma unroll
        for (unsigned i = 0; i < GROUPS; ++i) {
            if (i > 0 && 64 * i >= rows) break;
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
            for (unsigned step = 0; step < DEPTH / 16; ++step) {
                const uint32_t by = IS_TRANSPOSED ? swizzle(SHIFT, 16 * step, 0) : 2 * step * UNIT;
                start<IS_TRANSPOSED>(sums[i], left + swizzle(TERM_SHIFT, 64 * i, 2 * step) / UNIT,
                                     right + by / UNIT);
            }
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        }
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    }

    __device__ __forceinline__ void add(uint32_t stage, uint32_t rows) {
        has_columns ? add_as<false>(stage, rows) : add_as<true>(stage, rows);
    }

    __device__ __forceinline__ void put(uint32_t near) const {
        put_fragments(sums, near + 16 * warp * SUMS_PITCH, 64);
    }
};
#elif __CUDA_ARCH__ >= 800
// A warp has a band of columns, and all the rows. It skips the groups of 16 that its tile lacks.
template <typename T> struct TensorSums {
    static constexpr unsigned GROUPS = ROWS / 16, WIDTH = COLUMNS / 8 / WARPS, STEPS = DEPTH / 16;
    f32 sums[GROUPS][WIDTH][4] = {};
    // The warp's first group of eight columns.
    uint32_t band;
    bool has_columns;
    // Each lane gives `load_blocks` the address of one line of one of four blocks.
    uint32_t in_rows, in_weights;

    __device__ __forceinline__ TensorSums(uint32_t warp, bool has_columns)
        : band(warp * WIDTH), has_columns(has_columns) {
        const uint32_t lane = threadIdx.x % LANES;
        in_rows = kept(swizzle(TERM_SHIFT, lane % 16, lane / 16));
        in_weights = kept(has_columns ? swizzle(TERM_SHIFT, 8 * band + lane % 8, lane / 8)
                                      : swizzle(COLUMN_SHIFT, lane, band));
    }

    // One load takes two steps of eight columns. Its blocks follow each other along k, which puts the two words of
    // a step in neighbouring registers.
    template <bool IS_TRANSPOSED>
    __device__ __forceinline__ void load_weights(Fragment (&right)[WIDTH][STEPS], uint32_t near) const {
#pragma unroll
        for (unsigned at = 0; at < WIDTH * STEPS / 2; ++at) {
            const unsigned j = at % WIDTH, step = at / WIDTH * 2;
            const uint32_t by =
                IS_TRANSPOSED ? swizzle(COLUMN_SHIFT, 16 * step, j) : swizzle(TERM_SHIFT, 8 * j, 2 * step);
            Fragment pair[2];
            load_blocks<2, IS_TRANSPOSED>(pair, near + moved(in_weights, by));
            right[j][step] = {pair[0].words[0], pair[1].words[0]};
            right[j][step + 1] = {pair[0].words[1], pair[1].words[1]};
        }
    }

    __device__ __forceinline__ void add(uint32_t stage, uint32_t rows) {
        const uint32_t weights = stage + ROW_UNITS * UNIT;
        Fragment right[WIDTH][STEPS];
        has_columns ? load_weights<false>(right, weights) : load_weights<true>(right, weights);
#pragma unroll
        for (unsigned i = 0; i < GROUPS; ++i) {
            if (i > 0 && 16 * i >= rows) return;
#pragma unroll
            for (unsigned step = 0; step < STEPS; ++step) {
                Fragment left[2];
                load_blocks<2, false>(left, stage + moved(in_rows, swizzle(TERM_SHIFT, 16 * i, 2 * step)));
#pragma unroll
                for (unsigned j = 0; j < WIDTH; ++j) {
                    multiply_add<T>(sums[i][j], sums[i][j] + 2, left[0], left[1], right[j][step]);
                }
            }
        }
    }

    __device__ __forceinline__ void put(uint32_t near) const {
        put_fragments(sums, near + 8 * band * sizeof(f32), 16);
    }
};

using Sums = std::conditional_t<sizeof(In) == 2, TensorSums<In>, LaneSums>;
#else
using Sums = LaneSums;
#endif
