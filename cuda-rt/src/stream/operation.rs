//! The one path to the driver for all tracked work.

use std::fmt;
use std::marker::PhantomData;
use std::ptr;

use bytemuck::Pod;
use cuda_sys::driver::{CUstream, Driver};

use crate::error::invalid;
use crate::fence::{Event, Marks};
use crate::ledger::Mode;
use crate::memory::{Allocation, AllocationId, Region};
use crate::{Error, Fence, Result, Slice, SliceMut, Space, Stream};

/// How far back a new entry looks for the same allocation.
const RECENT: usize = 4;

/// Work about to be enqueued on a stream, and the memory that it reads and writes.
///
/// Every copy, launch and GEMM in these crates is one of these, and it is also the way out to other
/// libraries: name the memory, get its addresses, and enqueue the work inside
/// [`submit`](Self::submit). Dropping it instead does nothing.
///
/// ```no_run
/// # use cuda_rt::{Buffer, Result, Stream};
/// # unsafe fn their_scale(_: cuda_rt::sys::driver::CUstream, _: u64, _: u64, _: usize) {}
/// fn scale(stream: &Stream, dst: &mut Buffer<f32>, src: &Buffer<f32>) -> Result<()> {
///     let len = dst.len().min(src.len());
///     let mut operation = stream.operation();
///     let (dst, src) = (operation.write(dst)?, operation.read(src)?);
///     operation.submit(|submission| {
///         // SAFETY: both addresses hold `len` elements, and the work goes on the given stream.
///         unsafe { their_scale(submission.as_raw(), dst, src, len) };
///         Result::<()>::Ok(())
///     })?;
///     Ok(())
/// }
/// ```
#[must_use = "nothing is enqueued until `submit`"]
pub struct Operation<'a> {
    stream: &'a Stream,
    touched: Vec<(&'a Allocation, Mode)>,
    /// The allocations of the last product, which the next is likely to share.
    pub(crate) last_product: Option<[AllocationId<'a>; 3]>,
}

impl<'a> Operation<'a> {
    pub(super) fn new(stream: &'a Stream) -> Self {
        Self {
            stream,
            touched: Vec::new(),
            last_product: None,
        }
    }

    /// Notes that the work reads `src`, and returns its address on the stream's device. Only work
    /// enqueued inside [`submit`](Self::submit) may use the address.
    ///
    /// Does not block. Fails if the device cannot address that memory.
    #[inline]
    pub fn read<T: Pod>(&mut self, src: impl Into<Slice<'a, T>>) -> Result<u64> {
        self.address(src.into().region(), Mode::Read)
    }

    /// As [`read`](Self::read), for memory that the work writes, or reads and writes.
    #[inline]
    pub fn write<T: Pod>(&mut self, dst: impl Into<SliceMut<'a, T>>) -> Result<u64> {
        self.address(dst.into().region(), Mode::Write)
    }

    /// Notes that the work also reads and writes all that `other` names, so that addresses from `other`
    /// may be used here. Does not block; fails if `other` is for another device.
    pub fn include(&mut self, other: &Operation<'a>) -> Result<()> {
        let (ours, theirs) = (self.stream.device(), other.stream.device());
        if ours != theirs {
            let (here, there) = (ours.ordinal(), theirs.ordinal());
            return Err(invalid!(
                "addresses meant for device {there} cannot be used on another (device {here})"
            ));
        }
        self.touched.extend_from_slice(&other.touched);
        Ok(())
    }

    #[inline]
    pub(crate) fn address(&mut self, region: Region<'a>, mode: Mode) -> Result<u64> {
        let address = region.address_on(self.stream.device())?;
        self.track(region, mode);
        Ok(address)
    }

    /// The region must be of the stream's platform.
    #[inline]
    pub(crate) fn track(&mut self, region: Region<'a>, mode: Mode) {
        if region.bytes == 0 {
            return;
        }
        // Batches name the same few allocations over and over; `submit` removes the other repeats.
        match self
            .touched
            .iter_mut()
            .rev()
            .take(RECENT)
            .find(|(known, _)| ptr::eq(*known, region.allocation))
        {
            Some((_, known)) => *known = mode.max(*known),
            None => self.touched.push((region.allocation, mode)),
        }
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Makes the stream wait for conflicting work on other streams, calls `enqueue` with the
    /// device's context current, and stamps one fence on all the memory named, even if `enqueue`
    /// fails or panics. `enqueue` must put its work on the stream it is given, and leave the
    /// current context as it was.
    ///
    /// Does not block unless `enqueue` does. Fails with `enqueue`'s error, or before calling it if
    /// the stream is being captured or the driver fails. If no fence can be recorded afterwards,
    /// the memory named is lost: every later use of it fails, and it is never freed.
    pub fn submit<E: From<Error>>(
        mut self,
        enqueue: impl FnOnce(&Submission<'_>) -> Result<(), E>,
    ) -> Result<Fence, E> {
        if self.touched.len() > RECENT {
            self.touched.sort_unstable_by_key(|&(allocation, mode)| {
                (ptr::from_ref(allocation), std::cmp::Reverse(mode))
            });
            self.touched
                .dedup_by_key(|(allocation, _)| ptr::from_ref(*allocation));
        }
        let scope = self.stream.enter()?;
        let (mut waited, mut pinned_is_settled) = (Marks::new(), true);
        for (allocation, mode) in &self.touched {
            let busy =
                allocation
                    .ledger
                    .conflicts_for(self.stream.core().id(), *mode, &mut waited)?;
            pinned_is_settled &= !busy || allocation.block.space != Space::Pinned;
        }
        self.stream.core().wait_for(&waited)?;

        // Taken first, so that running out of events fails while nothing is enqueued.
        let event = Some(Event::take(&self.stream.core().track)?);
        let mut stamper = Stamper {
            operation: &self,
            waited,
            event,
        };
        let outcome = enqueue(&Submission {
            stream: self.stream,
            driver: scope.driver,
            pinned_is_settled,
            _this_thread: PhantomData,
        });
        let fence = stamper.stamp();
        outcome?;
        Ok(fence?)
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("stream", self.stream)
            .finish_non_exhaustive()
    }
}

/// Stamps an operation's fence exactly once, on unwinding at the latest.
struct Stamper<'s, 'a> {
    operation: &'s Operation<'a>,
    waited: Marks,
    event: Option<Event>,
}

impl Stamper<'_, '_> {
    fn stamp(&mut self) -> Result<Fence> {
        let Some(event) = self.event.take() else {
            return Ok(Fence::default());
        };
        let Operation {
            stream, touched, ..
        } = self.operation;
        let mark = stream.core().record(event).inspect_err(|error| {
            let lost = error
                .clone()
                .context("the buffer is lost, since the end of work on it could not be recorded");
            touched
                .iter()
                .for_each(|(allocation, _)| allocation.ledger.fail(&lost));
        })?;
        for (allocation, mode) in touched {
            allocation.stamp(&mark, *mode, &self.waited);
        }
        Ok(Fence::at(mark))
    }
}

impl Drop for Stamper<'_, '_> {
    fn drop(&mut self) {
        let _ = self.stamp();
    }
}

/// The stream inside [`Operation::submit`]: its context is current, and it is ordered behind all
/// conflicting work on the memory named.
pub struct Submission<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) driver: &'a Driver,
    /// Whether all conflicting work on the pinned memory named has been seen to finish.
    pub(crate) pinned_is_settled: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Submission<'_> {
    /// The stream to enqueue on.
    pub fn as_raw(&self) -> CUstream {
        self.stream.as_raw()
    }
}

impl fmt::Debug for Submission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Submission").field(self.stream).finish()
    }
}
