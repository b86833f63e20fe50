// Moves a block's matrices between global and shared memory, in the widest units that they allow.
//
// Elements keep their type and their order, so no copy looks inside a unit. The host has chosen the
// units and the padding: see gemm/staging.rs.

#pragma once

#include "moves.cuh"

// Mirrors `Division` in gemm/staging.rs.
struct Division {
    Divisor extents[3];
    uint32_t units, unused;
};

// Mirrors `Operand` in gemm/staging.rs.
struct Operand {
    uint64_t address;
    uint64_t block_steps[2];
    uint16_t element_bytes;
    uint16_t entry;
    uint32_t unit_bytes;
    uint32_t offset;
    uint16_t axes;
    uint16_t is_hot;
    uint32_t steps[4];
    uint32_t pitches[4];
    Division divisions[2];
    uint32_t level_pitches[2];
    uint32_t row_pitch;
    uint32_t column_pitch;
};

// The products of one block.
struct Share {
    // Its place among the blocks, along each level.
    uint32_t outer, inner;
    // 1 if it is the last along the level that blocks divide, and 0 if not.
    uint32_t is_last;
    // The block's shared memory.
    uint32_t base;
    // If so, that starts with three addresses for each product.
    bool listed;

    __device__ __forceinline__ uint64_t far(const Operand &operand) const {
        return operand.address + outer * operand.block_steps[0] + inner * operand.block_steps[1];
    }

    // Where the first matrix is in shared memory. A run keeps its distance from a 16-byte boundary.
    __device__ __forceinline__ uint32_t near(const Operand &operand) const {
        return base + operand.offset + (operand.unit_bytes == 0 ? far(operand) % 16 : 0);
    }
};

template <Way WAY, typename In>
__device__ __forceinline__ void move_narrow(uint32_t bytes, uint32_t near, uint64_t far) {
    if (sizeof(In) == 16) {
        move<WAY, uint4>(near, far);
    } else if (sizeof(In) == 8 || bytes == 8) {
        move<WAY, uint64_t>(near, far);
    } else if (sizeof(In) == 4 || bytes == 4) {
        move<WAY, uint32_t>(near, far);
    } else {
        move<WAY, uint16_t>(near, far);
    }
}

// Waits for everything that the block has moved in.
__device__ __forceinline__ void await_moves() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// Matrices with no gap in or between them are one run, whatever their shape and alignment: 16 bytes
// at a time in the middle, and single elements at its ends.
template <Way WAY, typename In>
__device__ __forceinline__ void move_run(const Operand &operand, uint32_t elements, Share share) {
    const uint64_t far = share.far(operand);
    const uint32_t near = share.near(operand), size = operand.element_bytes;
    const uint32_t bytes = elements * size;
    const uint32_t head = min(bytes, (0 - near) % 16), tail = bytes - (bytes - head) % 16;
#pragma unroll 1
    for (uint32_t at = head + 16 * threadIdx.x; at < tail; at += 16 * blockDim.x) {
        move_widest<WAY>(near + at, far + at, operand.is_hot);
    }
    const uint32_t edge = threadIdx.x * size, at = edge < head ? edge : edge - head + tail;
    if (at < bytes) move_narrow<WAY, In>(size, near + at, far + at);
}

// Moves a box of units that starts at `first`. Unless it MAY_HAVE_MORE axes, it has the first and the last.
template <Way WAY, typename In, bool MAY_HAVE_MORE>
__device__ __forceinline__ void move_box(const Operand &operand, const Division &division, uint64_t first,
                                         Share share) {
    const uint32_t start = share.base + operand.offset, units = division.units;
    const auto locate = [&](uint32_t rest, uint32_t &near) {
        uint64_t elements = 0;
        near = start;
        const auto along = [&](unsigned axis) {
            uint32_t index = rest;
            if (axis < 3) rest = division.extents[axis].split(index);
            near += index * operand.pitches[axis];
            elements += uint64_t{index} * operand.steps[axis];
        };
        along(0);
        if (MAY_HAVE_MORE && operand.axes > 2) along(1), along(2);
        along(3);
        const uint32_t entry = share.base + 8 * (3 * rest + operand.entry);
        const uint64_t listed = peek_if<uint64_t>(share.listed, entry);
        return first + listed + elements * (sizeof(In) == 2 ? operand.element_bytes : sizeof(In));
    };

    if (sizeof(In) == 2 && WAY == IN && operand.unit_bytes == 2) {
        // No copy this narrow is asynchronous, so several loads are issued before the first is used.
        constexpr unsigned DEPTH = 4;
#pragma unroll 1
        for (uint32_t unit = threadIdx.x; unit < units; unit += DEPTH * blockDim.x) {
            uint32_t nears[DEPTH];
            uint16_t values[DEPTH];
#pragma unroll
            for (unsigned i = 0; i < DEPTH; ++i) {
                const uint32_t next = min(unit + i * blockDim.x, units - 1);
                values[i] = *global<const uint16_t>(locate(next, nears[i]));
            }
#pragma unroll
            for (unsigned i = 0; i < DEPTH; ++i) {
                store_if(unit + i * blockDim.x < units, nears[i], values[i]);
            }
        }
        return;
    }
#pragma unroll 1
    for (uint32_t unit = threadIdx.x; unit < units; unit += blockDim.x) {
        uint32_t near;
        const uint64_t far = locate(unit, near);
        if (operand.unit_bytes == 16) {
            move_widest<WAY>(near, far, operand.is_hot);
        } else {
            move_narrow<WAY, In>(operand.unit_bytes, near, far);
        }
    }
}

// Moves the block's matrices of one operand.
template <Way WAY, typename In>
__device__ __forceinline__ void move_all(const Operand operand, const Division division, Share share) {
    if (operand.unit_bytes == 0) return move_run<WAY, In>(operand, division.units, share);
    const uint64_t first = kept(share.far(operand));
    // Narrow units are limited by the instructions that find them, and most boxes have two axes.
    if (sizeof(In) >= 8 || operand.axes > 2) return move_box<WAY, In, true>(operand, division, first, share);
    move_box<WAY, In, false>(operand, division, first, share);
}
