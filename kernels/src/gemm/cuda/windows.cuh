// Moves a window of a matrix between global and shared memory, 16 bytes at a time whatever its alignment.
//
// Each line keeps its distance from a 16-byte boundary, so its pitch in shared memory is its pitch in
// global memory, modulo 16. A copy in may bring a few bytes that lie between two elements of the matrix,
// and nothing looks at those. A copy out writes elements only.

#pragma once

#include "moves.cuh"
#include "tiles.cuh"

// Mirrors `Region` in gemm/region.rs.
struct Region {
    uint32_t offset;
    uint32_t inner;
    uint32_t pitch;
    uint32_t longest_run;
};

struct Window {
    uint64_t far;
    uint32_t near;
    uint32_t size;
    // Whether its lines are rows.
    bool is_row_major;
    // From one line to the next: the elements in global memory, and the bytes in shared memory.
    uint32_t step, pitch;
    // If so, the lines are so close that they are copied in as one, with their gaps.
    bool is_run;

    // The window that starts at `row` and `column` of a matrix.
    __device__ __forceinline__ Window(const Region &region, uint32_t base, uint64_t matrix,
                                      const uint32_t (&strides)[2], uint32_t size, uint32_t row,
                                      uint32_t column)
        : size(size), is_row_major(region.inner != 0) {
        far = matrix + (uint64_t{row} * strides[0] + uint64_t{column} * strides[1]) * size;
        near = base + region.offset + far % 16;
        step = is_row_major ? strides[0] : strides[1];
        is_run = step <= region.longest_run;
        pitch = is_run ? step * size : region.pitch + (step * size - region.pitch) % 16;
    }

    __device__ __forceinline__ Staged staged() const {
        return {near, is_row_major ? pitch : size, is_row_major ? size : pitch};
    }
};

// The part of a window that is moved, which is not empty.
struct Lines {
    uint32_t count, bytes;

    __device__ __forceinline__ Lines(Way way, const Window &window, uint32_t rows, uint32_t columns)
        : count(window.is_row_major ? rows : columns),
          bytes((window.is_row_major ? columns : rows) * window.size) {
        if (window.is_run && (way == IN || window.pitch == bytes)) {
            bytes += (count - 1) * window.pitch;
            count = 1;
        }
    }

    // Whether each line starts and ends at a 16-byte boundary.
    __device__ __forceinline__ bool are_whole(const Window &window) const {
        return (window.near | bytes | (count > 1 ? window.pitch : 0)) % 16 == 0;
    }

    // Calls `visit` for each 16 bytes that hold part of a line, from the `first` on. It gets both of their
    // addresses, and their distance from the line's start. A thread keeps its place, and goes down the lines.
    template <bool ARE_WHOLE, typename Visit>
    __device__ __forceinline__ void each_unit(const Window &window, uint32_t first,
                                              Visit visit) const {
        const bool is_alike = count == 1 || window.pitch % 16 == 0;
        const uint32_t skew = ARE_WHOLE ? 0 : is_alike ? window.near % 16 : 14;
        const uint32_t units = (bytes + skew + 15) / 16;
        const Divisor across = Divisor::of(min(units, blockDim.x));
        uint32_t unit = threadIdx.x, rest = blockDim.x;
        const uint32_t top = across.split(unit), down = across.split(rest);
        if (top >= down) return;
        const uint64_t far_step = uint64_t{down * window.size} * window.step;
#pragma unroll 1
        for (; unit < units; unit += across.value) {
            uint32_t line = !ARE_WHOLE && top + unit < first ? down : top;
            uint32_t start = window.near + line * window.pitch;
            uint64_t far = window.far + uint64_t{line * window.size} * window.step + 16 * unit;
#pragma unroll 1
            for (; line < count; line += down, start += down * window.pitch, far += far_step) {
                const uint32_t back = ARE_WHOLE ? 0 : start % 16;
                const int32_t at = 16 * unit - back;
                if (ARE_WHOLE || at < int32_t(bytes)) visit(start + at, far - back, at);
            }
        }
    }
};

// Moves the units of one line that are whole, from the `first` on.
template <Way WAY>
__device__ __forceinline__ void move_line(const Window &window, uint32_t bytes, uint32_t first) {
    const uint32_t skew = window.near % 16, end = (window.near + bytes) & ~15;
    uint64_t far = window.far - skew + 16 * (first + threadIdx.x);
#pragma unroll 1
    for (uint32_t near = window.near - skew + 16 * (first + threadIdx.x); near < end;
         near += 16 * blockDim.x, far += 16 * blockDim.x) {
        move<WAY, uint4>(near, far);
    }
}

// Starts copying up to 16 bytes in, and fills the rest of the unit with zeros. `is_hot` is as for `move_widest`.
__device__ __forceinline__ void move_part_in(uint32_t near, uint64_t far, uint32_t bytes,
                                             bool is_hot) {
#define COPY(CACHE)                                                                                \
    asm volatile("cp.async." CACHE ".shared.global [%0], [%1], 16, %2;" ::"r"(near), "l"(far),     \
                 "r"(bytes))
    if (is_hot) {
        COPY("ca");
    } else {
        COPY("cg");
    }
#undef COPY
}

// Starts copying a window in. At a matrix's start, a copy of 16 bytes could begin in front of it. So with
// `has_head`, the elements up to the first boundary are left to a `Head`.
__device__ __forceinline__ void move_in(const Window &window, Lines lines, bool has_head,
                                        bool is_hot) {
    const int32_t bytes = lines.bytes;
    const uint32_t first = has_head && window.near % 16 != 0;
    if (lines.count == 1 && !is_hot) {
        move_line<IN>(window, bytes, first);
        const int32_t tail = (window.near + bytes) % 16, at = bytes - tail;
        if (threadIdx.x == 0 && tail != 0 && (at > 0 || first == 0)) {
            move_part_in(window.near + at, window.far + at, tail, false);
        }
    } else if (lines.are_whole(window) && !is_hot) {
        lines.each_unit<true>(window, 0,
                              [](uint32_t near, uint64_t far, int32_t) { move<IN, uint4>(near, far); });
    } else {
        lines.each_unit<false>(window, first, [&](uint32_t near, uint64_t far, int32_t at) {
            move_part_in(near, far, min(bytes - at, 16), is_hot);
        });
    }
}

// What `move_in` leaves of a window: at most 7 elements.
struct Head {
    uint64_t far;
    uint32_t near, size, bytes;

    __device__ __forceinline__ static Head of(const Window &window, Lines lines, bool is_wanted) {
        const uint32_t bytes = is_wanted ? min(lines.bytes, (0 - window.near) % 16) : 0;
        return {window.far, window.near, window.size, bytes};
    }

    template <typename In> __device__ __forceinline__ void move_in(uint32_t element) const {
        const uint32_t at = element * size;
        if (at >= bytes) return;
        // Both loads come before either store, so that the warp waits once.
        const bool is_half = sizeof(In) == 2 && size == 2;
        uint16_t half = 0;
        Sum<In> whole{};
        if (is_half) half = *global<const uint16_t>(far + at);
        if (!is_half) whole = *global<const Sum<In>>(far + at);
        store_if(is_half, near + at, half);
        store_if(!is_half, near + at, whole);
    }
};

// Copies out `bytes` that lie between two 16-byte boundaries, in the widest pieces that are aligned.
template <typename In>
__device__ __forceinline__ void move_end_out(uint32_t near, uint64_t far, uint32_t bytes) {
    const auto piece = [&](auto unit, bool is_wanted) {
        if (sizeof(unit) < sizeof(In) || !is_wanted || bytes < sizeof(unit)) return;
        move<OUT, decltype(unit)>(near, far);
        near += sizeof(unit), far += sizeof(unit), bytes -= sizeof(unit);
    };
    piece(uint16_t{}, near & 2);
    piece(uint32_t{}, near & 4);
    piece(uint64_t{}, true);
    piece(uint32_t{}, true);
    piece(uint16_t{}, true);
}

template <typename In> __device__ __forceinline__ void move_out(const Window &window, Lines lines) {
    const int32_t bytes = lines.bytes;
    if (lines.count == 1) {
        move_line<OUT>(window, bytes, window.near % 16 != 0);
    } else {
        lines.each_unit<false>(window, 0, [&](uint32_t near, uint64_t far, int32_t at) {
            if (at >= 0 && at + 16 <= bytes) move<OUT, uint4>(near, far);
        });
    }
    if (lines.are_whole(window)) return;
#pragma unroll 1
    for (uint32_t end = threadIdx.x; end < 2 * lines.count; end += blockDim.x) {
        const uint32_t line = end / 2, start = window.near + line * window.pitch;
        const uint32_t head = min(bytes, (0 - start) % 16), tail = (bytes - head) % 16;
        const uint32_t at = end % 2 == 0 ? 0 : bytes - tail;
        move_end_out<In>(start + at, window.far + uint64_t{line * window.size} * window.step + at,
                         end % 2 == 0 ? head : tail);
    }
}
