// Rows times the matrices that their ids name. A block takes a sheet of the result: the rows of one tile, which
// sort.cu has made, by a band of columns. Their terms come through a ring of stages in shared memory.
//
// The macros ENTRY, ELEMENT and SHEET_* make one kernel of this for each type and sheet.

#include "sheet_sums.cuh"

// Neighbouring blocks take the same band of this many tiles, so that they find its weights in the L2 cache.
constexpr unsigned TILES_AT_ONCE = 8;

// The blocks that a multiprocessor has registers for.
constexpr unsigned BLOCKS = ROWS > 64 ? 2 : sizeof(In) == 8 ? 3 : 4;

// Mirrors `Routed` in gemm/routed.rs.
struct Routed {
    Scaling scaling;
    uint64_t x, weights, y;
    uint64_t total, tiles, order;
    uint64_t matrix_step;
    uint32_t strides[3][2];
    uint32_t n, k, fan_out, matrices;
    uint32_t most_tiles, bands;
    uint8_t is_wide[3];
    uint8_t has_columns;
    uint32_t unused;
};

// Shared memory starts with the address of each of the tile's rows, in x and then in y.
constexpr unsigned TABLE_BYTES = 2 * ROWS * sizeof(uint64_t);

// What a block writes, and where its sums are.
struct Sheet {
    uint32_t table, sums;
    uint32_t rows, columns;
    Sum<In> alpha, beta;
    bool reads_y;

    __device__ __forceinline__ uint64_t row_of_y(uint32_t row) const {
        return peek<uint64_t>(table + (ROWS + row) * sizeof(uint64_t));
    }

    // Writes PIECE neighbouring elements at a time, from column `first` on, while they are whole.
    template <typename Out, unsigned PIECE>
    __device__ __forceinline__ void write(uint32_t first, uint32_t step) const {
        struct alignas(PIECE * sizeof(Out)) Piece {
            Out parts[PIECE];
        };
        constexpr unsigned ACROSS = COLUMNS / PIECE, DOWN = THREADS / ACROSS;
        constexpr unsigned AT_ONCE = PIECE == 1 ? 1 : ROWS / DOWN < 4 ? ROWS / DOWN : 4;
        static_assert(ACROSS * PIECE == COLUMNS && ACROSS <= THREADS && AT_ONCE > 0);
        const uint32_t column = first + threadIdx.x % ACROSS * PIECE;
        if (column + PIECE > columns) return;
#pragma unroll 1
        for (uint32_t top = threadIdx.x / ACROSS; top < rows; top += AT_ONCE * DOWN) {
            Piece *cells[AT_ONCE], old[AT_ONCE] = {};
#pragma unroll
            for (unsigned i = 0; i < AT_ONCE; ++i) {
                const uint64_t along = uint64_t{column} * step * sizeof(Out);
                cells[i] = global<Piece>(row_of_y(top + i * DOWN) + along);
                if (reads_y && top + i * DOWN < rows) old[i] = *cells[i];
            }
#pragma unroll
            for (unsigned i = 0; i < AT_ONCE; ++i) {
                union {
                    uint4 whole;
                    Sum<In> parts[UNIT / sizeof(Sum<In>)];
                } own;
                const uint32_t near = sums + (top + i * DOWN) * SUMS_PITCH + column * sizeof(Sum<In>);
                PIECE == 1 ? load(own.parts[0], near) : load(own.whole, near);
                Piece piece;
#pragma unroll
                for (unsigned at = 0; at < PIECE; ++at) {
                    // Sheets pad a sum with more or fewer zeros, which shows only in the sign of a zero.
                    const Sum<In> sum = alpha * (own.parts[at] + 0);
                    piece.parts[at] = narrow<Out>(reads_y ? fma(beta, widen(old[i].parts[at]), sum) : sum);
                }
                if (top + i * DOWN < rows) *cells[i] = piece;
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) ENTRY(const Routed batch) {
    if (batch.bands == 0) return;
    const uint32_t top = blockIdx.x / batch.bands / TILES_AT_ONCE * TILES_AT_ONCE;
    const uint32_t rest = blockIdx.x - top * batch.bands;
    const uint32_t together = min(batch.most_tiles - top, TILES_AT_ONCE);
    const uint32_t tile = top + rest % together, column = rest / together * COLUMNS;

    // These loads go out together. What the sort has not written is dropped below.
    const auto word = [](uint64_t words, uint32_t index) {
        return load_or_zero(true, guarded<const uint32_t>(words) + index);
    };
    const uint32_t total = word(batch.total, 0), row = word(batch.order, tile * ROWS + threadIdx.x % ROWS);
    const uint32_t matrix = word(batch.tiles, 2 * tile), rows = word(batch.tiles, 2 * tile + 1);
    if (tile >= total) return;
    const uint32_t columns = min(batch.n - column, COLUMNS), k = matrix < batch.matrices ? batch.k : 0;

    const uint32_t table = shared_base(), ring = table + TABLE_BYTES;
    const auto &strides = batch.strides;
    if (threadIdx.x < rows) {
        const uint64_t in_x = uint64_t{row / batch.fan_out} * strides[0][0];
        const uint64_t in_y = uint64_t{row} * strides[2][0] + uint64_t{column} * strides[2][1];
        store(table + threadIdx.x * 8, batch.x + in_x * sizeof(In));
        store(table + (ROWS + threadIdx.x) * 8, batch.y + in_y * batch.scaling.c_bytes);
    }
    __syncthreads();

    const bool has_columns = batch.has_columns;
    const uint64_t band = matrix * batch.matrix_step + uint64_t{column} * strides[1][1];
    const RowFeed x(table, rows, strides[0][1], batch.is_wide[0]);
    WeightFeed weights = {batch.weights + band * sizeof(In), columns, strides[1][0], strides[1][1],
                          has_columns, batch.is_wide[1] != 0};

    // The first rounds only fill the ring.
    constexpr uint32_t LEAD = (STAGES - 1) * DEPTH;
    Sums sums = {__shfl_sync(~0u, threadIdx.x / LANES, 0), has_columns};
    uint32_t vacant = ring;
#pragma unroll 1
    for (uint32_t ahead = 0; ahead < k + LEAD; ahead += DEPTH) {
        if (ahead >= LEAD) await_stage();
        if (ahead < k) {
            const uint32_t terms = min(k - ahead, DEPTH);
            weights.fetch(vacant + ROW_UNITS * UNIT, terms);
            x.fetch(vacant, ahead, terms);
        }
        if constexpr (HAS_ASYNC_COPIES) asm volatile("cp.async.commit_group;");
        vacant = vacant == ring + (STAGES - 1) * STAGE_BYTES ? ring : vacant + STAGE_BYTES;
        if (ahead >= LEAD) sums.add(vacant, rows);
    }

    // The sums go where the ring was.
    __syncthreads();
    sums.put(ring);
    __syncthreads();
    // An infinite alpha times an empty sum is still nothing.
    const Sum<In> alpha = k == 0 ? 0 : batch.scaling.alpha.as<In>(), beta = batch.scaling.beta.as<In>();
    const Sheet sheet = {table, ring, rows, columns, alpha, beta, batch.scaling.reads_c != 0};
    with_output<In>(batch.scaling.c_bytes, [&](auto element) {
        constexpr unsigned PIECE = UNIT / sizeof(Sum<In>);
        if (batch.is_wide[2]) sheet.write<decltype(element), PIECE>(0, 1);
        sheet.write<decltype(element), 1>(batch.is_wide[2] ? columns / PIECE * PIECE : 0, strides[2][1]);
    });
}
