// Sums of products whose factors two lists of indices name. A thread or a warp owns a tile of one result, and adds
// its terms in the order listed. It leaves the reuse of matrices to the caches.
//
// The macros ENTRY, ELEMENT and TILE_SIDE make one kernel of this for each type and tile.

#include <type_traits>

#include "indexed_tiles.cuh"

using Tile = std::conditional_t<HEIGHT < 8, ThreadSums<In>, WarpSums<In>>;

// The largest blocks that a multiprocessor has registers for.
constexpr unsigned BLOCKS = IS_COMPLEX<In> ? (sizeof(In) == 8 ? 4 : 3) - HEIGHT / 16
                            : HEIGHT == 32 ? 2 + sizeof(In) / 4
                            : HEIGHT == 24 ? 3
                            : HEIGHT == 8  ? 6
                            : sizeof(In) < (HEIGHT == 16 ? 4 : 8) ? 5 : 4;

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS) ENTRY(const Indexed batch) {
    const uint32_t own = Tile::THREADS == 1 ? threadIdx.x : __shfl_sync(~0u, threadIdx.x / LANES, 0);
    const uint64_t slot = uint64_t{blockIdx.x} * (blockDim.x / Tile::THREADS) + own;
    const uint32_t tiles = batch.tiles_down * batch.tiles_across;
    const uint32_t result = tiles <= 1 ? slot : slot / tiles, place = slot - uint64_t{result} * tiles;
    if (result >= batch.counts[2]) return;

    uint32_t next = result, end = result + 1;
    if (batch.ends != 0) {
        const uint32_t *ends = global<const uint32_t>(batch.ends);
        next = result == 0 ? 0 : ends[result - 1], end = ends[result];
    }
    // Each term's indices are asked for while the one before is loaded.
    const auto indices = [&] {
        return uint2{load_or_zero(next < end, past(guarded<const uint32_t>(batch.left), next)),
                     load_or_zero(next < end, past(guarded<const uint32_t>(batch.right), next))};
    };
    uint2 coming = indices();

    const uint32_t down = tiles == 1 ? 0 : place / batch.tiles_across;
    Tile tile = {batch, down, place - down * batch.tiles_across};
    bool has_terms = false;
#pragma unroll 1
    while (next < end) {
        const uint2 term = coming;
        ++next, coming = indices();
        const bool exists = term.x < batch.counts[0] && term.y < batch.counts[1];
        // The vote shows the compiler that a warp's lanes agree.
        if (!(Tile::THREADS == 1 ? exists : __all_sync(~0u, exists))) continue;
        has_terms = true;
        const In *a = guarded<const In>(batch.addresses[0]) + term.x * batch.steps[0];
        const In *b = guarded<const In>(batch.addresses[1]) + term.y * batch.steps[1];
#pragma unroll 1
        for (int32_t terms = batch.k; terms > 0; terms -= DEPTH) tile.add(a, b, terms);
    }

    // An infinite alpha times an empty sum is still nothing.
    const Sum<In> alpha = has_terms ? batch.scaling.alpha.as<In>() : Sum<In>{};
    const Sum<In> beta = batch.scaling.beta.as<In>();
    with_output<In>(batch.scaling.c_bytes, [&](auto element) {
        using Out = decltype(element);
        Out *c = guarded<Out>(batch.addresses[2]) + result * batch.steps[2];
#pragma unroll
        for (unsigned i = 0; i < Tile::ROWS; ++i) {
            if (tile.row(i) >= batch.m) return;
            Out *line = past(c, tile.row(i) * batch.strides[2][0]);
            const auto cell = [&](unsigned j) { return past(line, tile.column(j) * batch.strides[2][1]); };
            const uint32_t read = batch.scaling.reads_c ? batch.n : 0;
            Out old[Tile::COLUMNS];
#pragma unroll
            for (unsigned j = 0; j < Tile::COLUMNS; ++j) old[j] = load_or_zero(tile.column(j) < read, cell(j));
#pragma unroll
            for (unsigned j = 0; j < Tile::COLUMNS; ++j) {
                const Sum<In> sum = fma(beta, widen(old[j]), alpha * tile.sums[i][j]);
                store_far_if(tile.column(j) < batch.n, cell(j), narrow<Out>(sum));
            }
        }
    });
}
