//! One operation as it runs: every access that it makes to memory is checked here.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use cuda_rt::Space;
use cuda_sys::driver::CUresult;

use super::clock::{Actor, Stamp};
use super::history::{self, Conflict};
use super::{Access, Block, State, code};
use crate::ReportKind;

pub struct Run<'a> {
    pub state: &'a mut State,
    actor: Actor,
    now: Stamp,
    /// A kernel needs a mapping of a peer's memory. A copy engine does not.
    is_kernel: bool,
    /// The reads and the writes so far, if the operation's parts have no order among themselves.
    parts: Option<[Vec<Range<u64>>; 2]>,
    /// One report of each kind is enough for an operation.
    reported: Vec<ReportKind>,
}

impl<'a> Run<'a> {
    pub(super) fn new(state: &'a mut State, actor: Actor, now: Stamp, is_kernel: bool) -> Self {
        Self {
            state,
            actor,
            now,
            is_kernel,
            parts: None,
            reported: Vec::new(),
        }
    }

    /// Reports that this operation did `what`.
    pub fn report(&mut self, kind: ReportKind, bytes: Option<Range<u64>>, what: fmt::Arguments) {
        if !self.reported.contains(&kind) {
            self.reported.push(kind);
            self.state
                .reports
                .add(kind, bytes, format_args!("{} {what}", self.actor));
        }
    }

    pub fn fault(&mut self, code: CUresult) {
        self.state.fault(code);
    }

    /// Reports an access that a GPU would fault on, and faults.
    fn stray<T>(&mut self, kind: ReportKind, bytes: Range<u64>, what: String) -> Option<T> {
        self.report(kind, Some(bytes), format_args!("{what}"));
        self.fault(code::ILLEGAL_ADDRESS);
        None
    }

    /// From here on, bytes that this operation writes may not be touched by it a second time.
    pub fn parts_are_unordered(&mut self) {
        self.parts = Some(Default::default());
    }

    pub(super) fn finish(mut self) {
        if let Some([reads, mut writes]) = self.parts.take()
            && let Some(bytes) = history::overlap(&mut writes, &reads)
        {
            let what = format_args!("writes bytes that another part of the same call touches");
            self.report(ReportKind::Race, Some(bytes), what);
        }
    }

    /// Checks and records an access. The pointer is good for `len` bytes until the operation ends.
    /// `None` means that the machine has faulted.
    pub fn touch(&mut self, address: u64, len: u64, access: Access) -> Option<*mut u8> {
        if len == 0 {
            return Some(std::ptr::dangling_mut());
        }
        let context = self.state.lanes[self.now.point.lane].context;
        let kernel_on = self.is_kernel.then(|| self.state.contexts[context].device);
        let (asked, by) = (address, (self.actor.call, kernel_on));
        let address = match self.state.virtual_memory.translate(asked, access, by) {
            Ok(address) => address,
            Err((kind, what)) => {
                let bytes = asked..asked.saturating_add(len);
                return self.stray(kind, bytes, format!("{access} {what}"));
            }
        };
        let bytes = address..address.saturating_add(len);
        let Some(block) = self.state.memory.block_at(address) else {
            let what = format!("{access} outside every allocation");
            return self.stray(ReportKind::OutOfBounds, bytes, what);
        };
        if bytes.end - block.base > block.mapped.unwrap_or(block.backing.capacity) {
            let what = format!("{access} past the end of {block}");
            return self.stray(ReportKind::OutOfBounds, bytes, what);
        }
        if self.is_kernel && address == asked && !self.state.can_reach(context, &block.origin) {
            let what = format!("{access} {block}, which is on a GPU that it has no access to");
            return self.stray(ReportKind::WrongContext, bytes, what);
        }
        let is_pinned = block.origin.kind == Space::Pinned;
        if block.mapped.is_none() {
            // A GPU rarely faults on this, so the access goes ahead and meets junk.
            let what = match block.freed_by.filter(|_| !block.owned || block.is_orphaned) {
                Some(free) => format!("{access} {block} after its free by {free}"),
                None => format!("{access} {block}, and is not ordered after that allocation"),
            };
            self.report(
                ReportKind::UseAfterFree,
                Some(bytes.clone()),
                format_args!("{what}"),
            );
        }
        if self.is_kernel && is_pinned {
            self.state.pinned_bytes_by_kernels += len;
        }
        if let Some(parts) = &mut self.parts {
            parts[access as usize].push(bytes.clone());
        }
        let block = self.record(bytes, access)?;
        block.backing.prepare(address - block.base, len);
        Some(address as *mut u8)
    }

    /// Checks an access against the history of its block, and adds it.
    fn record(&mut self, bytes: Range<u64>, access: Access) -> Option<&mut Block> {
        let State {
            memory,
            lanes,
            observed,
            time,
            ..
        } = &mut *self.state;
        let block = memory.block_at_mut(bytes.start)?;
        let conflict = block.history.conflict(&self.now, &bytes, access);
        block
            .history
            .record((&self.now, self.actor), bytes.clone(), access, |lane| {
                // This operation may have more accesses to make.
                let known = match lane == self.now.point.lane {
                    true => observed.get(lane),
                    false => observed.get(lane).min(self.now.before.get(lane)),
                };
                let others = lanes.iter().enumerate().filter(|&(other, _)| other != lane);
                let oldest = others.filter_map(|(_, other)| other.queue.front());
                oldest.fold(known, |tick, op| tick.min(op.before.get(lane)))
            });
        if access == Access::Write && block.is_host_visible() {
            let pages = block.pages(&bytes);
            block.page_written[pages].fill(*time);
        }
        if let Some(Conflict {
            actor,
            access: theirs,
            bytes,
        }) = conflict
            && !self.reported.contains(&ReportKind::Race)
        {
            let name = block.to_string();
            let what = format_args!("{access} what {actor} {theirs}, in no fixed order, in {name}");
            self.report(ReportKind::Race, Some(bytes), what);
        }
        self.state.memory.block_at_mut(bytes.start)
    }

    /// Like [`Run::touch`], for bytes that must start on a multiple of `alignment`.
    pub fn touch_aligned(
        &mut self,
        address: u64,
        len: u64,
        alignment: u64,
        access: Access,
    ) -> Option<*mut u8> {
        if len > 0 && !address.is_multiple_of(alignment) {
            self.fault(code::MISALIGNED_ADDRESS);
            return None;
        }
        self.touch(address, len, access)
    }

    fn touch_elements<T>(&mut self, address: u64, len: usize, access: Access) -> Option<*mut u8> {
        let bytes = len.saturating_mul(size_of::<T>()) as u64;
        self.touch_aligned(address, bytes, align_of::<T>() as u64, access)
    }

    pub fn read<T: Pod>(&mut self, address: u64, len: usize) -> Option<Vec<T>> {
        let from = self.touch_elements::<T>(address, len, Access::Read)?;
        let mut values = bytemuck::zeroed_vec::<T>(len);
        // SAFETY: `touch` vouches for the source, the vector is as long, and any bytes are a `T`.
        unsafe { from.copy_to_nonoverlapping(values.as_mut_ptr().cast(), size_of_val(&*values)) };
        Some(values)
    }

    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> Option<()> {
        let to = self.touch_elements::<T>(address, values.len(), Access::Write)?;
        // SAFETY: `touch` vouches for the destination, and a `T` has no padding.
        unsafe { to.copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Some(())
    }

    /// A stream-ordered allocation takes effect. It counts as a write, which every use must follow.
    pub(super) fn allocate(&mut self, base: u64, len: u64) {
        if let Some(block) = self
            .state
            .memory
            .block_at_mut(base)
            .filter(|it| it.base == base)
        {
            block.map(len.min(block.backing.capacity));
            self.record(base..base + len, Access::Write);
        }
    }

    /// A stream-ordered free takes effect. Tells whether `id` is the block's newest allocation.
    pub(super) fn free(&mut self, base: u64, id: u64) -> bool {
        let Some(block) = self.state.memory.block_at_mut(base) else {
            return false;
        };
        let (whole, is_newest) = (base..base + block.backing.capacity, block.id == id);
        let unordered = match block.history.conflict(&self.now, &whole, Access::Write) {
            Some(Conflict {
                actor,
                access,
                bytes,
            }) => Some((bytes, format!("{actor}, which {access} it"))),
            None => block
                .mapped
                .is_none()
                .then(|| (whole, "that allocation".to_owned())),
        };
        if let Some((bytes, other)) = unordered {
            let name = block.to_string();
            let what = format_args!("frees {name}, and is not ordered after {other}");
            self.report(ReportKind::UseAfterFree, Some(bytes), what);
        }
        self.state.memory.release(base, id);
        is_newest
    }
}

impl Block {
    /// The entries of `page_written` that cover `bytes`.
    pub(super) fn pages(&self, bytes: &Range<u64>) -> Range<usize> {
        let (start, end) = (bytes.start - self.base, bytes.end - self.base);
        (start / Self::PAGE) as usize..end.div_ceil(Self::PAGE) as usize
    }
}
