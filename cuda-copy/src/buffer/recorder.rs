//! The memory of the capture that is open on this thread.
//!
//! A recorder is found only through its thread and only while it is open, so a recording stream that
//! strays from either takes no work.

use std::any::Any;
use std::cell::{OnceCell, Ref, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;

use super::scratch::{Lease, Scratch, Span};
use super::{Allocation, Held, Reach, Region};
use crate::fence::Mode;
use crate::heap::{ALIGNMENT, Request};
use crate::support::{capturing, invalid, lock};
use crate::{Error, ErrorKind, Result, Slice, Space, Stream};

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
    /// The blocks that the capture's own buffers lie in.
    pub(crate) slabs: Vec<Allocation>,
    /// Kernels and the workspace, by their addresses.
    pub(crate) kept: BTreeMap<usize, Arc<dyn Any + Send + Sync>>,
}

impl Contents {
    fn name(&mut self, allocation: &Arc<Allocation>, mode: Mode) {
        let entry = self.named.entry(Arc::as_ptr(allocation).addr());
        let (_, known) = entry.or_insert_with(|| (Held::new(allocation.clone()), mode));
        *known = mode.max(*known);
    }
}

pub(crate) struct Recorder {
    stream: u64,
    /// Whether the graph is another library's, whose replays we never see.
    pub(crate) is_foreign: bool,
    /// The stream that the capture's memory is allocated on: the one it was started on, if it is ours.
    pub(crate) origin: Stream,
    beside: OnceCell<Stream>,
    /// No cell is borrowed across an allocation, which may run an owner's drop.
    contents: RefCell<Contents>,
    made: RefCell<Vec<Weak<Allocation>>>,
    scratch: Arc<Mutex<Scratch>>,
    withheld: Error,
}

/// If `stream` is a capture's, an ordinary stream to upload its constants on, where they wait for no
/// other work. Fails for that of a capture which is not open on this thread.
#[inline]
pub(crate) fn stream_beside(stream: &Stream) -> Result<Option<Stream>> {
    Recorder::of(stream)?.map(|it| it.beside()).transpose()
}

/// Fails if `stream` is a capture's, and an operation there could not name `slice`.
#[inline]
pub(crate) fn check_recordable<T: Pod>(stream: &Stream, slice: Slice<'_, T>) -> Result<()> {
    match Recorder::of(stream)? {
        Some(recorder) if slice.region().bytes > 0 => recorder.check(slice.region().allocation),
        _ => Ok(()),
    }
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

    fn is_maker_of(&self, allocation: &Allocation) -> bool {
        (allocation.lease.as_ref()).is_some_and(|lease| lease.is_from(&self.scratch))
    }

    fn check(&self, allocation: &Arc<Allocation>) -> Result<()> {
        if self.is_maker_of(allocation) {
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
        let (address, bytes, device) = (0, 0, self.origin.device());
        let region = Region {
            allocation,
            address,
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

    /// Holds all that an operation has borrowed, or fails and holds none of it.
    pub(crate) fn hold(&self, touched: &[(&Arc<Allocation>, Mode)]) -> Result<()> {
        touched.iter().try_for_each(|(it, _)| self.check(it))?;
        let mut contents = self.contents.borrow_mut();
        let is_held = |it: &Allocation| !self.is_maker_of(it) && !it.storage().block.is_borrowed();
        for (allocation, mode) in touched.iter().filter(|(it, _)| is_held(it)) {
            contents.name(allocation, *mode);
        }
        Ok(())
    }

    /// Keeps `value` for as long as the graph lives.
    pub(crate) fn keep(&self, value: Arc<dyn Any + Send + Sync>) {
        let mut contents = self.contents.borrow_mut();
        (contents.kept.entry(Arc::as_ptr(&value).addr())).or_insert(value);
    }

    /// Device memory for `bytes`, between 1 and `isize::MAX`, and its address.
    pub(super) fn allocate(&self, bytes: usize) -> Result<(Arc<Allocation>, u64)> {
        let size = bytes.next_multiple_of(ALIGNMENT);
        let reused = lock(&self.scratch).take(size);
        let span = reused.map_or_else(|| self.grow(size), Ok)?;
        let slab = Ref::map(self.contents.borrow(), |it| &it.slabs[span.slab]);
        let allocation = Arc::new(slab.leased(Lease::new(&self.scratch, span)));
        allocation.ledger.withhold(&self.withheld);
        // Until the graph takes over, if the buffer lasts that long.
        allocation.guard.hold();
        self.made.borrow_mut().push(Arc::downgrade(&allocation));
        Ok((
            allocation,
            slab.storage().block.address + span.offset as u64,
        ))
    }

    fn grow(&self, size: usize) -> Result<Span> {
        let roomy = lock(&self.scratch).next_slab(size);
        let request = Request::buffer(Space::Device);
        let take = |request, size| super::owned::allocate(&self.origin, request, size);
        let spare = (roomy > size).then(|| take(request.without_waiting(), roomy));
        let slab = match spare {
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            Some(Ok(slab)) => slab,
            Some(Err(_)) | None => take(request, size)?,
        };
        let slabs = &mut self.contents.borrow_mut().slabs;
        let whole = Span {
            size: slab.storage().block.size,
            slab: slabs.len(),
            offset: 0,
        };
        slabs.push(slab);
        Ok(lock(&self.scratch).cut(whole, size))
    }

    /// The buffers that were made here and have not been dropped.
    fn survivors(&self) -> impl Iterator<Item = Arc<Allocation>> + use<> {
        self.made.take().into_iter().filter_map(|it| it.upgrade())
    }
}

/// Keeps a recorder open on this thread. Dropping it unfinished loses the buffers made in it.
pub(crate) struct Recording(Rc<Recorder>);

impl Recording {
    /// No other may be open on this thread.
    pub(crate) fn open(origin: &Stream, stream: &Stream) -> Self {
        let recorder = Rc::new(Recorder {
            stream: stream.core().id(),
            is_foreign: !stream.core().owned,
            origin: origin.clone(),
            beside: OnceCell::new(),
            contents: RefCell::default(),
            made: RefCell::default(),
            scratch: Arc::default(),
            withheld: capturing!(
                "the buffer was made inside a capture that is still open: until that ends, only its calls can use it"
            ),
        });
        OPEN.with(|open| open.replace(Some(recorder.clone())));
        Self(recorder)
    }

    /// Makes the capture take no more calls.
    pub(crate) fn close(&self) {
        let is_ours = |open: &mut Rc<Recorder>| Rc::ptr_eq(open, &self.0);
        OPEN.with(|open| open.borrow_mut().take_if(is_ours));
    }

    /// Lets the buffers that outlive the capture be used, and gives all that the graph must keep. Each
    /// replay writes those buffers, since earlier temporaries may have had their memory.
    pub(crate) fn finish(self) -> Contents {
        let mut contents = self.0.contents.take();
        for allocation in self.0.survivors() {
            contents.name(&allocation, Mode::Write);
            allocation.guard.let_go();
            let lease = allocation.lease.as_ref();
            let slab = &contents.slabs[lease.expect("it was made with one").span.slab];
            let made = slab.fence(Mode::Write).expect("no work has named a slab");
            allocation.ledger.open_after(made.0);
        }
        contents
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.close();
        for allocation in self.0.survivors() {
            (allocation.ledger).withhold(&invalid!(
                "the buffer is lost, since the capture that made it has failed"
            ));
        }
    }
}
