//! Lists of the memory that work reads and writes.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::{Allocation, BlankUse, Region};
use crate::fence::Mode;
use crate::{Device, Result, Slice, SliceMut};

/// How far back a new entry looks for the same allocation.
const RECENT: usize = 4;

/// A list of up to this many entries needs no heap memory.
const FEW: usize = 8;

type Access<'a> = (&'a Arc<Allocation>, Mode);

/// Allocations, each with how it is used. One may occur more than once.
#[derive(Default)]
pub(super) struct Accesses<'a> {
    all: List<'a>,
    /// More about those that were blank.
    pub(super) blanks: Vec<BlankUse<'a>>,
}

/// A `SmallVec` would make the public types over this invariant in `'a`, and keep their borrows until
/// they are dropped.
enum List<'a> {
    Few([Access<'a>; FEW], usize),
    Many(Vec<Access<'a>>),
}

impl Default for List<'_> {
    #[inline]
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl<'a> List<'a> {
    #[inline]
    fn as_slice(&self) -> &[Access<'a>] {
        match self {
            Self::Few(few, len) => &few[..*len],
            Self::Many(many) => many,
        }
    }

    #[inline]
    fn as_mut_slice(&mut self) -> &mut [Access<'a>] {
        match self {
            Self::Few(few, len) => &mut few[..*len],
            Self::Many(many) => many,
        }
    }

    #[inline]
    fn push(&mut self, access: Access<'a>) {
        match self {
            Self::Many(many) if many.is_empty() => *self = Self::Few([access; FEW], 1),
            Self::Many(many) => many.push(access),
            Self::Few(few, FEW) => *self = Self::Many([&few[..], &[access]].concat()),
            Self::Few(few, len) => {
                few[*len] = access;
                *len += 1;
            }
        }
    }
}

impl<'a> Accesses<'a> {
    #[inline]
    pub(super) fn as_slice(&self) -> &[Access<'a>] {
        self.all.as_slice()
    }

    pub(super) fn extend(&mut self, more: &Self) {
        (more.as_slice().iter()).for_each(|&access| self.all.push(access));
        self.blanks.extend_from_slice(&more.blanks);
    }

    /// Adds a region that work on `device` addresses, and returns that address.
    #[inline]
    pub(super) fn address(
        &mut self,
        region: Region<'a>,
        mode: Mode,
        device: &Device,
    ) -> Result<u64> {
        region.check_addressable(device)?;
        Ok(self.track(region, mode))
    }

    /// Adds a region, and returns its address.
    #[inline]
    pub(super) fn track(&mut self, region: Region<'a>, mode: Mode) -> u64 {
        if region.bytes == 0 {
            return region.address();
        }
        // Before the address is taken, so that no move comes unseen between the two.
        if region.allocation.is_blank() {
            self.track_blank(region, mode);
        }
        // Batches name the same few allocations over and over; `submit` removes the other repeats.
        match (self.all.as_mut_slice())
            .iter_mut()
            .rev()
            .take(RECENT)
            .find(|(known, _)| Arc::ptr_eq(known, region.allocation))
        {
            Some((_, known)) => *known = mode.max(*known),
            None => self.all.push((region.allocation, mode)),
        }
        region.address()
    }

    #[cold]
    fn track_blank(&mut self, region: Region<'a>, mode: Mode) {
        let start = region.offset as usize;
        let new = BlankUse {
            allocation: region.allocation,
            is_early: region.allocation.is_moving(),
            reads: mode == Mode::Read,
            writes: (mode == Mode::Write).then_some(start..start + region.bytes),
        };
        let mut recent = self.blanks.iter_mut().rev().take(RECENT);
        if !recent.any(|known| known.absorb(&new)) {
            self.blanks.push(new);
        }
    }

    /// A repeat costs only time, so a short list is sifted through a small table that may miss some.
    pub(super) fn drop_repeats(&mut self) {
        let List::Many(touched) = &mut self.all else {
            return;
        };
        if touched.len() > usize::from(u8::MAX) {
            touched.sort_unstable_by_key(|&(allocation, mode)| {
                (Arc::as_ptr(allocation), std::cmp::Reverse(mode))
            });
            touched.dedup_by_key(|(allocation, _)| Arc::as_ptr(allocation));
        } else if !touched.is_empty() {
            let (mut places, mut kept) = ([0_u8; 256], 0);
            for index in 0..touched.len() {
                let (allocation, mode) = touched[index];
                let place = &mut places[Arc::as_ptr(allocation).addr() / 16 % 251];
                match touched[..kept].get_mut(usize::from(*place)) {
                    Some((known, its)) if Arc::ptr_eq(known, allocation) => *its = mode.max(*its),
                    _ => {
                        (*place, touched[kept]) = (kept as u8, (allocation, mode));
                        kept += 1;
                    }
                }
            }
            touched.truncate(kept);
        }
    }
}

/// Memory that kernels reach through a table of addresses. As an [`Argument`](crate::Argument),
/// `&targets` adds no parameter, and has the launch fence it all. No method blocks.
pub(crate) struct Targets<'a> {
    pub(super) device: &'a Device,
    pub(super) accesses: Accesses<'a>,
}

impl<'a> Targets<'a> {
    /// An empty list, for kernels on `device`.
    pub(crate) fn new(device: &'a Device) -> Self {
        Self {
            device,
            accesses: Accesses::default(),
        }
    }

    /// Adds memory that the kernels read, and returns its address. Fails if the device cannot
    /// address it.
    #[inline]
    pub(crate) fn read<T: Pod>(&mut self, src: impl Into<Slice<'a, T>>) -> Result<u64> {
        (self.accesses).address(src.into().region(), Mode::Read, self.device)
    }

    /// As [`read`](Self::read), for memory that they write.
    #[inline]
    pub(crate) fn write<T: Pod>(&mut self, dst: impl Into<SliceMut<'a, T>>) -> Result<u64> {
        (self.accesses).address(dst.into().region(), Mode::Write, self.device)
    }
}

impl fmt::Debug for Targets<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Targets")
            .field("device", self.device)
            .finish_non_exhaustive()
    }
}
