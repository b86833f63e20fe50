//! `cuda-copy`'s kernel for products of one shape.
//!
//! The host lays its shared memory out and picks the width of its copies, so this goes through
//! shared memory as the real one does: a wrong layout gives wrong bytes or a fault here too.

use std::ops::Range;

use cuda_copy_kernels::gemm::{Division, Input, Operand, Tile, Uniform};

use super::Launch;
use super::products::{elements, finish};
use crate::machine::{Access, Value};

/// The products of one block.
struct Share<'a> {
    /// Its place among the blocks, along each level.
    place: [u32; 2],
    is_last: bool,
    /// Their addresses, if the batch is listed.
    list: Option<&'a [[u64; 3]]>,
}

impl Share<'_> {
    fn far(&self, operand: &Operand) -> u64 {
        let along = |level: usize| u64::from(self.place[level]) * operand.block_steps[level];
        operand.address + along(0) + along(1)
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
        let Division { extents, units, .. } = operand.divisions[usize::from(self.is_last)];
        if unit == 0 {
            assert!(self.list.is_none(), "a list is no run");
            add(self.far(operand), self.near(operand), units * size, size);
            return pieces;
        }
        // Neighbouring units are checked together.
        let at_once = match (
            u64::from(operand.steps[0]) * u64::from(size),
            operand.pitches[0],
        ) == (unit.into(), unit)
        {
            true => extents[0].value.max(1),
            false => 1,
        };
        for mut rest in (0..units).step_by(at_once as usize) {
            let (mut far, mut near) = (self.far(operand), operand.offset);
            for axis in 0..4 {
                let index;
                (rest, index) = extents.get(axis).map_or((rest, rest), |it| it.split(rest));
                far += u64::from(index) * u64::from(operand.steps[axis]) * u64::from(size);
                near += index * operand.pitches[axis];
            }
            far += (self.list).map_or(0, |list| list[rest as usize][usize::from(operand.entry)]);
            add(far, near, at_once * unit, unit);
        }
        pieces
    }
}

pub(super) fn run<V: Value>(launch: &mut Launch<'_, '_>, input: Input) {
    let (batch, blocks) = (launch.arg::<Uniform>(0), launch.grid()[0]);
    let ([m, n, _], [rows, columns]) = (batch.mnk, Tile::UNIFORM[batch.tile as usize].extents());
    let (down, across) = (batch.tiles_down, batch.tiles_across.value);
    assert!(down * rows >= m && across * columns >= n && down * across == batch.tiles.value);
    let ([whole, last], inner_blocks) = (
        batch.products.map(|it| it as usize),
        batch.inner_blocks.max(1),
    );
    let list = (batch.listed != 0)
        .then(|| launch.table::<[u64; 3]>(1, (blocks as usize - 1) * whole + last));

    for block in 0..blocks {
        let place = [block / inner_blocks, block % inner_blocks];
        let is_last = place[usize::from(inner_blocks > 1)] == batch.last_block;
        let list = (list.as_ref())
            .map(|list| &list[block as usize * whole..][..if is_last { last } else { whole }]);
        run_block::<V>(
            launch,
            &batch,
            input,
            &Share {
                place,
                is_last,
                list,
            },
        );
    }
}

fn run_block<V: Value>(
    launch: &mut Launch<'_, '_>,
    batch: &Uniform,
    input: Input,
    share: &Share<'_>,
) {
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
    let tile = Tile::UNIFORM[batch.tile as usize];
    let has_lines =
        |it: &Operand| [it.row_pitch, it.column_pitch].contains(&it.element_bytes.into());
    assert!(
        tile.threads() == 1 || batch.operands.iter().all(has_lines),
        "a warp's tile needs lines"
    );
    for product in 0..batch.products[usize::from(share.is_last)] {
        let (outer, inner) = batch.inner_products.split(product);
        let cells = |operand: &Operand| {
            let start = share.near(operand)
                + outer * operand.level_pitches[0]
                + inner * operand.level_pitches[1];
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
        let factor = |which: u32, cell: Range<usize>| {
            V::decode(input, &shared[cell]).conjugate_if(batch.conjugates >> which & 1 != 0)
        };
        let left = Vec::from_iter((0..m * k).map(|at| factor(0, in_a(at / k, at % k))));
        let right = Vec::from_iter((0..n * k).map(|at| factor(1, in_b(at % k, at / k))));
        for (row, column) in (0..m * n).map(|at| (at / n, at % n)) {
            let [left, right] = [(&left, row), (&right, column)]
                .map(|(values, line)| &values[(line * k) as usize..][..k as usize]);
            // This kernel scales an empty sum too, so the host must give it an alpha of zero.
            let sum = Some(
                left.iter()
                    .zip(right)
                    .fold(V::default(), |sum, (&x, &y)| sum + x * y),
            );
            finish(&batch.scaling, output, sum, &mut shared[in_c(row, column)]);
        }
    }

    for (far, near) in to_c {
        // SAFETY: as above, and the access was checked as a write.
        unsafe { &mut *far }.copy_from_slice(&shared[near]);
    }
}
