//! `cuda-copy`'s kernel for products of one shape.
//!
//! The host lays its shared memory out and picks the width of its copies, so this goes through
//! shared memory as the real one does: a wrong layout gives wrong bytes or a fault here too.

use std::ops::Range;

use cuda_copy_kernels::gemm::{Input, Operand, Tile, Uniform};

use super::Launch;
use super::products::{elements, finish};
use crate::machine::Access;

/// The products of one block.
struct Share<'a> {
    first: u64,
    count: u32,
    /// Their addresses, if the batch is listed.
    list: Option<&'a [[u64; 3]]>,
}

impl Share<'_> {
    fn far(&self, operand: &Operand) -> u64 {
        let elements = self.first * u64::from(operand.matrix_step);
        operand.address + elements * u64::from(operand.element_bytes)
    }

    fn near(&self, operand: &Operand) -> u32 {
        let skew = if operand.unit_bytes == 0 {
            self.far(operand) % 16
        } else {
            0
        };
        operand.offset + skew as u32
    }

    /// Checks the block's accesses to one operand. Gives each piece, and its place in shared memory.
    fn pieces(
        &self,
        launch: &mut Launch<'_, '_>,
        operand: &Operand,
        access: Access,
    ) -> Vec<(*mut [u8], Range<usize>)> {
        let mut pieces = Vec::new();
        let mut add = |far, near: u32, bytes: u32, unit: u32| {
            assert!(near.is_multiple_of(unit), "misaligned shared memory");
            let far = launch.touch(far, bytes.into(), unit.into(), access);
            pieces.push((far, near as usize..(near + bytes) as usize));
        };
        let (size, unit) = (u32::from(operand.element_bytes), operand.unit_bytes);
        let matrices = if operand.matrix_pitch == 0 {
            1
        } else {
            self.count
        };
        let (units, line_units) = (operand.matrix_units.value, operand.line_units.value);
        if unit == 0 {
            assert!(self.list.is_none(), "a list is no run");
            add(
                self.far(operand),
                self.near(operand),
                matrices * units * size,
                size,
            );
            return pieces;
        }
        // Neighbouring units are checked together.
        let at_once = if operand.unit_step * size == unit {
            line_units.max(1)
        } else {
            1
        };
        for index in (0..matrices * units).step_by(at_once as usize) {
            let (matrix, rest) = operand.matrix_units.split(index);
            let (line, along) = operand.line_units.split(rest);
            let steps = [operand.matrix_step, operand.line_step, operand.unit_step];
            let pitches = [operand.matrix_pitch, operand.line_pitch, unit];
            let (mut far, mut near) = (self.far(operand), operand.offset);
            for (index, (step, pitch)) in [matrix, line, along]
                .into_iter()
                .zip(steps.into_iter().zip(pitches))
            {
                far += u64::from(index) * u64::from(step) * u64::from(size);
                near += index * pitch;
            }
            far += (self.list).map_or(0, |list| list[matrix as usize][usize::from(operand.entry)]);
            add(far, near, at_once * unit, unit);
        }
        pieces
    }
}

pub(super) fn run(launch: &mut Launch<'_, '_>, input: Input) {
    let batch = launch.arg::<Uniform>(0);
    let ([m, n, _], [rows, columns]) = (batch.mnk, Tile::UNIFORM[batch.tile as usize].extents());
    let (down, across) = (batch.tiles_down, batch.tiles_across.value);
    assert!(down * rows >= m && across * columns >= n && down * across == batch.tiles.value);
    let list = (batch.listed != 0).then(|| launch.table::<[u64; 3]>(1, batch.count as usize));

    for block in 0..u64::from(launch.grid()[0]) {
        let first = block * u64::from(batch.block_products);
        let count = (batch.count - first).min(batch.block_products.into()) as u32;
        let list = (list.as_ref()).map(|list| &list[first as usize..][..count as usize]);
        let share = Share { first, count, list };
        run_block(launch, &batch, input, &share);
    }
}

fn run_block(launch: &mut Launch<'_, '_>, batch: &Uniform, input: Input, share: &Share<'_>) {
    // All ones are NaN in every type.
    let mut shared = vec![0xff; launch.shared_bytes() as usize];
    let [a, b, c] = &batch.operands;
    let [from_a, from_b, to_c] = [(a, Access::Read), (b, Access::Read), (c, Access::Write)]
        .map(|(operand, access)| share.pieces(launch, operand, access));
    let from_c = if batch.scaling.reads_c != 0 {
        &to_c[..]
    } else {
        &[]
    };
    let mut free = share.list.map_or(0, size_of_val);
    for (_, near) in from_a.iter().chain(&from_b).chain(&to_c) {
        assert!(
            near.is_empty() || near.start >= free,
            "operands overlap in shared memory"
        );
        free = free.max(near.end);
    }
    for (far, near) in from_a.iter().chain(&from_b).chain(from_c) {
        // SAFETY: `touch` vouches for the bytes, and no other work runs meanwhile.
        shared[near.clone()].copy_from_slice(unsafe { &**far });
    }

    let ([input, output], [m, n, k]) = (elements(input, &batch.scaling), batch.mnk);
    for product in 0..share.count {
        let cells = |operand: &Operand| {
            let start = share.near(operand) + product * operand.matrix_pitch;
            let (down, across, size) = (
                operand.row_pitch,
                operand.column_pitch,
                operand.element_bytes,
            );
            move |row: u32, column: u32| {
                let at = (start + row * down + column * across) as usize;
                at..at + usize::from(size)
            }
        };
        let (in_a, in_b, in_c) = (cells(a), cells(b), cells(c));
        let left = Vec::from_iter((0..m * k).map(|at| input.decode(&shared[in_a(at / k, at % k)])));
        let right =
            Vec::from_iter((0..n * k).map(|at| input.decode(&shared[in_b(at % k, at / k)])));
        for (row, column) in (0..m * n).map(|at| (at / n, at % n)) {
            let [left, right] = [(&left, row), (&right, column)]
                .map(|(values, line)| &values[(line * k) as usize..][..k as usize]);
            // This kernel scales an empty sum too, so the host must give it an alpha of zero.
            let sum = Some(left.iter().zip(right).fold(0.0, |sum, (x, y)| sum + x * y));
            finish(&batch.scaling, output, sum, &mut shared[in_c(row, column)]);
        }
    }

    for (far, near) in to_c {
        // SAFETY: as above, and the access was checked as a write.
        unsafe { &mut *far }.copy_from_slice(&shared[near]);
    }
}
