//! Copies, in scratch memory, of operands that cuBLAS cannot take as they are.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;

use cuda_copy_kernels::gemm::{Place, Repack, Shape};
use rustc_hash::FxHashMap;

use super::group::{ElementBytes, Group, LONGEST_STEP, Places};

/// No cuBLAS call needs more alignment than this, of a matrix or of its lines.
const ALIGNMENT: u64 = 16;

/// So many matrices that are too large to step between take 16 TiB, and are not worth listing.
const MOST_HUGE: usize = 4096;

/// A line that is shorter would leave most of a warp idle.
const SHORT_LINE: u32 = 16;

/// What is copied: which operand, its address, its extents and strides, and whether it is conjugated.
type Original = (usize, u64, [[u32; 3]; 2], u16);

/// The copies that the repacking kernel makes around the products.
#[derive(Debug, Default)]
pub(super) struct Repacking {
    pub(super) before: Vec<Repack>,
    pub(super) after: Vec<Repack>,
    /// Where each copy is. Any number of products and groups may share an input.
    copies: FxHashMap<Original, u64>,
    /// Where the scratch is free. It stops at `u64::MAX`, which no allocation reaches.
    pub(super) end: u64,
}

/// An operand in scratch: dense, in the order that is quickest to read.
struct Packed {
    strides: [u32; 2],
    /// The elements that a matrix takes.
    len: u64,
    inner: usize,
}

impl Packed {
    fn of(shape: &Shape, operand: usize, size: u64) -> Self {
        let (extents, inner) = (shape.extents()[operand], shape.inner_axis(operand));
        let rounded = |elements: u64| elements.next_multiple_of(ALIGNMENT / size);
        let leading = rounded(extents[inner].into()).min(LONGEST_STEP);
        let mut strides = [leading as u32; 2];
        strides[inner] = 1;
        Self {
            strides,
            len: rounded(leading * u64::from(extents[1 - inner])),
            inner,
        }
    }
}

/// The order in which the kernel should take matrices, lines and elements that are `steps` apart. A warp goes along the
/// last axis, and its neighbours take the next places on the one before.
fn order_of_axes(extents: [u32; 3], steps: [u32; 3]) -> [usize; 3] {
    let mut order = [0, 1, 2];
    if extents[2] < SHORT_LINE {
        order.sort_by_key(|&axis| extents[axis]);
    }
    order[..2].sort_by_key(|&axis| Reverse((extents[axis] == 1, steps[axis])));
    order
}

impl Repacking {
    /// Starts filling scratch at `base`, which is aligned.
    pub(super) fn at(base: u64) -> Self {
        Self {
            end: base,
            ..Self::default()
        }
    }

    /// `group`, with the chosen operands in scratch, and those no longer conjugated. C is copied there only if it `is_read`.
    pub(super) fn pack(
        &mut self,
        group: &Group,
        mut chosen: [bool; 3],
        sizes: ElementBytes,
        is_read: bool,
    ) -> Group {
        let Group {
            mut shape,
            mut places,
        } = group.clone();
        if let Places::Even { steps, count, .. } = places {
            let is_huge = |i: usize| {
                chosen[i] && steps[i] > 0 && Packed::of(&shape, i, sizes[i]).len > LONGEST_STEP
            };
            let is_huge = (0..3).any(is_huge);
            if count
                > if is_huge {
                    MOST_HUGE
                } else {
                    LONGEST_STEP as usize
                }
            {
                self.end = u64::MAX;
            } else if is_huge {
                // No step is that long, and in a table the other operands need alignment too.
                places.make_list(sizes);
                chosen = [true; 3];
            }
        }
        for operand in (0..3).filter(|&operand| chosen[operand]) {
            let (size, extents) = (sizes[operand], shape.extents()[operand]);
            let packed = Packed::of(&shape, operand, size);
            let strides = std::mem::replace(&mut shape.strides[operand], packed.strides);
            let conjugates = shape.is_conjugated(operand).into();
            shape.conjugates &= !(1 << operand);
            let by_lines = |between: u32, pair: [u32; 2]| {
                [between, pair[1 - packed.inner], pair[packed.inner]]
            };
            // Returns where `count` matrices, `step` apart, now start.
            let mut copy = |address, step, count: u32| {
                let (extents, steps) = (by_lines(count, extents), by_lines(step, strides));
                let start =
                    match self
                        .copies
                        .entry((operand, address, [extents, steps], conjugates))
                    {
                        Entry::Occupied(known) => return *known.get(),
                        Entry::Vacant(new) => *new.insert(self.end),
                    };
                let bytes = packed.len.saturating_mul(size * u64::from(count));
                self.end = start.saturating_add(bytes);
                let order = order_of_axes(extents, steps);
                let ordered = |all: [u32; 3]| order.map(|axis| all[axis]);
                let job = Repack {
                    to: Place::new(start, ordered(by_lines(packed.len as u32, packed.strides))),
                    from: Place::new(address, ordered(steps)),
                    extents: ordered(extents),
                    element_bytes: size as u16,
                    conjugates,
                };
                if operand < 2 || is_read {
                    self.before.push(job);
                }
                if operand == 2 {
                    let (to, from) = (job.from, job.to);
                    self.after.push(Repack { to, from, ..job });
                }
                start
            };
            match &mut places {
                Places::Even { first, steps, .. } if steps[operand] == 0 => {
                    first[operand] = copy(first[operand], 0, 1);
                }
                Places::Even {
                    first,
                    steps,
                    count,
                } => {
                    first[operand] = copy(first[operand], steps[operand], *count as u32);
                    steps[operand] = packed.len as u32;
                }
                others => {
                    for address in others
                        .make_list(sizes)
                        .iter_mut()
                        .map(|product| &mut product[operand])
                    {
                        *address = copy(*address, 0, 1);
                    }
                }
            }
        }
        Group { shape, places }
    }
}
