//! A library with a C interface that multiplies DLPack tensors of `f32`, or complex ones. `check.py` calls it from PyTorch
//! and CuPy.

#[path = "../../../cuda-copy/examples/common/mod.rs"]
mod common;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use anyhow::{Result, anyhow, bail};
use cuda_copy::dlpack::{Abi, Managed, Scalar};
use cuda_copy::{Complex, Dtype, Error, Output, Queue, Recorded, Stream};

use common::Machine;

/// A `DLManagedTensorVersioned`, which the call consumes even if it fails.
type Raw = NonNull<c_void>;

static MACHINE: LazyLock<Result<Machine>> = LazyLock::new(Machine::open);
static RECORDED: Mutex<Vec<Recorded>> = Mutex::new(Vec::new());

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Takes the tensors over, and calls `work` with a queue on the caller's stream.
///
/// # Safety
///
/// The tensors must be ours to consume, and `stream` a stream of the first device.
unsafe fn enter<const N: usize, R>(
    tensors: [Raw; N],
    stream: *mut c_void,
    work: impl FnOnce(&Queue, [Managed; N]) -> Result<R>,
) -> Option<R> {
    // SAFETY: the caller's terms.
    let tensors = tensors.map(|raw| unsafe { Managed::from_raw(raw, Abi::Versioned) });
    let run = || {
        let tensors = tensors.into_iter().collect::<Result<Vec<_>, _>>()?;
        let machine = MACHINE.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        // SAFETY: the caller's terms.
        let stream = unsafe { Stream::from_raw(&machine.device, stream.cast()) }?;
        work(
            &Queue::from_stream(&stream),
            tensors.try_into().expect("none was left out"),
        )
    };
    let note = |error| LAST_ERROR.set(CString::new(format!("{error:#}")).unwrap_or_default());
    run().map_err(note).ok()
}

/// Returns `a @ b` as a new tensor, or null. `a` has three dimensions, and `b` two or three.
///
/// # Safety
///
/// All three tensors must be used, freed and reused in the order of `stream`, which must outlive the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn matmul(a: Raw, b: Raw, stream: *mut c_void) -> Option<Raw> {
    let work = |queue: &Queue, [a, b]: [Managed; 2]| {
        let (&[count, rows, _], &[.., cols]) = (a.shape(), b.shape()) else {
            bail!("cannot multiply shapes {:?} and {:?}", a.shape(), b.shape());
        };
        let mut c = queue.alloc::<f32>(count.saturating_mul(rows).saturating_mul(cols))?;
        queue.stream().borrowing(|lender| {
            // SAFETY: the caller's terms.
            let (a, b) = unsafe { (a.borrow::<f32>(lender)?, b.borrow(lender)?) };
            queue.gemm_batched(
                1.0,
                a.matrices()?,
                b.matrices()?,
                0.0,
                c.matrices_mut(rows, cols)?,
            )
        })?;
        // SAFETY: the caller's terms.
        let loan = unsafe { queue.stream().lend(c) }.map_err(Error::from)?;
        let managed = Managed::export(loan, Dtype::F32, &[count, rows, cols], None, Abi::Versioned);
        Ok(managed.map_err(Error::from)?.into_raw())
    };
    // SAFETY: the caller's terms.
    unsafe { enter([a, b], stream, work) }
}

/// Sets `c` to `a @ b`, and returns whether that was enqueued. If `stream` is being captured, the product
/// becomes part of that graph.
///
/// # Safety
///
/// The tensors must be used, freed and reused in the order of `stream`, and `c` must share no element with the others. A
/// graph must not run after its tensors are freed, after [`forget_graphs`], or if this has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn matmul_into(a: Raw, b: Raw, c: Raw, stream: *mut c_void) -> bool {
    let multiply = |queue: &Queue, [a, b, c]: [Managed; 3]| {
        queue.stream().borrowing(|lender| {
            // SAFETY: the caller's terms.
            let (a, b, mut c) = unsafe {
                (
                    a.borrow::<f32>(lender)?,
                    b.borrow(lender)?,
                    c.borrow::<f32>(lender)?,
                )
            };
            queue.gemm_batched(1.0, a.matrices()?, b.matrices()?, 0.0, c.matrices_mut()?)?;
            anyhow::Ok(())
        })
    };
    let work = |queue: &Queue, tensors| {
        if !queue.stream().is_captured_by_another()? {
            return multiply(queue, tensors);
        }
        // SAFETY: the caller's terms, and the product names only the caller's memory.
        let (recorded, ()) = unsafe { queue.join_capture(|q| multiply(q, tensors)) }?;
        RECORDED
            .lock()
            .expect("nothing panics under it")
            .push(recorded);
        Ok(())
    };
    // SAFETY: the caller's terms.
    unsafe { enter([a, b, c], stream, work) }.is_some()
}

/// Sets `c` to alpha × `a` @ `b` + beta × `c`, for complex tensors with any strides, and returns whether that was enqueued.
/// `scalars` has the parts of alpha and beta, and `conjugates` a bit for each input that counts as its conjugate.
///
/// # Safety
///
/// The tensors must be used, freed and reused in the order of `stream`, and `c` must share no element with the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn complex_gemm(
    scalars: &[[f64; 2]; 2],
    conjugates: u32,
    a: Raw,
    b: Raw,
    c: Raw,
    stream: *mut c_void,
) -> bool {
    /// # Safety
    ///
    /// As for `complex_gemm`.
    unsafe fn multiply<T: Scalar + Output<T>>(
        queue: &Queue,
        [alpha, beta]: [T::Scalar; 2],
        conjugates: u32,
        [a, b, c]: [Managed; 3],
    ) -> Result<()> {
        queue.stream().borrowing(|lender| {
            // SAFETY: the caller's terms.
            let (a, b, mut c) = unsafe {
                (
                    a.borrow::<T>(lender)?,
                    b.borrow(lender)?,
                    c.borrow::<T>(lender)?,
                )
            };
            let [a, b] = [(1, a.matrices()?), (2, b.matrices()?)].map(|(bit, it)| {
                if conjugates & bit == 0 {
                    it
                } else {
                    it.conjugate()
                }
            });
            queue.gemm_batched(alpha, a, b, beta, c.matrices_mut()?)?;
            Ok(())
        })
    }
    let (wide, narrow) = (
        scalars.map(|[re, im]| Complex::new(re, im)),
        scalars.map(|[re, im]| Complex::new(re as f32, im as f32)),
    );
    // SAFETY: the caller's terms.
    unsafe {
        enter([a, b, c], stream, |queue, tensors| {
            match tensors[2].dtype() {
                Dtype::C64 => multiply::<Complex<f32>>(queue, narrow, conjugates, tensors),
                _ => multiply::<Complex<f64>>(queue, wide, conjugates, tensors),
            }
        })
    }
    .is_some()
}

/// Frees what was kept for graphs.
///
/// # Safety
///
/// None of them may be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forget_graphs() {
    RECORDED.lock().expect("nothing panics under it").clear();
}

/// Why this thread's last failed call failed. The text lasts until the next one does.
#[unsafe(no_mangle)]
pub extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|text| text.as_ptr())
}
