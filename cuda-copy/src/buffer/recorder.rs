//! The memory of the capture that is open on this thread.
//!
//! A recorder is found only through its thread and only while it is open, so a recording stream that
//! strays from either takes no work.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use super::scratch::{LARGE, Lease, Scratch, Span};
use super::slabs::{Slab, Slabs};
use super::{Allocation, BlankUse, Held, KeptOpen, Reach, Region};
use crate::fence::Mode;
use crate::heap::{ALIGNMENT, Request};
use crate::support::{capturing, invalid, lock, unless_out_of_memory};
use crate::{Error, ErrorKind, Result, Space, Stream};

thread_local! {
    // With no destructor, this stays usable while the thread's other locals are dropped.
    static OPEN: ManuallyDrop<RefCell<Option<Rc<Recorder>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// What a graph must keep alive.
#[derive(Default)]
pub(crate) struct Contents {
    /// The allocations that buffers may refer to, by their addresses.
    pub(crate) named: BTreeMap<usize, (Held, Mode)>,
    /// Those of them that were [blank](Allocation::is_blank), and that the graph reads before it writes them.
    pub(crate) blank_inputs: BTreeMap<usize, Arc<Allocation>>,
    /// The blocks that the capture's own buffers lie in, by their numbers in its scratch.
    pub(crate) slabs: BTreeMap<usize, Arc<Slab>>,
    /// The gates that its calls pass, by their addresses. The driver refuses to record or instantiate a copy of
    /// unmapped memory, and another library's replays pass no gate.
    pub(crate) open_gates: BTreeMap<usize, KeptOpen>,
    /// Kernels and the workspace, by their addresses.
    pub(crate) kept: BTreeMap<usize, Arc<dyn Any + Send + Sync>>,
}

impl Contents {
    pub(super) fn name(&mut self, allocation: &Arc<Allocation>, mode: Mode) {
        let entry = self.named.entry(key(allocation));
        let (_, known) = entry.or_insert_with(|| (Held::new(allocation.clone()), mode));
        *known = mode.max(*known);
    }

    fn mode_of(&self, allocation: &Arc<Allocation>) -> Option<Mode> {
        self.named.get(&key(allocation)).map(|(_, mode)| *mode)
    }
}

pub(super) fn key(allocation: &Arc<Allocation>) -> usize {
    Arc::as_ptr(allocation).addr()
}

pub(crate) struct Recorder {
    stream: u64,
    /// Whether the graph is another library's, whose replays we never see.
    pub(crate) is_foreign: bool,
    /// The stream that the capture's memory is allocated on: the one it was started on, if it is ours.
    pub(crate) origin: Stream,
    beside: OnceCell<Stream>,
    /// No cell is borrowed across an allocation, which may run an owner's drop.
    pub(super) contents: RefCell<Contents>,
    pub(super) made: RefCell<Vec<Weak<Allocation>>>,
    pub(super) family: Arc<Slabs>,
    /// Every slab that the scratch has, used or not.
    slabs: RefCell<Vec<Arc<Slab>>>,
    scratch: Arc<Mutex<Scratch>>,
    withheld: Error,
}

/// If `stream` is a capture's, an ordinary stream to upload its constants on, where they wait for no
/// other work. Fails for that of a capture which is not open on this thread.
#[inline]
pub(crate) fn stream_beside(stream: &Stream) -> Result<Option<Stream>> {
    Recorder::of(stream)?.map(|it| it.beside()).transpose()
}

pub(crate) fn check_space(space: Space) -> Result<()> {
    match space {
        Space::Device => Ok(()),
        _ => Err(capturing!(
            "a graph cannot use {space} memory, since the host could be viewing it during a replay: keep the data in a device buffer, and copy or read that outside the capture"
        )),
    }
}

impl Recorder {
    /// Opens a recorder for `stream` on this thread, which must have none.
    pub(super) fn open(origin: &Stream, stream: &Stream) -> Rc<Self> {
        let is_foreign = !stream.core().owned;
        let family = match is_foreign {
            true => Slabs::new(origin.device()),
            false => Slabs::of(origin),
        };
        let (slabs, mut scratch) = (family.existing(), Scratch::default());
        for slab in &slabs {
            scratch.add(slab.allocation.storage().block.size, slab.is_for_large);
        }
        let recorder = Rc::new(Self {
            stream: stream.core().id(),
            is_foreign,
            origin: origin.clone(),
            beside: OnceCell::new(),
            contents: RefCell::default(),
            made: RefCell::default(),
            family,
            slabs: RefCell::new(slabs),
            scratch: Arc::new(Mutex::new(scratch)),
            withheld: capturing!(
                "the buffer was made inside a capture that is still open: until that ends, only its calls can use it"
            ),
        });
        OPEN.with(|open| open.replace(Some(recorder.clone())));
        recorder
    }

    /// Makes the capture take no more calls.
    pub(super) fn close(self: &Rc<Self>) {
        OPEN.with(|open| open.borrow_mut().take_if(|open| Rc::ptr_eq(open, self)));
    }

    /// The recorder behind `stream`, if that is a capture's.
    #[inline]
    pub(crate) fn of(stream: &Stream) -> Result<Option<Rc<Self>>> {
        match stream.core().records {
            true => Self::find(stream).map(Some),
            false => Ok(None),
        }
    }

    fn find(stream: &Stream) -> Result<Rc<Self>> {
        let open = OPEN.with(|open| open.borrow().clone());
        (open.filter(|recorder| recorder.stream == stream.core().id())).ok_or_else(|| {
            capturing!(
                "a capture takes calls only from its own thread, and only until its closure returns: use the stream or queue that it was started on"
            )
        })
    }

    pub(crate) fn is_open_on_this_thread() -> bool {
        OPEN.with(|open| open.borrow().is_some())
    }

    fn beside(&self) -> Result<Stream> {
        if let Some(stream) = self.beside.get() {
            return Ok(stream.clone());
        }
        let stream = Stream::new(self.origin.device())?;
        Ok(self.beside.get_or_init(|| stream).clone())
    }

    /// The allocation's lease, if this capture made it.
    fn lease_of<'a>(&self, allocation: &'a Allocation) -> Option<&'a Lease> {
        (allocation.lease.as_deref()).filter(|lease| lease.is_from(&self.scratch))
    }

    fn check_one(&self, allocation: &Arc<Allocation>) -> Result<()> {
        if self.lease_of(allocation).is_some() {
            return Ok(());
        }
        check_space(allocation.space())?;
        if allocation.storage().block.is_borrowed() {
            // What is borrowed inside a joined capture is withheld from all other work.
            let is_for_this =
                |error: Error| self.is_foreign && error.kind() == ErrorKind::Capturing;
            return allocation.ledger.check().is_err_and(is_for_this).then_some(()).ok_or_else(|| {
                capturing!("a graph cannot use borrowed memory, since a replay could come after the borrow: copy it to a buffer outside the capture, or adopt it")
            });
        }
        let (offset, bytes, device) = (0, 0, self.origin.device());
        let region = Region {
            allocation,
            offset,
            bytes,
        };
        if region.reach(device)? == Reach::CopyOnly {
            let (here, there) = (device.ordinal(), allocation.device().ordinal());
            return Err(capturing!(
                "a graph on device {here} cannot copy memory of device {there}: enable peer access, or copy outside the capture"
            ));
        }
        allocation.ledger.check()
    }

    /// Fails if the capture cannot record a call that uses these, and keeps their gates open otherwise. `blanks` are
    /// some of `touched`.
    pub(crate) fn check(
        &self,
        touched: &[(&Arc<Allocation>, Mode)],
        blanks: &[BlankUse<'_>],
    ) -> Result<()> {
        touched.iter().try_for_each(|(it, _)| self.check_one(it))?;
        (blanks.iter()).try_for_each(|it| match self.lease_of(it.allocation) {
            Some(lease) if it.reads && !lease.is_written() => Err(invalid!(
                "the call reads a buffer that this capture allocated, and no recorded call has written: make inputs outside the capture, or start the buffer with `zeros`"
            )),
            Some(_) => Ok(()),
            None => it.refuse_early(),
        })?;
        for (gate, _) in touched.iter().filter(|(it, _)| it.is_gate()) {
            if let Entry::Vacant(entry) = self.contents.borrow_mut().open_gates.entry(key(gate)) {
                entry.insert(KeptOpen::new(gate)?);
            }
        }
        Ok(())
    }

    /// Holds all that an operation has borrowed, and has `enqueue` record its work. If the
    /// [check](Self::check) fails, it does neither.
    pub(crate) fn record<E: From<Error>>(
        &self,
        touched: &[(&Arc<Allocation>, Mode)],
        blanks: &[BlankUse<'_>],
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.check(touched, blanks)?;
        let is_held =
            |it: &Allocation| self.lease_of(it).is_none() && !it.storage().block.is_borrowed();
        let mut contents = self.contents.borrow_mut();
        for &BlankUse { allocation: it, .. } in blanks.iter().filter(|it| it.reads) {
            if is_held(it) && contents.mode_of(it) != Some(Mode::Write) {
                contents.blank_inputs.insert(key(it), it.clone());
            }
        }
        for (allocation, mode) in touched.iter().filter(|(it, _)| is_held(it)) {
            contents.name(allocation, *mode);
        }
        drop(contents);
        enqueue()?;
        // What a call reads, it reads before it writes.
        for writes in [false, true] {
            for blank in blanks.iter().filter(|it| it.writes == writes) {
                if let Some(lease) = self.lease_of(blank.allocation) {
                    lease.note(blank);
                }
            }
        }
        Ok(())
    }

    /// Fails if work that runs now would overtake a conflicting call, which this thread has made before it
    /// in a capture that is still open.
    pub(crate) fn refuse_overtaking(touched: &[(&Arc<Allocation>, Mode)]) -> Result<()> {
        let Some(recorder) = OPEN.with(|open| open.borrow().clone()) else {
            return Ok(());
        };
        let contents = recorder.contents.borrow();
        let conflicts = |(it, mode): &(&Arc<Allocation>, Mode)| {
            (contents.mode_of(it)).is_some_and(|recorded| recorded.max(*mode) == Mode::Write)
        };
        match touched.iter().any(conflicts) {
            false => Ok(()),
            true => Err(capturing!(
                "the call would run at once, ahead of a recorded call that uses the same buffer: make it on the queue that the capture's closure gets, or after the capture"
            )),
        }
    }

    /// Keeps `value` for as long as the graph lives.
    pub(crate) fn keep(&self, value: Arc<dyn Any + Send + Sync>) {
        let mut contents = self.contents.borrow_mut();
        (contents.kept.entry(Arc::as_ptr(&value).addr())).or_insert(value);
    }

    /// Device memory for `bytes`, between 1 and `isize::MAX`.
    pub(super) fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let size = bytes.next_multiple_of(ALIGNMENT);
        let mut scratch = lock(&self.scratch);
        let reused = scratch.find(size).map(|free| scratch.cut(free, size));
        drop(scratch);
        let span = reused.map_or_else(|| self.grow(size), Ok)?;
        let slab = &self.slabs.borrow()[span.slab];
        (self.contents.borrow_mut().slabs.entry(span.slab)).or_insert_with(|| slab.clone());
        let address = slab.allocation.base() + span.offset as u64;
        let lease = Lease::new(&self.scratch, span, address, !self.is_foreign);
        let allocation = Arc::new(self.family.order.leased(lease));
        allocation.ledger.withhold(&self.withheld);
        self.made.borrow_mut().push(Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// The start of a new slab.
    fn grow(&self, size: usize) -> Result<Span> {
        let roomy = lock(&self.scratch).next_slab(size);
        let request = Request::buffer(Space::Device);
        let take = |request, size| super::owned::allocate(&self.origin, request, size);
        let spare = match roomy > size {
            true => unless_out_of_memory(take(request.without_waiting(), roomy))?,
            false => None,
        };
        let block = spare.map_or_else(|| take(request, size), Ok)?;
        let (whole, is_for_large) = (block.storage().block.size, size >= LARGE);
        (self.slabs.borrow_mut()).push(self.family.add(block, is_for_large));
        let mut scratch = lock(&self.scratch);
        let free = scratch.add(whole, is_for_large);
        Ok(scratch.cut(free, size))
    }
}
