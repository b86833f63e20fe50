//! How the uniform kernel brings one operand into shared memory: the unit of each copy, and the
//! padding that keeps a warp's reads in different banks.

use bytemuck::{Pod, Zeroable};

/// The bytes after which shared memory's banks repeat.
pub(super) const BANK_ROW: u32 = 128;
/// The widest copy.
pub(super) const WIDEST: u32 = 16;

/// A number that the kernel divides by with one multiplication. That is exact while the product of
/// dividend and divisor is below 2³¹.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Divisor {
    /// The number.
    pub value: u32,
    reciprocal: u32,
}

impl Divisor {
    pub(super) fn new(value: u32) -> Self {
        Self {
            value,
            reciprocal: (1_u32 << 31).div_ceil(value.max(1)),
        }
    }

    /// The quotient and the remainder, worked out as the kernel does.
    pub fn split(self, number: u32) -> (u32, u32) {
        let quotient = ((2 * u64::from(number) * u64::from(self.reciprocal)) >> 32) as u32;
        (quotient, number - quotient * self.value)
    }
}

/// Where an operand's matrices are in global memory, in steps of elements, and where they go in
/// shared memory, in pitches of bytes. Each is copied as lines of units.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Operand {
    /// The first matrix, or what is added to each address if the batch is listed.
    pub address: u64,
    /// The size of an element.
    pub element_bytes: u16,
    /// Which of a listed product's three addresses is this operand's.
    pub entry: u16,
    /// The size of one copy. With 0 the block's matrices are one run of elements, which goes to
    /// `offset` plus its own distance from a 16-byte boundary.
    pub unit_bytes: u32,
    /// From one matrix to the next, or 0 if the batch is listed.
    pub matrix_step: u32,
    /// From one line to the next.
    pub line_step: u32,
    /// From one unit to the next.
    pub unit_step: u32,
    /// Where the block's first matrix goes: a multiple of 16.
    pub offset: u32,
    /// The units in a matrix.
    pub matrix_units: Divisor,
    /// The units in a line.
    pub line_units: Divisor,
    /// From one matrix to the next, or 0 if the block holds one for all its products.
    pub matrix_pitch: u32,
    /// From one line to the next.
    pub line_pitch: u32,
    /// From one row to the next.
    pub row_pitch: u32,
    /// From one column to the next.
    pub column_pitch: u32,
}

/// An operand in global memory. Pairs are rows and columns.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) entry: u16,
    pub(super) extents: [u32; 2],
    pub(super) strides: [u32; 2],
    pub(super) element_bytes: u32,
    /// The axis that lines run along.
    pub(super) inner: usize,
    /// As in [`Operand`].
    pub(super) address: u64,
    /// A list's addresses, or-ed together.
    pub(super) listed_bits: u64,
    /// From one matrix to the next, unless they are listed.
    pub(super) step: Option<u32>,
}

/// What one instruction of a warp touches.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// The neighbouring rows and columns, within one matrix.
    pub(super) block: [u32; 2],
    /// Whether it touches such a block of several matrices.
    pub(super) spans_matrices: bool,
}

pub(super) fn odd_multiple(bytes: u32, of: u32) -> u32 {
    (bytes.div_ceil(of) | 1) * of
}

impl Operand {
    /// Lays `source` out for `access`, at offset 0. A matrix must be smaller than a few MiB.
    pub(super) fn new(source: Source, access: Access) -> Self {
        let Source {
            extents,
            strides,
            element_bytes: size,
            inner,
            ..
        } = source;
        let (lines, length) = (extents[1 - inner], extents[inner]);
        let element_step = if length > 1 { strides[inner] } else { 1 };
        let line_step = if lines > 1 {
            strides[1 - inner]
        } else {
            length
        };
        let (line_bytes, matrix_bytes) = (length * size, lines * length * size);
        let is_dense = element_step == 1 && line_step == length;

        // Only the low bits matter, so a step may wrap.
        let steps = source.step.unwrap_or(0);
        let starts = (source.address | source.listed_bits) as u32 | steps.wrapping_mul(size);
        let widest = |bits: u32| 1_u32 << (starts | bits | WIDEST).trailing_zeros();
        let line_unit = match element_step {
            1 => widest(line_step.wrapping_mul(size) | line_bytes),
            _ => size,
        };
        let is_shared = source.step == Some(0);
        let is_run = is_dense && (is_shared || source.step == Some(lines * length));
        let unit = match (is_run, is_dense) {
            (true, _) => WIDEST,
            (_, true) => widest(matrix_bytes),
            _ => line_unit,
        };

        // Padding goes only where it costs the copy nothing: between whole units.
        let (grain, lines_at_once) = (unit.max(4), access.block[1 - inner].min(lines));
        let line_pitch = if line_unit == unit && lines_at_once > 1 {
            odd_multiple(line_bytes, grain)
        } else {
            line_bytes
        };
        let grains = lines_at_once * (access.block[inner] * size).div_ceil(grain);
        let footprint = grains.next_power_of_two() * grain;
        let can_pad = access.spans_matrices && !is_shared && widest(matrix_bytes) >= unit;
        let matrix_pitch = if can_pad && footprint < BANK_ROW && matrix_bytes > 0 {
            odd_multiple(lines * line_pitch, footprint)
        } else {
            lines * line_pitch
        };

        let (unit_bytes, lines, line_bytes) = match (is_run, is_dense) {
            (true, _) if matrix_pitch == matrix_bytes => (0, 1, matrix_bytes),
            (_, true) if line_pitch == line_bytes => (unit, 1, matrix_bytes),
            _ => (unit, lines, line_bytes),
        };
        let line_units = line_bytes / unit_bytes.max(size);
        let mut pitches = [line_pitch; 2];
        pitches[inner] = size;
        Self {
            address: source.address,
            element_bytes: size as u16,
            entry: source.entry,
            unit_bytes,
            matrix_step: source.step.unwrap_or(0),
            line_step,
            unit_step: element_step * (unit / size),
            offset: 0,
            matrix_units: Divisor::new(lines * line_units),
            line_units: Divisor::new(line_units),
            matrix_pitch: if is_shared { 0 } else { matrix_pitch },
            line_pitch,
            row_pitch: pitches[0],
            column_pitch: pitches[1],
        }
    }

    /// The shared memory that it needs whatever the number of products, with room for alignment.
    pub(super) fn fixed_bytes(&self, extents: [u32; 2]) -> u32 {
        let whole = (extents[0] * self.row_pitch).max(extents[1] * self.column_pitch);
        2 * WIDEST + if self.matrix_pitch == 0 { whole } else { 0 }
    }
}
