// Products of any size. A block takes a panel of one C, and brings its terms through a ring of stages in
// shared memory. Its threads share the panel out in tiles, and where those are few they share each sum too.
//
// The order of a sum's terms depends only on the launch. The macros ENTRY, ELEMENT and TILE make one
// kernel of it for each type and tile.

#include "warp_tile.cuh"
#include "windows.cuh"

using In = ELEMENT;
using Tile = TILE<In, TILE_HEIGHT, TILE_WIDTH>;

// Mirrors `Tile::registers` in gemm/tile.rs.
constexpr unsigned REGISTERS = sizeof(In) == 16 ? 128 : Tile::THREADS == 1 ? 64 : Tile::HEIGHT <= 32 ? 80 : 128;

constexpr unsigned STAGES = 3;

// Mirrors `Listing` in gemm/panels.rs.
enum Listing : uint32_t { EVEN, ADDRESSES, SWAPPED_ADDRESSES, PRODUCTS };

// Mirrors `Panels` in gemm/panels.rs.
struct Panels {
    Scaling scaling;
    Product first;
    uint64_t partials;
    Levels levels;
    Listing listing;
    uint32_t unused;
    uint32_t panel[2];
    uint32_t panels[2];
    uint32_t chunk;
    uint32_t stage_bytes;
    Divisor part_slots;
    Divisor stride;
    uint32_t slices;
    uint32_t slice_terms;
    uint32_t collects;
    uint16_t hot;
    uint16_t parts_first;
    Region regions[3];
};

struct Addresses {
    uint64_t a, b, c;
};

__device__ __forceinline__ Product find(const Panels &batch, const Table &table, uint32_t index) {
    Product product = batch.first;
    if (batch.listing == EVEN) {
        uint64_t offsets[3];
        batch.levels.locate(index, offsets);
        product.a += offsets[0] * sizeof(In);
        product.b += offsets[1] * sizeof(In);
        product.c += offsets[2] * batch.scaling.c_bytes;
    } else if (batch.listing == PRODUCTS) {
        product = fetch<Product>(table, index);
    } else {
        const Addresses &listed = fetch<Addresses>(table, index);
        product.a = batch.listing == ADDRESSES ? listed.a : listed.b;
        product.b = batch.listing == ADDRESSES ? listed.b : listed.a;
        product.c = listed.c;
    }
    return product;
}

// A block's work: a panel of `rows` × `columns`, and `depth` terms of each of its sums.
struct Job {
    Window a, b, c;
    uint32_t rows, columns, depth;
    uint32_t conjugates;
    // The bytes from one term to the next in global memory.
    uint64_t a_term, b_term;

    // Starts bringing in the terms from `done` on, to the stage at `stage` bytes.
    __device__ __forceinline__ void fetch_chunk(const Panels &batch, uint32_t done,
                                                uint32_t stage) const {
        if (done < depth) {
            const uint32_t terms = min(depth - done, batch.chunk);
            Window left = a, right = b;
            left.far += done * a_term, left.near += stage;
            right.far += done * b_term, right.near += stage;
            move_in(left, {IN, left, rows, terms}, done == 0, batch.hot & 1);
            move_in(right, {IN, right, terms, columns}, done == 0, batch.hot & 2);
        }
        asm volatile("cp.async.commit_group;");
    }

    // Starts filling every stage but one, and C if it is wanted.
    __device__ __forceinline__ void start(const Panels &batch, bool wants_c) const {
        const Lines old(IN, c, rows, columns);
        if (wants_c) move_in(c, old, true, false);
#pragma unroll 1
        for (unsigned stage = 0; stage < STAGES - 1; ++stage) {
            fetch_chunk(batch, stage * batch.chunk, stage * batch.stage_bytes);
        }
        // The heads are not copied asynchronously, so they come last, and all at once.
        if (threadIdx.x < 24 && (a.near | b.near | c.near) % 16 != 0) {
            const uint32_t terms = min(depth, batch.chunk);
            const Head head = threadIdx.x < 8    ? Head::of(a, {IN, a, rows, terms}, terms > 0)
                              : threadIdx.x < 16 ? Head::of(b, {IN, b, terms, columns}, terms > 0)
                                                 : Head::of(c, old, wants_c);
            head.move_in<In>(threadIdx.x % 8);
        }
    }
};

// Where part number `part` of a panel's sums is kept: dense, and in the order of C.
__device__ __forceinline__ Staged part_of(const Job &job, uint32_t base, uint32_t part) {
    constexpr uint32_t SIZE = sizeof(Sum<In>);
    const uint32_t address = base + part * job.rows * job.columns * SIZE;
    return job.c.is_row_major ? Staged{address, job.columns * SIZE, SIZE}
                              : Staged{address, SIZE, job.rows * SIZE};
}

// Leaves in shared memory either the panel of C or, if `is_split`, the parts of its sums.
__device__ __forceinline__ void multiply(const Panels &batch, const Job &job, uint32_t base,
                                         const Factors<In> &factors, bool is_split) {
    job.start(batch, factors.reads_c && !is_split);
    const uint32_t tiles_down = (job.rows + Tile::HEIGHT - 1) / Tile::HEIGHT;
    const Divisor tiles_across = Divisor::of((job.columns + Tile::WIDTH - 1) / Tile::WIDTH);
    const uint32_t tiles = tiles_down * tiles_across.value, stride = batch.stride.value;
    uint32_t slot = slot_of<Tile>(), part = slot;
    if (Tile::THREADS == 1 && batch.parts_first) {
        slot = batch.stride.split(part);
    } else {
        part = batch.part_slots.split(slot);
    }
    const bool has_part = part * Tile::STEP < stride && slot < batch.part_slots.value;
    const auto place_of = [&](uint32_t tile) {
        uint32_t across = min(tile, tiles - 1);
        const uint32_t down = tiles_across.split(across);
        return Place{job.rows,   job.columns,        down,
                     across,     tiles_down,         tiles_across.value,
                     has_part && tile < tiles};
    };
    const auto terms_of = [&](uint32_t depth) {
        uint32_t rest = depth;
        return Terms{depth, has_part ? part * Tile::STEP : 0, stride, batch.stride.split(rest), job.conjugates};
    };
    const auto await_chunk = [] {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
    };

    // Every chunk but the last.
    Tile tile;
    Place place = place_of(slot);
    Staged a = job.a.staged(), b = job.b.staged();
    uint32_t done = 0, stage = 0, vacant = (STAGES - 1) * batch.stage_bytes;
#pragma unroll 1
    for (; done + batch.chunk < job.depth; done += batch.chunk) {
        await_chunk();
        job.fetch_chunk(batch, done + (STAGES - 1) * batch.chunk, vacant);
        if (__any_sync(~0u, place.wanted)) tile.add(a, b, place, terms_of(batch.chunk));
        vacant = stage;
        stage = stage == (STAGES - 1) * batch.stage_bytes ? 0 : stage + batch.stage_bytes;
        a.address = job.a.near + stage, b.address = job.b.near + stage;
    }

    // There is more than one round only if that leaves all the terms, and C has room of its own.
    await_chunk();
    const Terms terms = terms_of(job.depth - done);
#pragma unroll 1
    for (uint32_t placed = batch.part_slots.value;; placed += batch.part_slots.value) {
        const bool is_wanted = __any_sync(~0u, place.wanted);
        if (is_wanted) tile.add(a, b, place, terms);
        // The results may lie where the stages did.
        if (tiles <= batch.part_slots.value) __syncthreads();
        if (is_wanted && is_split) {
            tile.template each_sum<Sum<In>>(
                part_of(job, base, part), place,
                [](bool inside, uint32_t cell, Sum<In> sum) { store_if(inside, cell, sum); });
        } else if (is_wanted) {
            finish<In>(tile, job.c.staged(), place, factors);
        }
        if (placed >= tiles) return;
        tile = Tile{};
        place = place_of(placed + slot);
    }
}

// The partial sums of this block's panel, from the block that took `slice` of their terms.
__device__ __forceinline__ Sum<In> *partials(const Panels &batch, uint32_t slice) {
    const uint64_t panel = uint64_t{blockIdx.x} * batch.slices + slice;
    return global<Sum<In>>(batch.partials) + panel * batch.panel[0] * batch.panel[1];
}

// Leaves in shared memory a part from each warp, for `count` cells of the panel from `first`. Each part
// adds up some of the slices.
__device__ __forceinline__ void collect(const Panels &batch, uint32_t first, uint32_t count,
                                        uint32_t base) {
    const uint32_t part = threadIdx.x / LANES, cell = threadIdx.x % LANES;
    if (cell >= count) return;
    Sum<In> sum{};
#pragma unroll 8
    for (uint32_t slice = part; slice < batch.slices; slice += blockDim.x / LANES) {
        sum += partials(batch, slice)[first + cell];
    }
    store(base + (part * count + cell) * sizeof(Sum<In>), sum);
}

// Adds up the parts of `count` cells from `first`, and stores each sum in C or as a partial one.
__device__ __forceinline__ void add_parts(const Panels &batch, const Job &job, uint32_t first,
                                          uint32_t count, uint32_t parts, uint32_t base,
                                          const Factors<In> &factors) {
    const Divisor length = Divisor::of(job.c.is_row_major ? job.columns : job.rows);
#pragma unroll 1
    for (uint32_t cell = threadIdx.x; cell < count; cell += blockDim.x) {
        Sum<In> sum{};
#pragma unroll 4
        for (uint32_t part = 0; part < parts; ++part) {
            sum += peek<Sum<In>>(base + (part * count + cell) * sizeof(Sum<In>));
        }
        if (batch.slices > 1 && !batch.collects) {
            partials(batch, blockIdx.y)[cell] = sum;
            continue;
        }
        uint32_t along = first + cell;
        const uint64_t line = length.split(along);
        sum = sum * factors.alpha;
        with_output<In>(factors.c_bytes, [&](auto element) {
            using Out = decltype(element);
            Out &out = global<Out>(job.c.far)[line * job.c.step + along];
            out = narrow<Out>(factors.reads_c ? fma(factors.beta, widen(out), sum) : sum);
        });
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 256 / REGISTERS)
    ENTRY(const Panels batch, const Table table) {
    uint32_t index = blockIdx.x, row = 0, column = 0;
    if (batch.panels[1] > 1) {
        column = index % batch.panels[1] * batch.panel[1];
        index /= batch.panels[1];
    }
    if (batch.panels[0] > 1) {
        row = index % batch.panels[0] * batch.panel[0];
        index /= batch.panels[0];
    }
    const Product product = find(batch, table, index);
    if (row >= product.m || column >= product.n) return;

    Factors<In> factors(batch.scaling);
    // An infinite alpha times an empty sum is still nothing.
    if (product.k == 0) factors.alpha = {};
    const uint32_t base = shared_base(), term = min(blockIdx.y * batch.slice_terms, product.k);
    const auto &strides = product.strides;
    const Job job = {
        {batch.regions[0], base, product.a, strides[0], sizeof(In), row, term},
        {batch.regions[1], base, product.b, strides[1], sizeof(In), term, column},
        {batch.regions[2], base, product.c, strides[2], factors.c_bytes, row, column},
        min(product.m - row, batch.panel[0]),
        min(product.n - column, batch.panel[1]),
        min(product.k - term, batch.slice_terms),
        product.conjugates,
        uint64_t{strides[0][1]} * sizeof(In),
        uint64_t{strides[1][0]} * sizeof(In),
    };
    uint32_t parts = batch.stride.value / Tile::STEP, first = 0, count = job.rows * job.columns;
    const bool is_split = parts > 1 || batch.slices > 1;
    if (batch.collects) {
        parts = blockDim.x / LANES, first = blockIdx.y * LANES;
        if (first >= count) return;
        count = min(count - first, LANES);
        collect(batch, first, count, base);
    } else {
        multiply(batch, job, base, factors, is_split);
    }
    __syncthreads();
    if (is_split) {
        add_parts(batch, job, first, count, parts, base, factors);
    } else {
        move_out<In>(job.c, {OUT, job.c, job.rows, job.columns});
    }
}
