// Products of one shape. A block brings several into shared memory, multiplies them there in tiles,
// and sends C out, so that global memory sees only wide, neighbouring accesses.

#include "staging.cuh"
#include "tiles.cuh"
#if __CUDA_ARCH__ >= 800
#include "warp_tile.cuh"
#endif

// Mirrors `Uniform` in gemm/uniform.rs.
struct Uniform {
    Scaling scaling;
    uint32_t products[2];
    Divisor inner_products;
    uint32_t inner_blocks;
    uint32_t last_block;
    uint32_t listed;
    uint32_t conjugates;
    uint32_t m, n, k;
    uint32_t tile;
    uint32_t tiles_down;
    uint32_t unused;
    Divisor tiles;
    Divisor tiles_across;
    Operand operands[3];
};

// Every thread makes every round, which lets the compiler keep one copy of the loop's state a warp.
template <typename In, typename Tile>
__device__ __forceinline__ void multiply_tiles(const Uniform &batch, Share share,
                                               const uint32_t (&firsts)[3]) {
    const Factors<In> factors(batch.scaling);
    const uint32_t tiles = batch.products[share.is_last] * batch.tiles.value;
    const uint32_t slot = slot_of<Tile>();
#pragma unroll 1
    for (uint32_t done = 0; done < tiles; done += blockDim.x / Tile::THREADS) {
        const uint32_t next = done + slot;
        uint32_t across = min(next, tiles - 1);
        const uint32_t product = batch.tiles.split(across), down = batch.tiles_across.split(across);
        uint32_t starts[3];
#pragma unroll
        for (unsigned i = 0; i < 3; ++i) starts[i] = firsts[i] + product * batch.operands[i].level_pitches[1];
        // As a branch, this costs a batch of one level next to nothing.
        if (__builtin_expect(batch.products[0] > batch.inner_products.value, 0)) {
            uint32_t inner = kept(product);
            const uint32_t outer = batch.inner_products.split(inner);
#pragma unroll
            for (unsigned i = 0; i < 3; ++i) {
                const auto &pitches = batch.operands[i].level_pitches;
                starts[i] = firsts[i] + outer * pitches[0] + inner * pitches[1];
            }
        }
        const auto staged = [&](unsigned which) {
            return Staged{starts[which], batch.operands[which].row_pitch, batch.operands[which].column_pitch};
        };
        const Place place = {
            batch.m, batch.n, down, across, batch.tiles_down, batch.tiles_across.value, next < tiles};
        Tile tile;
        tile.add(staged(0), staged(1), place, {batch.k, 0, Tile::STEP, batch.k / Tile::STEP, batch.conjugates});
        finish<In>(tile, staged(2), place, factors);
    }
}

// `table` lists the addresses of A, B and C for each product, if the batch is not evenly spaced.
template <typename In>
__device__ __forceinline__ void multiply(const Uniform &batch, const Table &table) {
    uint32_t outer = 0, inner = blockIdx.x;
    // The first test spares a batch of one level the division. The second is for a launch with no sizes.
    if (inner >= batch.inner_blocks && inner > 0) outer = inner / batch.inner_blocks, inner -= outer * batch.inner_blocks;
    const uint32_t is_last = (batch.inner_blocks > 1 ? inner : outer) == batch.last_block;
    const Share share = {outer, inner, is_last, shared_base(), batch.listed != 0};
    if (share.listed) {
        const uint64_t first = uint64_t{blockIdx.x} * batch.products[0];
#pragma unroll 1
        for (uint32_t word = threadIdx.x; word < 3 * batch.products[share.is_last]; word += blockDim.x) {
            store(share.base + 8 * word, table[3 * first + word]);
        }
        __syncthreads();
    }

#pragma unroll 1
    for (unsigned which = 0; which < 2 + batch.scaling.reads_c; ++which) {
        move_all<IN, In>(batch.operands[which], batch.operands[which].divisions[share.is_last], share);
    }
    const uint32_t firsts[3] = {share.near(batch.operands[0]), share.near(batch.operands[1]),
                                share.near(batch.operands[2])};
    await_moves();

    // The numbers are those of `Tile` in gemm/tile.rs.
    if (batch.tile == 0) multiply_tiles<In, ThreadTile<In, 1, 1>>(batch, share, firsts);
    if (batch.tile == 1) multiply_tiles<In, ThreadTile<In, 1, 4>>(batch, share, firsts);
    if (batch.tile == 2) multiply_tiles<In, ThreadTile<In, 2, 2>>(batch, share, firsts);
    if (batch.tile == 3) multiply_tiles<In, ThreadTile<In, 4, 4>>(batch, share, firsts);
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(In) == 2) {
        if (batch.tile == 4) multiply_tiles<In, WarpTile<In, 16, 16>>(batch, share, firsts);
        if (batch.tile == 5) multiply_tiles<In, WarpTile<In, 16, 32>>(batch, share, firsts);
    }
#endif
    __syncthreads();
    move_all<OUT, In>(batch.operands[2], batch.operands[2].divisions[share.is_last], share);
}

// Mirrors `Uniform::registers` in gemm/uniform.rs.
constexpr unsigned REGISTERS = sizeof(ELEMENT) == 16 ? 128 : sizeof(ELEMENT) == 8 ? 80 : 64;

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 256 / REGISTERS)
    ENTRY(const Uniform batch, const Table table) {
    multiply<ELEMENT>(batch, table);
}
