//! Sharing memory with cudarc, and so with candle, with no copy. It needs the feature `cudarc`, and leaves the
//! choice of cudarc's own CUDA version feature to you.
//!
//! The first call on a device loads a kernel, which waits for every stream, unless
//! [`Queue::warm_up`](crate::Queue::warm_up) has loaded it. A [`borrow`] also blocks while cudarc tracks events
//! between several streams.
//!
//! ```no_run
//! use cuda_copy::cudarc::{borrow, borrow_mut};
//!
//! let queue = cuda_copy::Queue::new(&cuda_copy::Device::open(0)?)?;
//! let mut theirs = cudarc::driver::CudaContext::new(0)?.default_stream().alloc_zeros::<f32>(4)?;
//! borrow_mut(queue.device(), &mut theirs, |slice| queue.write(slice, &[1.0; 4]))?;
//! let values = borrow(queue.device(), &theirs, |slice| queue.to_vec(slice))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;

use ::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use cuda_rt::check;

use crate::device::wait_through;
use crate::heap::plain;
use crate::support::invalid;
use crate::sys::driver::{CU_STREAM_PER_THREAD, CUresult};
use crate::{Device, Error, Lender, Operation, Pod, Result, Slice, SliceMut, Space, Stream};

mod sealed {
    /// Anyone can implement cudarc's traits, with any address.
    pub trait Sealed {}
}

/// A `CudaSlice`, a `CudaView` or a `CudaViewMut`.
pub trait Memory<T>: DevicePtr<T> + sealed::Sealed {}

impl<T, M: DevicePtr<T> + sealed::Sealed> Memory<T> for M {}
impl<T> sealed::Sealed for CudaSlice<T> {}
impl<T> sealed::Sealed for CudaView<'_, T> {}
impl<T> sealed::Sealed for CudaViewMut<'_, T> {}

/// Lets `work` read cudarc's memory with any of our calls, on any queue of `device`.
///
/// That work follows cudarc's earlier writes, and cudarc's later writes and its drop follow ours. With cudarc's
/// event tracking, which is the default, this holds on all its streams that still exist. Without, it holds on the
/// memory's own.
///
/// cudarc keeps one event for the reads of an allocation and one for its writes, so with several streams it loses
/// track of work. While it [orders work between streams](CudaContext::is_managing_stream_synchronization), which it
/// does with event tracking once it has created a stream, this therefore waits for the whole device first. It then
/// also blocks until the work on the slice has finished, even if `work` fails or panics.
///
/// It also blocks as [`Stream::from_raw`] and [`Stream::borrowing`] do, and fails as those do. It also fails if the
/// memory is not of `device`'s primary context, if the device has no room for a stream, and with an error that
/// cudarc has put aside for its next call.
pub fn borrow<T: Pod, R, E: From<Error>>(
    device: &Device,
    memory: &impl Memory<T>,
    work: impl FnOnce(Slice<'_, T>) -> Result<R, E>,
) -> Result<R, E> {
    let address = |on: &_| address_alone(memory.device_ptr(on));
    borrowing(device, memory.stream(), address, |lender, address| {
        // SAFETY: the memory is borrowed throughout, and `borrowing` orders cudarc's work around ours.
        work(unsafe { lender.slice(Space::Device, address, memory.len()) }?)
    })
}

/// As [`borrow`], to write. The work follows cudarc's earlier reads too.
pub fn borrow_mut<T: Pod, R, E: From<Error>>(
    device: &Device,
    memory: &mut (impl Memory<T> + DevicePtrMut<T>),
    work: impl FnOnce(SliceMut<'_, T>) -> Result<R, E>,
) -> Result<R, E> {
    let (stream, len) = (memory.stream().clone(), memory.len());
    let address = |on: &_| address_alone(memory.device_ptr_mut(on));
    borrowing(device, &stream, address, |lender, address| {
        // SAFETY: as in `borrow`, and the borrow is exclusive.
        work(unsafe { lender.slice_mut(Space::Device, address, len) }?)
    })
}

/// Calls `work` with the memory's `address`, and a lender whose slices follow cudarc's earlier work, and that cudarc's later work follows.
///
/// cudarc's events cannot do that for several streams: a read replaces the event of an earlier read, and a write of
/// one view that of another view. It does not list its streams either, so the whole device stands for them.
fn borrowing<R, E: From<Error>>(
    device: &Device,
    theirs: &Arc<CudaStream>,
    address: impl FnOnce(&CudaStream) -> u64,
    work: impl FnOnce(&Lender<'_>, u64) -> Result<R, E>,
) -> Result<R, E> {
    hand_over(device, theirs, |theirs, stream| {
        // It is asked again at the end, since `work` may create a stream. One that is created later starts behind our
        // work: cudarc waits for the device before its first new stream, and a fork follows its parent.
        let has_other_streams = || theirs.context().is_managing_stream_synchronization();
        if has_other_streams() {
            plain::wait_for_device(device.context())?;
        }
        let address = take_address(theirs, stream, address)?;
        stream.borrowing_to_finish(&has_other_streams, |lender| work(lender, address))
    })
}

/// Calls `device_ptr`, and orders `stream`, which is `theirs` adopted, behind the events that it waits for. Those are
/// plain waits, which the driver could lose there, so they go on a relay.
fn take_address(
    theirs: &CudaStream,
    stream: &Stream,
    device_ptr: impl FnOnce(&CudaStream) -> u64,
) -> Result<u64> {
    let (context, mut address) = (theirs.context(), 0);
    let waits = |on: &CudaStream| {
        address = device_ptr(on);
        check_context(context)
    };
    match context.is_managing_stream_synchronization() {
        true => wait_through(stream, |raw| {
            // SAFETY: the relay is of this context, and is ours alone during `waits`. The wrapper is used only
            // there, and its drop makes no call.
            let relay = unsafe { context.wrap_borrowed_stream(raw.cast()) };
            waits(&relay)
        }),
        // cudarc makes no waits then.
        false => waits(theirs),
    }?;
    Ok(address)
}

/// Drops the guard without its record, which could hide work of cudarc's own.
fn address_alone((address, mut guard): (u64, SyncOnDrop<'_>)) -> u64 {
    if let SyncOnDrop::Record(target) = &mut guard {
        *target = None;
    }
    address
}

/// Lets cudarc code in `work` read `src`, as a view on `stream`. That follows our earlier work on the
/// buffer, and our later work follows it.
///
/// Blocks and fails as [`Operation::submit`](crate::Operation::submit) does. It also fails as [`borrow`]
/// does, and unless `src` is in device memory. cudarc panics if it cannot make its two events.
///
/// # Safety
///
/// All work on the view must be on `stream`, or ordered before it when `work` ends: cudarc's event tracking
/// does not always see to that. `work` must leave the current context as it was.
pub unsafe fn lend<'a, T: Pod, R, E: From<Error>>(
    stream: &Arc<CudaStream>,
    src: impl Into<Slice<'a, T>>,
    work: impl FnOnce(CudaView<'_, T>) -> Result<R, E>,
) -> Result<R, E> {
    let src = src.into();
    hand_over(home_of(src)?, stream, |theirs, stream| {
        let mut operation = stream.operation();
        let address = operation.read(src)?;
        // SAFETY: the caller's terms. The operation names the memory, and a view cannot write it.
        unsafe {
            submit(operation, theirs, address, src.len(), |it| {
                work(it.as_view())
            })
        }
    })
}

/// As [`lend`], to write.
///
/// # Safety
///
/// As for `lend`.
pub unsafe fn lend_mut<'a, T: Pod, R, E: From<Error>>(
    stream: &Arc<CudaStream>,
    dst: impl Into<SliceMut<'a, T>>,
    work: impl FnOnce(CudaViewMut<'_, T>) -> Result<R, E>,
) -> Result<R, E> {
    let mut dst = dst.into();
    let (device, len) = (home_of(dst.as_slice())?.clone(), dst.len());
    hand_over(&device, stream, |theirs, stream| {
        let mut operation = stream.operation();
        let address = operation.write(&mut dst)?;
        // SAFETY: the caller's terms, and the operation names the memory as written.
        unsafe { submit(operation, theirs, address, len, |it| work(it.as_view_mut())) }
    })
}

fn home_of<T: Pod>(slice: Slice<'_, T>) -> Result<&Device> {
    match slice.space() {
        Space::Device => Ok(slice.device()),
        space => Err(invalid!(
            "cudarc's views are of device memory, not of {space} memory"
        )),
    }
}

/// Calls `work` with the stream to hand over on, as cudarc has it and as we do.
fn hand_over<R, E: From<Error>>(
    device: &Device,
    theirs: &Arc<CudaStream>,
    work: impl FnOnce(&Arc<CudaStream>, &Stream) -> Result<R, E>,
) -> Result<R, E> {
    let context = theirs.context();
    if context.cu_ctx().cast() != device.as_raw() {
        let (there, here) = (context.ordinal(), device.ordinal());
        return Err(invalid!(
            "cudarc's context, on device {there}, is not the primary context of device {here}"
        )
        .into());
    }
    // cudarc skips its next call if it has an error in store, and would leave its context current.
    check_context(context)?;
    device.with_context(|_| {
        // SAFETY: `theirs` keeps the stream alive, and ours goes with this closure.
        let stream = unsafe { Stream::from_raw(device, theirs.cu_stream().cast()) }?;
        // This fails during a capture, which cudarc's waits and records would spoil.
        stream.is_ready()?;
        let outcome = match theirs.cu_stream().cast() == CU_STREAM_PER_THREAD {
            true => work(&context.default_stream(), &stream),
            false => work(theirs, &stream),
        };
        // After a failure cudarc may have left out the record that its other streams wait for.
        let recorded = check_context(context).or_else(|error| stream.synchronize().and(Err(error)));
        let value = outcome?;
        recorded?;
        Ok(value)
    })
}

/// cudarc keeps the failure of a wait or a record for later, and goes on.
fn check_context(context: &CudaContext) -> Result<()> {
    (context.check_err()).or_else(|error| check(Ok(CUresult(error.0 as u32))))
}

/// # Safety
///
/// `operation` must be on `theirs`, and name the `len` elements at `address` for all that `work` does.
unsafe fn submit<T, R, E: From<Error>>(
    operation: Operation<'_>,
    theirs: &Arc<CudaStream>,
    address: u64,
    len: usize,
    work: impl FnOnce(&mut CudaSlice<T>) -> Result<R, E>,
) -> Result<R, E> {
    /// Dropping the slice would free the memory.
    struct Lent<T>(Option<CudaSlice<T>>);

    impl<T> Drop for Lent<T> {
        fn drop(&mut self) {
            self.0.take().map(CudaSlice::leak);
        }
    }

    let mut outcome = None;
    operation.submit(|_| {
        let mut lent = Lent(None);
        // SAFETY: the caller's terms, and the slice is never dropped.
        let slice = lent
            .0
            .insert(unsafe { theirs.upgrade_device_ptr(address, len) });
        // This records the write that cudarc's other streams will wait for.
        drop(slice.device_ptr_mut(theirs));
        check_context(theirs.context())?;
        outcome = Some(work(slice));
        Result::<()>::Ok(())
    })?;
    outcome.expect("the closure has run")
}
