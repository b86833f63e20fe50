//! A ledger over all or part of a storage.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use super::scratch::Lease;
use super::storage::Storage;
use crate::fence::{Guard, Ledger, Mark, Marks, Mode};
use crate::heap::{Block, Kind};
use crate::{Device, Fence, Result, Space};

/// The unit of fencing. No two allocations of a storage have buffers that overlap.
pub(crate) struct Allocation {
    pub(crate) ledger: Ledger<Mark>,
    pub(crate) guard: Guard,
    storage: Arc<Storage>,
    /// Its place among a capture's temporaries, if it was made in one.
    pub(super) lease: Option<Box<Lease>>,
}

impl Allocation {
    pub(crate) fn new(device: &Device, block: Block, marks: Marks) -> Self {
        Self::over(Arc::new(Storage::new(device, block)), Ledger::after(marks))
    }

    fn over(storage: Arc<Storage>, ledger: Ledger<Mark>) -> Self {
        Self {
            ledger,
            guard: Guard::default(),
            storage,
            lease: None,
        }
    }

    /// An allocation for the part of this one's memory that `lease` stands for.
    pub(super) fn leased(&self, lease: Lease) -> Self {
        let mut part = Self::over(self.storage.clone(), Ledger::after([]));
        part.lease = Some(Box::new(lease));
        part
    }

    /// An allocation for a part of this one's memory, behind the work that is open on all of it.
    pub(super) fn fork(&self) -> Result<Self> {
        Ok(Self::over(self.storage.clone(), self.ledger.fork()?))
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    #[inline]
    pub(crate) fn space(&self) -> Space {
        self.storage.block.space
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.storage.device
    }

    /// Whether the block is one of our heap's, and not another library's.
    #[inline]
    pub(crate) fn is_own(&self) -> bool {
        self.storage.block.kind != Kind::Foreign
    }

    #[inline]
    pub(super) fn id(&self) -> AllocationId<'_> {
        AllocationId(ptr::from_ref(self).addr(), PhantomData)
    }

    pub(crate) fn stamp(&self, mark: &Mark, mode: Mode, waited: &[Mark]) {
        // A failure here will be met again by whoever needs that mark.
        self.ledger
            .stamp(mark, mode, waited)
            .iter()
            .for_each(|stale| drop(stale.poll()));
    }

    /// What must pass before an access in `mode`.
    #[inline]
    pub(crate) fn fence(&self, mode: Mode) -> Result<Fence> {
        let mut marks = Marks::new();
        self.ledger.conflicts(mode, &mut marks)?;
        Ok(Fence(marks))
    }

    pub(crate) fn describe<T>(
        &self,
        f: &mut fmt::Formatter<'_>,
        kind: &str,
        len: usize,
    ) -> fmt::Result {
        let (element, space, device) = (
            std::any::type_name::<T>(),
            self.space(),
            self.device().ordinal(),
        );
        write!(
            f,
            "{kind}<{element}> {{ len: {len}, space: {space:?}, device: {device} }}"
        )
    }

    /// If nothing else holds the storage, waits for all work on it, calls `detach`, and stops owning its
    /// block.
    pub(crate) fn give_away<R>(&mut self, detach: impl FnOnce() -> Result<R>) -> Result<Option<R>> {
        let work = self.fence(Mode::Write)?;
        let Some(storage) = Arc::get_mut(&mut self.storage) else {
            return Ok(None);
        };
        work.wait()?;
        storage.give_away(detach).map(Some)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let work = self.ledger.close().map(Fence);
        self.storage.inherit(work);
    }
}

/// A graph's hold on an allocation, which makes every operation on that take its guard.
pub(crate) struct Held(Arc<Allocation>);

impl Held {
    /// The terms of [`Guard::hold`] apply.
    pub(crate) fn new(allocation: Arc<Allocation>) -> Self {
        allocation.guard.hold();
        Self(allocation)
    }

    /// Whether no buffer and no other graph has the allocation, or ever will.
    pub(crate) fn is_sole_holder(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some()
    }
}

impl AsRef<Allocation> for Held {
    #[inline]
    fn as_ref(&self) -> &Allocation {
        &self.0
    }
}

impl AsRef<Guard> for Held {
    #[inline]
    fn as_ref(&self) -> &Guard {
        &self.0.guard
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.guard.let_go();
    }
}

/// Tells allocations apart for as long as they are borrowed. Slices with the same id share their
/// fences, and one driver copy may span them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AllocationId<'a>(usize, PhantomData<&'a ()>);
