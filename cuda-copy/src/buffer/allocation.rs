//! A ledger over all or part of a storage.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{fmt, ptr};

use super::scratch::Lease;
use super::storage::Storage;
use super::{Gates, Runs};
use crate::fence::{Guard, Ledger, Mark, Marks, Mode};
use crate::heap::{Block, Kind};
use crate::support::{capturing, invalid};
use crate::{Device, Fence, Result, Space};

/// The unit of fencing. No two allocations of a storage have buffers that overlap.
pub(crate) struct Allocation {
    pub(crate) ledger: Ledger<Mark>,
    pub(crate) guard: Guard,
    /// With a lease, it has no bytes, and only says which device and space this is of.
    storage: Arc<Storage>,
    /// Its place among a capture's temporaries, and where it has gone since, if it was made in one.
    pub(super) lease: Option<Box<Lease>>,
    is_blank: AtomicBool,
    role: Role,
}

/// What an allocation is to a mapping.
#[derive(Clone)]
enum Role {
    Plain,
    Part(Arc<Gates>),
    Gate,
}

impl Allocation {
    pub(crate) fn new(device: &Device, block: Block, marks: Marks) -> Self {
        Self::over(Arc::new(Storage::new(device, block)), Ledger::after(marks))
    }

    /// A ledger over no memory, to order work on memory that no buffer names.
    pub(crate) fn empty(device: &Device, marks: Marks) -> Self {
        Self::new(device, Block::empty(Space::Device), marks)
    }

    fn over(storage: Arc<Storage>, ledger: Ledger<Mark>) -> Self {
        Self {
            ledger,
            guard: Guard::default(),
            storage,
            lease: None,
            is_blank: AtomicBool::new(false),
            role: Role::Plain,
        }
    }

    /// The first part of a mapping, which is all of `block`, and the mapping's gates.
    pub(crate) fn mapped(device: &Device, block: Block) -> (Self, Arc<Gates>) {
        let mut whole = Self::new(device, block, Marks::new());
        let gates = Arc::new(Gates::new(|| {
            let mut gate = Self::over(whole.storage.clone(), Ledger::after([]));
            gate.role = Role::Gate;
            gate
        }));
        whole.role = Role::Part(gates.clone());
        (whole, gates)
    }

    /// If it is part of a mapping, the gate that an access in `mode` must also name.
    #[inline]
    pub(crate) fn gate(&self, mode: Mode) -> Option<&Arc<Allocation>> {
        match &self.role {
            Role::Part(gates) => Some(gates.of(mode)),
            Role::Plain | Role::Gate => None,
        }
    }

    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        matches!(self.role, Role::Part(_))
    }

    #[inline]
    pub(crate) fn is_gate(&self) -> bool {
        matches!(self.role, Role::Gate)
    }

    /// A blank allocation for the memory that `lease` stands for. `self` must be [empty](Self::empty).
    pub(super) fn leased(&self, lease: Lease) -> Self {
        let mut part = Self::over(self.storage.clone(), Ledger::after([]));
        (part.lease, part.is_blank) = (Some(Box::new(lease)), AtomicBool::new(true));
        part
    }

    /// An allocation for a part of this one's memory, behind the work that is open on all of it. Its base is
    /// that of the storage.
    pub(super) fn fork(&self) -> Result<Self> {
        let mut part = Self::over(self.shared_storage().clone(), self.ledger.fork()?);
        part.is_blank = AtomicBool::new(self.is_blank());
        part.role = self.role.clone();
        Ok(part)
    }

    #[inline]
    pub(super) fn shared_storage(&self) -> &Arc<Storage> {
        let home = self.lease.as_ref().and_then(|lease| lease.home.get());
        home.map_or(&self.storage, |(storage, _)| storage)
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Storage {
        self.shared_storage()
    }

    /// The address that its buffers and slices count from. That changes once for a buffer which outlives the
    /// capture that made it, and never for another.
    #[inline]
    pub(crate) fn base(&self) -> u64 {
        match &self.lease {
            None => self.storage.block.address,
            Some(lease) => (lease.home.get()).map_or(lease.address, |(_, address)| *address),
        }
    }

    /// Whether the [base](Self::base) may still change. Only a [blank](Self::is_blank) allocation's can.
    pub(crate) fn is_moving(&self) -> bool {
        (self.lease.as_ref()).is_some_and(|lease| lease.may_move && lease.home.get().is_none())
    }

    pub(super) fn is_of_open_capture(&self) -> bool {
        (self.lease.as_ref()).is_some_and(|lease| lease.is_of_open_capture())
    }

    /// Whether a capture made it, and no work that really runs has written any of it.
    #[inline]
    pub(crate) fn is_blank(&self) -> bool {
        self.is_blank.load(Acquire)
    }

    /// The writer must still have its guard.
    #[inline]
    pub(crate) fn note_written(&self) {
        if self.is_blank() {
            self.is_blank.store(false, Release);
        }
    }

    /// Fails if it is blank, for work that would really read it.
    pub(crate) fn refuse_blank(&self) -> Result<()> {
        if !self.is_blank() {
            return Ok(());
        }
        self.ledger.check()?;
        if self.lease.as_ref().is_some_and(|it| !it.is_written()) {
            return Err(invalid!(
                "the buffer was made in a capture, and neither a recorded call nor a later one has written it: write it first"
            ));
        }
        Err(invalid!(
            "the buffer was made in a capture, whose calls have not run, and nothing has written it since: replay the graph first"
        ))
    }

    /// Fails if a graph holds it. `harm` says what would go wrong.
    pub(crate) fn refuse_held(&self, harm: &str) -> Result<()> {
        if !self.guard.is_held() {
            return Ok(());
        }
        self.ledger.check()?;
        Err(invalid!(
            "a graph holds the buffer, and {harm}: drop the graph first, or do this before the capture"
        ))
    }

    #[inline]
    pub(crate) fn space(&self) -> Space {
        self.storage.block.space
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.storage.device
    }

    /// Whether the block is one of our heap's, and not a mapping or another library's.
    #[inline]
    pub(crate) fn is_own(&self) -> bool {
        self.storage.block.kind != Kind::Foreign
    }

    #[inline]
    pub(super) fn id(&self) -> AllocationId<'_> {
        AllocationId(ptr::from_ref(self).addr(), PhantomData)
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
        let home = self.lease.as_mut().and_then(|lease| lease.home.get_mut());
        let Some(storage) = Arc::get_mut(home.map_or(&mut self.storage, |it| &mut it.0)) else {
            return Ok(None);
        };
        work.wait()?;
        storage.give_away(detach).map(Some)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let work = self.ledger.close().map(Fence);
        self.storage().inherit(work);
    }
}

/// An operation's use of an allocation that was [blank](Allocation::is_blank) when it was named.
#[derive(Clone)]
pub(crate) struct BlankUse<'a> {
    pub(crate) allocation: &'a Arc<Allocation>,
    /// Whether the operation got an address that only the allocation's own capture can use.
    pub(crate) is_early: bool,
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    /// Which bytes, if the address is early.
    pub(crate) bytes: Vec<Runs>,
}

impl BlankUse<'_> {
    /// Takes `other` in, if one entry can stand for both.
    pub(crate) fn absorb(&mut self, other: &Self) -> bool {
        let fits =
            Arc::ptr_eq(self.allocation, other.allocation) && !self.is_early && !other.is_early;
        self.reads |= fits && other.reads;
        self.writes |= fits && other.writes;
        fits
    }

    /// Fails if the address is early. Only the allocation's own capture may skip this check.
    pub(crate) fn refuse_early(&self) -> Result<()> {
        if !self.is_early {
            return Ok(());
        }
        self.allocation.ledger.check()?;
        Err(capturing!(
            "the buffer's address was taken inside the capture that made it, and it has moved since: make the operation or the pointer array again"
        ))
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
