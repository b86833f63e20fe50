// The routed kernel's stages in shared memory, and how they are filled.
//
// A stage holds DEPTH terms of the tile's rows, and then of its columns of the weights. Each is lines of 16-byte
// units, in the order that global memory has them. Terms past the end of the sum are zeros.

#pragma once

// The swizzle repeats after this many bytes, and `wgmma` takes it from the address.
#define SHARED_ALIGNMENT 1024

#include "guarded.cuh"
#include "shared.cuh"

using In = ELEMENT;

// These mirror `Sheet` in gemm/routed.rs.
constexpr unsigned ROWS = SHEET_ROWS, COLUMNS = SHEET_COLUMNS, DEPTH = SHEET_LINE_BYTES / sizeof(In);
constexpr unsigned STAGES = 3, THREADS = 128;

constexpr unsigned UNIT = 16, PER_UNIT = UNIT / sizeof(In);
constexpr unsigned ROW_UNITS = ROWS * DEPTH / PER_UNIT, WEIGHT_UNITS = COLUMNS * DEPTH / PER_UNIT;
constexpr unsigned STAGE_BYTES = (ROW_UNITS + WEIGHT_UNITS) * UNIT;

// The units in a line of terms, and in a line of columns, as powers of two.
constexpr unsigned TERM_SHIFT = __builtin_ctz(DEPTH / PER_UNIT);
constexpr unsigned COLUMN_SHIFT = __builtin_ctz(COLUMNS / PER_UNIT);

// Where a unit lies. Long lines are cut into blocks of eight lines by eight units, as `wgmma` wants them. Units
// trade places so that the same one of eight lines falls in eight different banks.
__device__ __forceinline__ constexpr uint32_t swizzle(uint32_t shift, uint32_t line, uint32_t unit) {
    const uint32_t index = shift <= 3 ? (line << shift) + unit
                                      : ((line & ~7) << shift) + (unit & ~7) * 8 + line % 8 * 8 + unit % 8;
    return (index ^ (index >> 3 & 7)) * UNIT;
}

// The place of the sum of two positions that have no bit in common. The second is a constant, and in this form
// most of it goes into the instruction.
__device__ __forceinline__ uint32_t moved(uint32_t place, uint32_t by) {
    return (place ^ (by & 127)) + (by & ~127);
}

// How the block's threads share out LINES lines of 2^SHIFT units. A thread's units lie multiples of eight lines
// and eight units apart, so their places in shared memory differ by constants.
template <unsigned LINES, unsigned SHIFT> struct Walk {
    static constexpr unsigned UNITS = 1 << SHIFT, ACROSS = UNITS < 8 ? UNITS : 8, DOWN = THREADS / ACROSS;
    static constexpr unsigned PASSES = LINES / DOWN;
    static_assert(LINES % DOWN == 0 && DOWN % 8 == 0);

    __device__ __forceinline__ static uint32_t line() { return threadIdx.x / ACROSS; }
    __device__ __forceinline__ static uint32_t unit() { return threadIdx.x % ACROSS; }

    // Starts copying whole, aligned units. `own(pass)` is the address of the thread's first unit in a pass. Past
    // `lines` and `units`, terms become zeros, and rows or columns stay as they were.
    template <bool LINES_ARE_TERMS, typename Own>
    __device__ __forceinline__ static void copy(uint32_t near, uint32_t lines, uint32_t units, Own own) {
        near += swizzle(SHIFT, line(), unit());
        const int32_t lines_left = lines - line(), units_left = units - unit();
#pragma unroll
        for (int32_t pass = 0; pass < PASSES; ++pass) {
            const uint64_t far = own(pass);
#pragma unroll
            for (int32_t along = 0; along < UNITS; along += ACROSS) {
                const uint32_t has_line = pass * int32_t{DOWN} < lines_left, has_unit = along < units_left;
                asm volatile("{.reg .pred p,q; setp.ne.u32 p,%2,0; setp.eq.u32 q,%3,0; "
                             "@p cp.async.cg.shared.global [%0],[%1],16,q;}"
                             :
                             : "r"(near + swizzle(SHIFT, pass * DOWN, along)), "l"(far + along * UNIT),
                               "r"(LINES_ARE_TERMS ? has_unit : has_line),
                               "r"(LINES_ARE_TERMS ? has_line : has_unit));
            }
        }
    }
};

// One operand's part of a stage, as global memory has it.
struct Supply {
    uint32_t shift;
    // The lines that exist, and the elements of each.
    uint32_t lines, length;
    // From one element to the next.
    uint32_t step;
};

// Fills the first `units` at `near` element by element, which takes any strides and alignment. `start(line)` is a
// line's address. These loads are not asynchronous, so AT_ONCE units are asked for before the first is stored.
template <unsigned AT_ONCE, typename Start>
__device__ __forceinline__ void gather(uint32_t near, uint32_t units, Supply supply, Start start) {
    const uint32_t unit = threadIdx.x & ((1 << supply.shift) - 1), along = unit * PER_UNIT;
    const uint32_t elements = min(max(supply.length, along) - along, PER_UNIT);
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < units; index += AT_ONCE * THREADS) {
        const auto line = [&](unsigned i) { return (index + i * THREADS) >> supply.shift; };
        union {
            In parts[PER_UNIT];
            uint4 whole;
        } loaded[AT_ONCE];
#pragma unroll
        for (unsigned i = 0; i < AT_ONCE; ++i) {
            const uint32_t count = line(i) < supply.lines ? elements : 0;
            const In *far = guarded<const In>(start(line(i))) + uint64_t{along} * supply.step;
#pragma unroll
            for (unsigned at = 0; at < PER_UNIT; ++at, far = past(far, supply.step)) {
                loaded[i].parts[at] = load_or_zero(at < count, far);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < AT_ONCE; ++i) {
            store(near + swizzle(supply.shift, line(i), unit), loaded[i].whole);
        }
    }
}

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPIES = true;
#else
constexpr bool HAS_ASYNC_COPIES = false;
#endif

// Waits until the oldest stage is full, and the block is done with the one before.
__device__ __forceinline__ void await_stage() {
    if constexpr (HAS_ASYNC_COPIES) asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// The tile's rows of x, whose addresses are in a table in shared memory.
struct RowFeed {
    using Lines = Walk<ROWS, TERM_SHIFT>;
    uint32_t table, rows, step;
    bool is_wide;
    uint64_t own[Lines::PASSES];

    __device__ __forceinline__ RowFeed(uint32_t table, uint32_t rows, uint32_t step, bool is_wide)
        : table(table), rows(rows), step(step), is_wide(is_wide) {
#pragma unroll
        for (unsigned pass = 0; pass < Lines::PASSES; ++pass) {
            own[pass] = start(Lines::line() + pass * Lines::DOWN) + Lines::unit() * UNIT;
        }
    }

    __device__ __forceinline__ uint64_t start(uint32_t row) const { return peek<uint64_t>(table + row * 8); }

    // Starts bringing in `terms` terms, from term `done` on.
    __device__ __forceinline__ void fetch(uint32_t near, uint32_t done, uint32_t terms) const {
        if constexpr (HAS_ASYNC_COPIES) {
            if (is_wide && terms % PER_UNIT == 0) {
                return Lines::copy<false>(near, rows, terms / PER_UNIT, [&](unsigned pass) {
                    return own[pass] + uint64_t{done} * uint32_t{sizeof(In)};
                });
            }
        }
        const uint64_t along = uint64_t{done} * step * sizeof(In);
        gather<1>(near, rows << TERM_SHIFT, {TERM_SHIFT, rows, terms, step},
                  [&](uint32_t row) { return start(row) + along; });
    }
};

// A band of columns of one matrix of weights. If it `has_columns`, those are its lines.
struct WeightFeed {
    using Columns = Walk<COLUMNS, TERM_SHIFT>;
    using Terms = Walk<DEPTH, COLUMN_SHIFT>;
    // The next stage's first element.
    uint64_t far;
    uint32_t columns;
    // From one term to the next, and from one column to the next.
    uint32_t term_step, column_step;
    bool has_columns, is_wide;

    template <typename Lines, bool LINES_ARE_TERMS>
    __device__ __forceinline__ void copy(uint32_t near, uint32_t lines, uint32_t length, uint32_t step) const {
        const uint64_t own = far + uint64_t{step} * (Lines::line() * uint32_t{sizeof(In)}) + Lines::unit() * UNIT;
        Lines::template copy<LINES_ARE_TERMS>(near, lines, length / PER_UNIT, [&](uint32_t pass) {
            return own + uint64_t{step} * (pass * Lines::DOWN * uint32_t{sizeof(In)});
        });
    }

    // Starts bringing in the next `terms` terms.
    __device__ __forceinline__ void fetch(uint32_t near, uint32_t terms) {
        if (HAS_ASYNC_COPIES && is_wide && (has_columns ? terms : columns) % PER_UNIT == 0) {
            if constexpr (HAS_ASYNC_COPIES) {
                has_columns ? copy<Columns, false>(near, columns, terms, column_step)
                            : copy<Terms, true>(near, terms, columns, term_step);
            }
        } else {
            const Supply supply = has_columns ? Supply{TERM_SHIFT, columns, terms, term_step}
                                              : Supply{COLUMN_SHIFT, terms, columns, column_step};
            const uint64_t pitch = uint64_t{has_columns ? column_step : term_step} * sizeof(In);
            static_assert(WEIGHT_UNITS % (4 * THREADS) == 0);
            gather<4>(near, WEIGHT_UNITS, supply, [&](uint32_t line) { return far + line * pitch; });
        }
        far += uint64_t{term_step} * uint32_t{DEPTH * sizeof(In)};
    }
};
