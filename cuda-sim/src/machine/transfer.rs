//! Copies: what the driver checks at the call, when it holds the host, and what runs later.

use std::ops::Range;

use cuda_rt::Space;

use super::lanes::Lane;
use super::watch::Watch;
use super::{Access, Call, Outcome, Run, State, Step, code, require};
use crate::{Profile, ReportKind};

/// An upload of ordinary memory is staged during the call below this size, and waits from it on.
const STAGED_UPLOAD: u64 = 4 << 20;

/// The size of a copy.
#[derive(Clone, Copy)]
pub struct Extent {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

impl Extent {
    pub fn linear(bytes: usize) -> Self {
        Self {
            width: bytes as u64,
            height: 1,
            depth: 1,
        }
    }

    pub fn bytes(self) -> u64 {
        self.width
            .saturating_mul(self.height)
            .saturating_mul(self.depth)
    }
}

/// What a call says about one of its pointers.
#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    Anything,
    Host,
    Device,
    /// Anything, for a peer copy, which needs no access to another GPU's pool.
    Peer,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    /// The distances between rows and between slices.
    pub pitch: u64,
    pub slice: u64,
    pub expect: Expect,
}

impl Place {
    pub fn linear(address: u64, expect: Expect) -> Self {
        Self {
            address,
            pitch: 0,
            slice: 0,
            expect,
        }
    }

    /// From the first byte to the last, of an extent that is not empty.
    fn span(self, extent: Extent) -> Option<Range<u64>> {
        let rows = self.pitch.checked_mul(extent.height - 1)?;
        let slices = self.slice.checked_mul(extent.depth - 1)?;
        let len = rows.checked_add(slices)?.checked_add(extent.width)?;
        Some(self.address..self.address.checked_add(len)?)
    }

    pub fn rows(self, extent: Extent) -> impl Iterator<Item = u64> {
        (0..extent.depth).flat_map(move |z| {
            (0..extent.height).map(move |y| self.address + z * self.slice + y * self.pitch)
        })
    }
}

/// A checked copy. A kind of `None` is ordinary memory.
pub struct Transfer {
    dst: Place,
    src: Place,
    extent: Extent,
    pub dst_kind: Option<Space>,
    pub src_kind: Option<Space>,
    /// The source as it was during the call, if it was read then. `src` points into it.
    staged: Option<Vec<u8>>,
    is_lost: bool,
}

impl State {
    /// Checks one end of a copy or a memset that is not empty, and tells what memory it is in.
    pub fn check_place(
        &mut self,
        lane: usize,
        place: Place,
        extent: Extent,
    ) -> Outcome<Option<Space>> {
        require(place.address != 0)?;
        let by = (self.caller.index, None);
        let place = match (self.virtual_memory).translate(place.address, Access::Read, by) {
            Ok(address) => Place { address, ..place },
            Err((kind, what)) => {
                self.report(kind, place.span(extent), format_args!("was given {what}"));
                return Err(code::INVALID_VALUE);
            }
        };
        let bytes = place.span(extent).ok_or(code::INVALID_VALUE)?;
        let context = self.lanes[lane].context;
        let (kind, what) = match self.memory.block_at(place.address) {
            None if place.expect != Expect::Device => return Ok(None),
            None => (
                ReportKind::OutOfBounds,
                "a device address outside every allocation".into(),
            ),
            Some(block) => match block.freed_by.filter(|_| !block.owned) {
                Some(free) => (
                    ReportKind::UseAfterFree,
                    format!("{block} after its free by {free}"),
                ),
                None if bytes.end - block.base > block.len => (
                    ReportKind::OutOfBounds,
                    format!("a range that runs past the end of {block}"),
                ),
                None if block.origin.pool.is_some()
                    && place.expect != Expect::Peer
                    && !self.can_reach(context, &block.origin) =>
                {
                    (
                        ReportKind::WrongContext,
                        format!("{block}, whose pool gives it no access"),
                    )
                }
                None => {
                    return self
                        .check_host_side(place, block.origin.kind, bytes)
                        .map(Some);
                }
            },
        };
        self.report(kind, Some(bytes), format_args!("was given {what}"));
        Err(code::INVALID_VALUE)
    }

    /// The driver reads or writes with the CPU what a call declares to be host memory.
    fn check_host_side(&mut self, place: Place, kind: Space, bytes: Range<u64>) -> Outcome<Space> {
        if place.expect == Expect::Host {
            require(kind != Space::Device)?;
            if kind == Space::Managed
                && !self.settings.profile.has_concurrent_managed_access()
                && self.lanes.iter().any(Lane::has_queued_kernel)
            {
                let what = format_args!("treats it as host memory while a kernel is queued");
                self.report(ReportKind::ManagedAccess, Some(bytes), what);
            }
        }
        Ok(kind)
    }

    /// Checks a copy that is not empty.
    pub fn transfer(
        &mut self,
        lane: usize,
        dst: Place,
        src: Place,
        extent: Extent,
    ) -> Outcome<Transfer> {
        let dst_kind = self.check_place(lane, dst, extent)?;
        let src_kind = self.check_place(lane, src, extent)?;
        Ok(Transfer {
            dst,
            src,
            extent,
            dst_kind,
            src_kind,
            staged: None,
            is_lost: self.loses_write(dst.address, src.address),
        })
    }

    fn loses_write(&self, dst: u64, src: u64) -> bool {
        let origin = |address| Some(&self.memory.block_at(address)?.origin);
        self.settings.profile == Profile::TwoGpusLostWrites
            && origin(dst).zip(origin(src)).is_some_and(|(to, from)| {
                let is_granted =
                    |pool: usize| self.memory.pools[pool].peers & (1 << from.device) != 0;
                from.kind == Space::Device
                    && from.device != to.device
                    && to.pool.is_some_and(is_granted)
            })
    }
}

impl Transfer {
    pub fn has_pageable_end(&self) -> bool {
        self.dst_kind.is_none() || self.src_kind.is_none()
    }

    /// Reads the source now, whatever is queued before the copy.
    pub fn stage(&mut self, state: &mut State) {
        let Extent { width, height, .. } = self.extent;
        let mut staged = Vec::<u8>::with_capacity(self.extent.bytes() as usize);
        for row in self.src.rows(self.extent) {
            let row = state.virtual_memory.behind(row);
            if let Some(block) = state.memory.block_at_mut(row) {
                block.backing.prepare(row - block.base, width);
            }
            // SAFETY: `check_place` found the row within an allocation, or it is ordinary memory
            // that the caller of the C function vouches for.
            staged.extend(unsafe { std::slice::from_raw_parts(row as *const u8, width as usize) });
        }
        let address = staged.as_ptr().expose_provenance() as u64;
        self.src = Place {
            address,
            pitch: width,
            slice: width * height,
            expect: Expect::Host,
        };
        (self.src_kind, self.staged) = (None, Some(staged));
    }

    /// Watches the source, or only its first row if others may be writing between the rows.
    fn watch(&self, state: &State) -> Option<Watch> {
        let Place { address, .. } = self.src;
        match self.src_kind {
            Some(Space::Device) => None,
            Some(_) => state.watch_source(address, self.extent.width),
            None if self.staged.is_some() => None,
            // SAFETY: the caller of the C function vouches for the source until the copy has run.
            None => Some(unsafe { state.watch_pageable(address..address + self.extent.width) }),
        }
    }

    fn run(&self, run: &mut Run<'_>) -> Option<()> {
        let width = if self.is_lost { 0 } else { self.extent.width };
        if self.dst_kind.is_none() {
            run.state.last_host_turn = run.state.time;
        }
        for (dst, src) in self.dst.rows(self.extent).zip(self.src.rows(self.extent)) {
            let mut reach = |address: u64, kind: Option<Space>, access| match kind {
                Some(_) => run.touch(address, width, access),
                None => Some(address as *mut u8),
            };
            let from = reach(src, self.src_kind, Access::Read)?;
            let to = reach(dst, self.dst_kind, Access::Write)?;
            // SAFETY: `touch` vouches for simulated memory, `staged` owns a staged source, and the
            // caller of the C function vouches for other ordinary memory.
            unsafe { std::ptr::copy(from, to, width as usize) };
        }
        Some(())
    }
}

impl Call<'_> {
    /// Enqueues copies as one operation, in which they have no order.
    pub fn enqueue_transfers(&mut self, lane: usize, mut transfers: Vec<Transfer>) -> Outcome {
        let watches = transfers
            .iter()
            .filter_map(|transfer| transfer.watch(self))
            .collect();
        self.rng.shuffle(&mut transfers);
        let work = move |run: &mut Run<'_>| {
            run.parts_are_unordered();
            transfers.iter().try_for_each(|transfer| transfer.run(run));
        };
        self.enqueue(lane, Step::Copy(Box::new(work), watches))
    }

    /// One copy: asynchronous on `stream`, or else "synchronous" on the legacy stream.
    pub fn copy(
        &mut self,
        dst: Place,
        src: Place,
        extent: Extent,
        stream: Option<usize>,
    ) -> Outcome {
        use Space::{Device, Pinned};
        let lane = self.work_lane(stream.unwrap_or(0))?;
        if extent.bytes() == 0 {
            return Ok(());
        }
        let mut transfer = self.transfer(lane, dst, src, extent)?;
        let synchronous = stream.is_none();
        self.pageable_async_copies += u64::from(!synchronous && transfer.has_pageable_end());
        if self.is_capturing(lane)? {
            // The graph keeps the addresses, and reads them at each launch.
            return self.enqueue_transfers(lane, vec![transfer]);
        }
        // Whether the call waits for the copy, and whether the manual promises that it does.
        let (waits, promised) = match (transfer.dst_kind, transfer.src_kind) {
            (None, _) => (true, synchronous),
            (Some(Pinned), None | Some(Pinned)) => (true, synchronous),
            (Some(Device), Some(Device)) => (false, false),
            (_, Some(_)) => (synchronous, synchronous),
            (Some(kind), None) => {
                // The call returns once the source is staged, and the rest happens later.
                if synchronous {
                    self.synchronize_lane(lane)?;
                } else if extent.bytes() >= STAGED_UPLOAD {
                    self.follow_legacy_rules(lane);
                    self.wait_for(self.tail(lane).point)?;
                }
                transfer.stage(self);
                let waits = synchronous && kind != Device;
                (waits, waits)
            }
        };
        self.enqueue_transfers(lane, vec![transfer])?;
        match (waits, promised) {
            (true, true) => self.synchronize(&self.tail(lane)),
            (true, false) => self.wait_for(self.tail(lane).point),
            (false, _) => Ok(()),
        }
    }
}
