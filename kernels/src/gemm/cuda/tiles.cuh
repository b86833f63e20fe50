// Multiplies one tile of a product whose matrices are in shared memory.
//
// Elements are gathered one by one, so any pitch and alignment will do. What a tile sums past the edge
// of C is not stored.

#pragma once

#include "shared.cuh"

// One matrix in shared memory. For a warp's tile, one of its pitches is the size of an element.
struct Staged {
    uint32_t address;
    uint32_t row_pitch;
    uint32_t column_pitch;
};

// A tile's place in a result of m × n.
struct Place {
    uint32_t m, n;
    uint32_t down, across;
    uint32_t tiles_down, tiles_across;
    // If not, the thread has run past the block's last tile, and only keeps its warp together.
    bool wanted;
};

// The terms that one part of a sum takes, out of `depth`: a step at `first`, and at each `stride` from
// there. Every part has `steps` whole ones, and some have one more, which may be short.
struct Terms {
    uint32_t depth;
    uint32_t first, stride, steps;
    // As in `Shape` of gemm/mod.rs.
    uint32_t conjugates;
};

// A thread sums HEIGHT × WIDTH elements, in the order of k. The threads of a product take rows and
// columns in turn, so that neighbours read neighbouring banks, and repeat the last.
template <typename In, unsigned HEIGHT_, unsigned WIDTH_> struct ThreadTile {
    static constexpr unsigned THREADS = 1, STEP = 1, HEIGHT = HEIGHT_, WIDTH = WIDTH_;
    // A thread's sums.
    static constexpr unsigned ROWS = HEIGHT, COLUMNS = WIDTH;
    Sum<In> sums[ROWS][COLUMNS] = {};

    __device__ __forceinline__ static uint32_t row(const Place &place, unsigned i) {
        return place.down + i * place.tiles_down;
    }

    __device__ __forceinline__ static uint32_t column(const Place &place, unsigned j) {
        return place.across + j * place.tiles_across;
    }

    __device__ __forceinline__ void add(Staged a, Staged b, const Place &place, Terms terms) {
        uint32_t lefts[ROWS], rights[COLUMNS];
        a.address += terms.first * a.column_pitch;
        b.address += terms.first * b.row_pitch;
#pragma unroll
        for (unsigned i = 0; i < ROWS; ++i) {
            lefts[i] = a.address + min(row(place, i), place.m - 1) * a.row_pitch;
        }
#pragma unroll
        for (unsigned j = 0; j < COLUMNS; ++j) {
            rights[j] = b.address + min(column(place, j), place.n - 1) * b.column_pitch;
        }

        uint32_t along_a = 0, along_b = 0;
        const auto step = [&] {
            Sum<In> right[COLUMNS];
#pragma unroll
            for (unsigned j = 0; j < COLUMNS; ++j) {
                right[j] = as_factor<1>(widen(peek<In>(rights[j] + along_b)), terms.conjugates);
            }
#pragma unroll
            for (unsigned i = 0; i < ROWS; ++i) {
                const Sum<In> value = as_factor<0>(widen(peek<In>(lefts[i] + along_a)), terms.conjugates);
#pragma unroll
                for (unsigned j = 0; j < COLUMNS; ++j) sums[i][j] = fma(value, right[j], sums[i][j]);
            }
            along_a += terms.stride * a.column_pitch;
            along_b += terms.stride * b.row_pitch;
        };
#pragma unroll(IS_COMPLEX<In> && ROWS * COLUMNS >= 8 ? 1 : 2)
        for (uint32_t left = terms.steps; left != 0; --left) step();
        if (terms.first + terms.steps * terms.stride < terms.depth) step();
    }

    // Calls `visit` for each sum, with whether it is inside the result, and its cell in a `c` of `Out`.
    template <typename Out, typename Visit>
    __device__ __forceinline__ void each_sum(Staged c, const Place &place, Visit visit) {
#pragma unroll
        for (unsigned i = 0; i < ROWS; ++i) {
            const uint32_t start = c.address + row(place, i) * c.row_pitch;
            const uint32_t n = place.wanted && row(place, i) < place.m ? place.n : 0;
#pragma unroll
            for (unsigned j = 0; j < COLUMNS; ++j) {
                visit(column(place, j) < n, start + column(place, j) * c.column_pitch, sums[i][j]);
            }
        }
    }
};

// Which of the block's tiles of one round this thread works on. The shuffle shows the compiler that a warp's
// lanes agree, and so that it never diverges.
template <typename Tile> __device__ __forceinline__ uint32_t slot_of() {
    return Tile::THREADS == 1 ? threadIdx.x : __shfl_sync(~0u, threadIdx.x / LANES, 0);
}

// `Scaling`, in the type of the sums.
template <typename In> struct Factors {
    Sum<In> alpha, beta;
    bool reads_c;
    uint32_t c_bytes;

    __device__ __forceinline__ explicit Factors(const Scaling &scaling)
        : alpha(scaling.alpha.as<In>()), beta(scaling.beta.as<In>()), reads_c(scaling.reads_c != 0),
          c_bytes(sizeof(In) == 2 ? scaling.c_bytes : sizeof(In)) {}
};

// Scales a tile's sums and stores them in C.
template <typename In, typename Tile>
__device__ __forceinline__ void finish(Tile &tile, Staged c, const Place &place,
                                       const Factors<In> &factors) {
#pragma unroll
    for (unsigned at = 0; at < Tile::ROWS * Tile::COLUMNS; ++at) {
        Sum<In> &sum = tile.sums[at / Tile::COLUMNS][at % Tile::COLUMNS];
        sum = sum * factors.alpha;
    }
    with_output<In>(factors.c_bytes, [&](auto zero) {
        using Out = decltype(zero);
        if (factors.reads_c) {
            tile.template each_sum<Out>(c, place, [&](bool inside, uint32_t cell, Sum<In> &sum) {
                sum = fma(factors.beta, widen(peek_if<Out>(inside, cell)), sum);
            });
        }
        tile.template each_sum<Out>(c, place, [&](bool inside, uint32_t cell, Sum<In> sum) {
            store_if(inside, cell, narrow<Out>(sum));
        });
    });
}
