// A tile on the tensor cores, which need compute capability 8.0.

#pragma once

#include "tiles.cuh"

// A lane's terms of one row of A or one column of B, for one step: four halves, or a double.
struct Fragment {
    uint32_t words[2];

    // From `address(i)`, which is that of the term i after the lane's first.
    template <typename In, typename Address>
    __device__ __forceinline__ void gather(Address address) {
        if constexpr (sizeof(In) == 8) {
            asm("mov.b64 {%0, %1}, %2;" : "=r"(words[0]), "=r"(words[1]) : "d"(peek<In>(address(0))));
        } else {
#pragma unroll
            for (unsigned i = 0; i < 2; ++i) {
                const In low = peek<In>(address(8 * i)), high = peek<In>(address(8 * i + 1));
                asm("mov.b32 %0, {%1, %2};" : "=r"(words[i]) : "h"(low.bits), "h"(high.bits));
            }
        }
    }
};

// Loads GROUP fragments from blocks of 8 × 8 halves, for each of which eight lanes give the addresses of its
// lines. The blocks fill the first words and then the second, which is the order that `multiply_add` takes.
template <unsigned GROUP, bool IS_TRANSPOSED>
__device__ __forceinline__ void load_blocks(Fragment *group, uint32_t line) {
#define LOAD_BLOCKS(HOW)                                                                           \
    if constexpr (GROUP == 1) {                                                                    \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" HOW ".shared.b16 {%0, %1}, [%2];"             \
                     : "=r"(group[0].words[0]), "=r"(group[0].words[1])                            \
                     : "r"(line));                                                                 \
    } else {                                                                                       \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];"     \
                     : "=r"(group[0].words[0]), "=r"(group[1].words[0]), "=r"(group[0].words[1]),  \
                       "=r"(group[1].words[1])                                                     \
                     : "r"(line));                                                                 \
    }
    if constexpr (IS_TRANSPOSED) {
        LOAD_BLOCKS(".trans")
    } else {
        LOAD_BLOCKS("")
    }
#undef LOAD_BLOCKS
}

// A warp's part of A, or of the transpose of B: 8 × COUNT rows from `first`, and none past `last`. One
// instruction multiplies 8 × GROUP of them.
//
// Along the axis whose elements are neighbours, addresses differ by constants and cost no instruction. So
// they are not clamped there: a tile reads up to its own extent past the end of a line, and drops that.
template <typename In, unsigned COUNT, unsigned GROUP> struct Rows {
    static constexpr uint32_t SIZE = sizeof(In);
    Staged matrix;
    uint32_t first, last;
    Fragment fragments[COUNT];

    // The first of this lane's terms in a step.
    __device__ __forceinline__ static uint32_t own() { return threadIdx.x % 4 * (SIZE == 2 ? 2 : 1); }

    // Loads the step from term `k`, in the widest pieces that are aligned.
    __device__ __forceinline__ void load_step(uint32_t k, uint32_t last_term) {
        const uint32_t lane = threadIdx.x % LANES, term = k + own();
        const auto each = [&](auto visit) {
#pragma unroll
            for (unsigned i = 0; i < COUNT; ++i) visit(fragments[i], 8 * i);
        };
        // Where the line starts whose address this lane gives, within a group.
        const uint32_t block_row = lane / 8 % GROUP * 8, block_term = k + lane / (8 * GROUP) % 2 * 8;
        const auto each_group = [&](auto visit) {
#pragma unroll
            for (unsigned i = 0; i < COUNT; i += GROUP) visit(fragments + i, 8 * i + block_row);
        };
        const auto row = [&](uint32_t index) {
            return matrix.address + min(first + index, last) * matrix.row_pitch;
        };
        const auto column = [&](uint32_t index) {
            return matrix.address + min(index, last_term) * matrix.column_pitch;
        };
        if (matrix.column_pitch != SIZE) {
            if (SIZE == 2 && (matrix.address | matrix.column_pitch) % 16 == 0) {
                const uint32_t line = column(block_term + lane % 8) + first * SIZE;
                each_group([&](Fragment *group, uint32_t down) {
                    load_blocks<GROUP, true>(group, line + down * SIZE);
                });
            } else {
                const uint32_t along = (first + lane / 4) * SIZE;
                each([&](Fragment &it, uint32_t down) {
                    it.gather<In>([&](uint32_t i) { return column(term + i) + along + down * SIZE; });
                });
            }
        } else if (SIZE == 2 && (matrix.address | matrix.row_pitch) % 16 == 0) {
            each_group([&](Fragment *group, uint32_t down) {
                load_blocks<GROUP, false>(group, row(down + lane % 8) + block_term * SIZE);
            });
        } else if (SIZE == 2 && (matrix.address | matrix.row_pitch) % 4 == 0) {
            each([&](Fragment &it, uint32_t down) {
                load(it.words[0], row(down + lane / 4) + term * SIZE);
                load(it.words[1], row(down + lane / 4) + term * SIZE + 16);
            });
        } else {
            each([&](Fragment &it, uint32_t down) {
                it.gather<In>([&](uint32_t i) { return row(down + lane / 4) + term * SIZE + i * SIZE; });
            });
        }
    }

    // Zeroes all but the first `terms` of the step.
    __device__ __forceinline__ void cut_off(uint32_t terms) {
        const int32_t left = terms - own();
#pragma unroll
        for (int32_t i = 0; i < 2; ++i) {
            const uint32_t halves = left > 8 * i + 1 ? ~0u : left > 8 * i ? 0xffffu : 0;
            const uint32_t mask = SIZE == 2 ? halves : left > 0 ? ~0u : 0;
#pragma unroll
            for (unsigned row = 0; row < COUNT; ++row) fragments[row].words[i] &= mask;
        }
    }
};

// Adds 8 rows times 8 columns to two sums in each lane.
__device__ __forceinline__ void multiply_add_doubles(f64 &first, f64 &second, f64 left, f64 right) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(first), "+d"(second)
                 : "d"(left), "d"(right));
}

// Adds 16 rows times 8 columns to two rows of two sums in each lane.
template <typename In>
__device__ __forceinline__ void multiply_add(Sum<In> *upper, Sum<In> *lower, Fragment top,
                                             Fragment bottom, Fragment right) {
#define MULTIPLY_ADD(TYPE)                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                  \
                 : "r"(top.words[0]), "r"(bottom.words[0]), "r"(top.words[1]),                     \
                   "r"(bottom.words[1]), "r"(right.words[0]), "r"(right.words[1]))
    if constexpr (sizeof(In) == 8) {
        const auto whole = [](Fragment it) { return __hiloint2double(it.words[1], it.words[0]); };
        multiply_add_doubles(upper[0], upper[1], whole(top), whole(right));
        multiply_add_doubles(lower[0], lower[1], whole(bottom), whole(right));
    } else if constexpr (IS_BF16<In>) {
        MULTIPLY_ADD("bf16");
    } else {
        MULTIPLY_ADD("f16");
    }
#undef MULTIPLY_ADD
}

// A warp sums HEIGHT × WIDTH elements.
template <typename In, unsigned HEIGHT_, unsigned WIDTH_> struct WarpTile {
    static constexpr unsigned THREADS = LANES, STEP = 32 / sizeof(In);
    static constexpr unsigned HEIGHT = HEIGHT_, WIDTH = WIDTH_;
    static constexpr unsigned ROWS = HEIGHT / 8, COLUMNS = WIDTH / 4;
    Sum<In> sums[ROWS][COLUMNS] = {};

    __device__ __forceinline__ void add(Staged a, Staged b, const Place &place, Terms terms) {
        Rows<In, HEIGHT / 8, 2> left = {a, place.down * HEIGHT, place.m - 1};
        Rows<In, WIDTH / 8, 1> right = {
            {b.address, b.column_pitch, b.row_pitch}, place.across * WIDTH, place.n - 1};
#pragma unroll 1
        for (uint32_t k = terms.first; k < terms.depth; k += terms.stride) {
            left.load_step(k, terms.depth - 1);
            right.load_step(k, terms.depth - 1);
            if (k + STEP > terms.depth) {
                left.cut_off(terms.depth - k);
                right.cut_off(terms.depth - k);
            }
#pragma unroll
            for (unsigned at = 0; at < HEIGHT / 16 * (WIDTH / 8); ++at) {
                const unsigned i = at / (WIDTH / 8) * 2, j = at % (WIDTH / 8);
                multiply_add<In>(&sums[i][2 * j], &sums[i + 1][2 * j], left.fragments[i],
                                 left.fragments[i + 1], right.fragments[j]);
            }
        }
    }

    // As `ThreadTile::each_sum`.
    template <typename Out, typename Visit>
    __device__ __forceinline__ void each_sum(Staged c, const Place &place, Visit visit) {
        const uint32_t row = place.down * HEIGHT + threadIdx.x % LANES / 4;
        const uint32_t column = place.across * WIDTH + threadIdx.x % 4 * 2;
        const uint32_t start = c.address + row * c.row_pitch + column * c.column_pitch;
        const int32_t rows = place.wanted ? place.m - row : 0, columns = place.n - column;
        const auto each = [&](uint32_t row_pitch, uint32_t column_pitch) {
#pragma unroll
            for (int32_t i = 0; i < ROWS; ++i) {
                const int32_t limit = 8 * i < rows ? columns : 0;
#pragma unroll
                for (int32_t j = 0; j < COLUMNS; ++j) {
                    const int32_t across = j / 2 * 8 + j % 2;
                    visit(across < limit, start + 8 * i * row_pitch + across * column_pitch,
                          sums[i][j]);
                }
            }
        };
        if (c.column_pitch == sizeof(Out)) {
            each(c.row_pitch, sizeof(Out));
        } else {
            each(sizeof(Out), c.column_pitch);
        }
    }
};
