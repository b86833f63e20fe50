//! Lists of the memory that work reads and writes.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::{Allocation, BlankUse, Region, Runs};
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
#[derive(Default)]
enum List<'a> {
    #[default]
    Empty,
    Few([Access<'a>; FEW], usize),
    Many(Vec<Access<'a>>),
}

impl<'a> List<'a> {
    #[inline]
    fn as_slice(&self) -> &[Access<'a>] {
        match self {
            Self::Empty => &[],
            Self::Few(few, len) => &few[..*len],
            Self::Many(many) => many,
        }
    }

    /// Batches name the same few allocations over and over; `submit` removes the other repeats.
    #[inline]
    fn note(&mut self, access: Access<'a>) {
        match self {
            Self::Empty => *self = Self::Few([access; FEW], 1),
            Self::Few(few, len @ ..FEW) => {
                if !absorb(&mut few[..*len], access) {
                    few[*len] = access;
                    *len += 1;
                }
            }
            _ => self.note_among_many(access),
        }
    }

    fn note_among_many(&mut self, access: Access<'a>) {
        if let Self::Few(few, _) = self {
            if !absorb(few, access) {
                *self = Self::Many([&few[..], &[access]].concat());
            }
        } else if let Self::Many(many) = self {
            let recent = many.len().saturating_sub(RECENT);
            if !absorb(&mut many[recent..], access) {
                many.push(access);
            }
        }
    }
}

/// Has the entry for the same allocation stand for `access` too, if there is one.
#[inline]
fn absorb(known: &mut [Access<'_>], (allocation, mode): Access<'_>) -> bool {
    let same = known.iter_mut().find(|it| Arc::ptr_eq(it.0, allocation));
    same.map(|(_, its)| *its = mode.max(*its)).is_some()
}

impl<'a> Accesses<'a> {
    #[inline]
    pub(super) fn as_slice(&self) -> &[Access<'a>] {
        self.all.as_slice()
    }

    /// Whether a graph holds one of them, a capture has made one, or one is a gate. If not, the work needs no [`Step`](super::Step).
    #[inline]
    pub(super) fn meets_graphs(&self) -> bool {
        !self.blanks.is_empty() || self.as_slice().iter().any(|(it, _)| it.guard.is_held())
    }

    pub(super) fn extend(&mut self, more: &Self) {
        (more.as_slice().iter()).for_each(|&access| self.all.note(access));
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
        self.all.note((region.allocation, mode));
        if let Some(gate) = region.allocation.gate(mode) {
            self.track_gate(gate);
        }
        region.address()
    }

    #[inline(never)]
    fn track_gate(&mut self, gate: &'a Arc<Allocation>) {
        self.all.note((gate, Mode::Read));
    }

    #[cold]
    fn track_blank(&mut self, region: Region<'a>, mode: Mode) {
        let is_early = region.allocation.is_moving();
        let new = BlankUse {
            allocation: region.allocation,
            is_early,
            reads: mode == Mode::Read,
            writes: mode == Mode::Write,
            bytes: Vec::from_iter(is_early.then(|| Runs::dense(region.address(), region.bytes))),
        };
        let mut recent = self.blanks.iter_mut().rev().take(RECENT);
        if !recent.any(|known| known.absorb(&new)) {
            self.blanks.push(new);
        }
    }

    /// Replaces the bytes of the latest region that was added with this address and mode, if its capture needs them.
    #[cold]
    pub(super) fn narrow<I: Iterator<Item = Runs>>(
        &mut self,
        address: u64,
        mode: Mode,
        bytes: impl FnOnce() -> I,
    ) {
        let is_it = |it: &&mut BlankUse<'_>| {
            it.writes == (mode == Mode::Write)
                && it.bytes.first().is_some_and(|it| it.start() == address)
        };
        if let Some(latest) = self.blanks.iter_mut().rev().take(2).find(is_it) {
            latest.bytes = bytes().collect();
        }
    }

    /// A repeat costs only time, so a short list is sifted through a small table that may miss some.
    #[inline]
    pub(super) fn drop_repeats(&mut self) {
        if let List::Many(touched) = &mut self.all {
            Self::sift(touched);
        }
    }

    fn sift(touched: &mut Vec<Access<'a>>) {
        if touched.len() > usize::from(u8::MAX) {
            touched.sort_unstable_by_key(|&(allocation, mode)| {
                (Arc::as_ptr(allocation), std::cmp::Reverse(mode))
            });
            touched.dedup_by_key(|(allocation, _)| Arc::as_ptr(allocation));
        } else {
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
