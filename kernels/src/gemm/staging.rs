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

/// How the units of one block are numbered: along four axes, of which the first varies fastest.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Division {
    /// The units along each axis but the last.
    pub extents: [Divisor; 3],
    /// All the units, or the elements of a run.
    pub units: u32,
    unused: u32,
}

/// Where an operand's matrices are in global memory, in steps of elements, and where they go in
/// shared memory, in pitches of bytes. A block copies its share as a box of units.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Operand {
    /// The first matrix, or what is added to each address if the batch is listed.
    pub address: u64,
    /// The bytes from one block's share to the next, along the outer level and the inner.
    pub block_steps: [u64; 2],
    /// The size of an element.
    pub element_bytes: u16,
    /// Which of a listed product's three addresses is this operand's.
    pub entry: u16,
    /// The size of one copy. With 0 the block's matrices are one run of elements, which goes to
    /// `offset` plus its own distance from a 16-byte boundary.
    pub unit_bytes: u32,
    /// Where the block's first matrix goes: a multiple of 16.
    pub offset: u32,
    /// The axes that are used: the last, and the first few. The others have one unit.
    pub axes: u16,
    /// 1 if many blocks read all of it, and it fits in the L1 cache. 0 if not.
    pub is_hot: u16,
    /// From one unit to the next along each axis. In a listed batch, the last axis is that of the products.
    pub steps: [u32; 4],
    /// The same in shared memory.
    pub pitches: [u32; 4],
    /// That of a whole block, and of the last along the level that blocks divide.
    pub divisions: [Division; 2],
    /// From one matrix to the next along each level, or 0 if the level shares one.
    pub level_pitches: [u32; 2],
    /// From one row to the next.
    pub row_pitch: u32,
    /// From one column to the next.
    pub column_pitch: u32,
}

/// An operand in global memory. Pairs are rows and columns, or the outer level and the inner.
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
    /// If the batch is listed, its addresses or-ed together.
    pub(super) listed_bits: Option<u64>,
    /// From one matrix to the next, or 0 if they are listed.
    pub(super) steps: [u64; 2],
}

/// What one instruction of a warp touches.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// The neighbouring rows and columns, within one matrix.
    pub(super) block: [u32; 2],
    /// The matrices that it touches such a block of.
    pub(super) matrices: u32,
}

/// One axis of a block's share.
#[derive(Clone, Copy)]
struct Axis {
    /// 0 and 1 for the levels, and 2 and 3 for the rows and the columns.
    role: usize,
    /// In a whole block, and in the last.
    extents: [u32; 2],
    step: u32,
    pitch: u32,
}

pub(super) fn odd_multiple(bytes: u32, of: u32) -> u32 {
    (bytes.div_ceil(of) | 1) * of
}

impl Source {
    /// Whether matrices lie between the lines of one another, and those are too short to be copied one by one.
    pub(super) fn is_interleaved(&self) -> bool {
        let used = |axis: usize| u64::from(self.strides[axis]) * u64::from(self.extents[axis] > 1);
        let is_long =
            used(self.inner) == 1 && self.extents[self.inner] * self.element_bytes >= BANK_ROW;
        let is_between = |&step: &u64| step > 0 && step < used(0).max(used(1));
        !self.extents.contains(&0) && !is_long && self.steps.iter().any(is_between)
    }

    /// Whether neither its rows nor its columns will be neighbours in shared memory.
    pub(super) fn has_batch_innermost(&self) -> bool {
        let least = match self.strides[self.inner] {
            0 => u64::MAX,
            stride => stride.into(),
        };
        self.is_interleaved() && self.steps.iter().any(|&step| step > 0 && step < least)
    }

    /// The axes of a share of so many products, from the fastest. They are in the order of global memory if
    /// `interleaves`, and otherwise each matrix is in one piece.
    fn axes(&self, products: [[u32; 2]; 2], interleaves: bool) -> [Axis; 4] {
        let mut axes = [2 + self.inner, 3 - self.inner, 1, 0].map(|role| {
            let (extents, step) = match role {
                2.. => ([self.extents[role - 2]; 2], self.strides[role - 2]),
                _ if self.steps[role] == 0 && self.listed_bits.is_none() => ([1; 2], 0),
                // A block has one product along a level whose step is longer.
                _ => (products.map(|it| it[role]), self.steps[role] as u32),
            };
            Axis {
                role,
                extents,
                step,
                pitch: 0,
            }
        });
        let sorted = if interleaves { 0 } else { 2 };
        axes[sorted..]
            .sort_unstable_by_key(|it| (it.extents[0] <= 1, it.step.wrapping_sub(1), 3 - it.role));
        axes
    }

    /// The widest unit for a copy that goes on by a step of its own at each axis, and for one run of all.
    fn units(&self, axes: &[Axis; 4], block_steps: [u64; 2]) -> ([u32; 4], Option<u32>) {
        let size = self.element_bytes;
        // Only the low bits matter, so a step may wrap.
        let starts =
            (self.address | self.listed_bits.unwrap_or(0) | block_steps[0] | block_steps[1]) as u32;
        let (mut units, mut dense) = ([size; 4], Some([1, 1]));
        for (at, axis) in axes.iter().enumerate() {
            let later = axes[at..].iter().filter(|it| it.extents[0] > 1);
            let steps = later.fold(0, |all, it| all | it.step);
            units[at] = match dense {
                Some([whole, last]) => {
                    1 << (starts | (steps | whole | last).wrapping_mul(size) | WIDEST)
                        .trailing_zeros()
                }
                None => units[at - 1],
            };
            let is_listed = axis.role < 2 && self.listed_bits.is_some();
            dense = dense
                .filter(|&dense| !is_listed && (axis.extents[0] <= 1 || dense == [axis.step; 2]))
                .map(|[whole, last]| [whole * axis.extents[0], last * axis.extents[1]]);
        }
        (units, dense.map(|_| WIDEST))
    }
}

impl Operand {
    /// Lays `source` out for `access`, at offset 0, and gives its bytes. `products` has those of a whole block and of
    /// the last, along each level. They must be smaller than a few MiB.
    pub(super) fn new(
        source: &Source,
        access: Access,
        products: [[u32; 2]; 2],
        interleaves: bool,
    ) -> (Self, u32) {
        let (size, mut axes) = (source.element_bytes, source.axes(products, interleaves));
        let block_steps =
            [0, 1].map(|it| source.steps[it].wrapping_mul((products[0][it] * size).into()));
        let (units, of_run) = source.units(&axes, block_steps);
        let unit = of_run.unwrap_or(units[3]);

        // Padding goes only where it costs the copy nothing: between whole units.
        let grain = unit.max(4);
        let (mut bytes, mut touched, mut matrices, mut is_padded) =
            (size, size, access.matrices, false);
        for (at, axis) in axes.iter_mut().enumerate() {
            let wanted = if axis.role < 2 {
                matrices
            } else {
                access.block[axis.role - 2]
            };
            let at_once = wanted.min(axis.extents[0]).max(1);
            let footprint = match axis.role {
                2.. if !interleaves => grain,
                _ => touched.div_ceil(grain).next_power_of_two() * grain,
            };
            let pads =
                at > 0 && at_once > 1 && units[at] >= unit && footprint < BANK_ROW && bytes > 0;
            axis.pitch = if pads {
                odd_multiple(bytes, footprint)
            } else {
                bytes
            };
            is_padded |= axis.pitch != bytes;
            bytes = axis.pitch * axis.extents[0];
            touched = at_once
                * if at == 0 {
                    size
                } else {
                    touched.next_multiple_of(grain)
                };
            if axis.role < 2 && at_once > 1 {
                matrices = 1;
            }
        }

        let pitch_of = |role| {
            axes.iter()
                .find(|it| it.role == role)
                .map_or(0, |it| it.pitch)
        };
        let is_shared =
            |level: usize| source.steps[level] == 0 && (level == 0 || source.listed_bits.is_none());
        let is_run = of_run.is_some() && !is_padded;
        let (copy, axes_used) = merge(axes, if is_run { size } else { unit }, source);
        let division = |which: usize| Division {
            extents: [0, 1, 2].map(|it| Divisor::new(copy[it].extents[which])),
            units: copy.iter().map(|it| it.extents[which]).product(),
            unused: 0,
        };
        let operand = Self {
            address: source.address,
            block_steps,
            element_bytes: size as u16,
            entry: source.entry,
            unit_bytes: if is_run { 0 } else { unit },
            offset: 0,
            axes: axes_used as u16,
            is_hot: 0,
            steps: copy.map(|it| it.step),
            pitches: copy.map(|it| it.pitch),
            divisions: [0, 1].map(division),
            level_pitches: [0, 1].map(|level| if is_shared(level) { 0 } else { pitch_of(level) }),
            row_pitch: pitch_of(2),
            column_pitch: pitch_of(3),
        };
        (operand, bytes)
    }
}

/// The axes of the copy, in units, with neighbours that go on from each other as one, and their number. The slowest is the last, which
/// the kernel does not divide by.
fn merge(axes: [Axis; 4], unit: u32, source: &Source) -> ([Axis; 4], usize) {
    let none = Axis {
        role: 2,
        extents: [1; 2],
        step: 0,
        pitch: 0,
    };
    let (mut merged, mut len) = ([none; 4], 0);
    let is_listed = |axis: &Axis| axis.role == 1 && source.listed_bits.is_some();
    for axis in axes
        .into_iter()
        .filter(|it| it.extents[0] != 1 || is_listed(it))
    {
        let goes_on = |last: &&mut Axis| {
            let [whole, of_last] = last.extents;
            let is_next = u64::from(last.step) * u64::from(whole) == axis.step.into();
            !is_listed(&axis) && whole == of_last && is_next && last.pitch * whole == axis.pitch
        };
        match merged[..len].last_mut().filter(goes_on) {
            Some(last) => last.extents = [0, 1].map(|it| last.extents[it] * axis.extents[it]),
            None => (merged[len], len) = (axis, len + 1),
        }
    }
    if let elements @ 2.. = unit / source.element_bytes {
        let extents = merged[0].extents.map(|it| it / elements);
        merged[0] = Axis {
            extents,
            step: elements,
            pitch: unit,
            ..none
        };
    }
    merged.swap(len.max(1) - 1, 3);
    (merged, len)
}
