//! Describing a loan in one of the protocol's structs, whose deleter ends it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::abi::{CODES, Description, Legacy, READ_ONLY, SPACES, VERSION, Versioned};
use super::geometry::Geometry;
use super::managed::Owned;
use super::{Abi, Managed};
use crate::support::invalid;
use crate::{Dtype, Lendable, Loan, Rejected, Result, Space};

/// The struct comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Exported<H, B: Lendable> {
    head: H,
    /// The shape and then the strides, which the head points to.
    _numbers: Vec<i64>,
    _loan: Loan<B>,
}

impl<H, B: Lendable> Exported<H, B> {
    fn into_raw(head: H, _numbers: Vec<i64>, _loan: Loan<B>) -> NonNull<c_void> {
        NonNull::from(Box::leak(Box::new(Self {
            head,
            _numbers,
            _loan,
        })))
        .cast()
    }

    /// # Safety
    ///
    /// `raw` must be null, or come from `into_raw` and not be used again.
    unsafe extern "C" fn delete(raw: *mut c_void) {
        // SAFETY: the caller's terms.
        drop(NonNull::new(raw).map(|raw| unsafe { Box::from_raw(raw.cast::<Self>().as_ptr()) }));
    }
}

impl Managed {
    /// Describes a lent buffer as a tensor that starts where it does. Strides count elements, and without
    /// them it is dense and row-major. It is read-only if the loan is. Its deleter drops the loan, and may
    /// be called on any thread, and during a capture.
    ///
    /// Does not block. Fails, and hands the loan back, if the tensor does not fit in the buffer, if the buffer is not
    /// aligned for the type, if that is smaller than a byte, or for a read-only tensor in the legacy struct.
    ///
    /// ```
    /// # use cuda_copy::{dlpack::*, *};
    /// # let stream = Stream::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let buffer = Buffer::<f32>::zeros(&stream, Space::Device, 6)?;
    /// // SAFETY: the consumer uses the tensor on this stream, which outlives it.
    /// let loan = unsafe { stream.lend(buffer) }?;
    /// let transposed = Managed::export(loan, Dtype::F32, &[3, 2], Some(&[1, 3]), Abi::Versioned)?;
    /// // SAFETY: as above; here we are the consumer too.
    /// let tensor = unsafe { transposed.adopt::<f32>(&stream) }?;
    /// assert_eq!(tensor.strides(), [1, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn export<B: Lendable>(
        loan: Loan<B>,
        dtype: Dtype,
        shape: &[usize],
        strides: Option<&[usize]>,
        abi: Abi,
    ) -> Result<Self, Rejected<Loan<B>>> {
        let ((space, ordinal, bytes, is_written), address) = (loan.terms(), loan.address());
        let check = || {
            let code = CODES
                .iter()
                .find(|(other, _)| *other == dtype)
                .map(|(_, code)| *code);
            let code = code
                .ok_or_else(|| invalid!("{dtype} cannot be exported: describe its bytes as U8"))?;
            let (ndim, size) = (i32::try_from(shape.len()), dtype.bits() / 8);
            let ndim =
                ndim.map_err(|_| invalid!("a tensor cannot have {} dimensions", shape.len()))?;
            let geometry = Geometry::new(shape, strides, size)?;
            let needed = geometry.span * size;
            if needed > bytes {
                Err(invalid!(
                    "a {dtype} tensor of shape {shape:?} spans {needed} bytes, but the buffer has {bytes}"
                ))
            } else if needed > 0 && !address.is_multiple_of(size as u64) {
                Err(invalid!(
                    "{dtype} needs {size}-byte alignment, which the buffer lacks"
                ))
            } else if abi == Abi::Legacy && !is_written {
                Err(invalid!(
                    "the legacy struct cannot say that a tensor is read-only: use the versioned one, or lend a `Buffer`"
                ))
            } else {
                Ok((code, ndim, geometry))
            }
        };
        let (code, ndim, geometry) = match check() {
            Ok(checked) => checked,
            Err(error) => return Err(Rejected { value: loan, error }),
        };
        let address = if geometry.span == 0 { 0 } else { address };
        let ordinal = if space == Space::Device { ordinal } else { 0 };
        let numbers = Vec::from_iter(shape.iter().chain(&geometry.strides).map(|&it| it as i64));
        let tensor = Description {
            data: ptr::with_exposed_provenance_mut(address as usize),
            device_type: SPACES[space as usize].1,
            device_id: ordinal as i32,
            ndim,
            code,
            bits: dtype.bits() as u8,
            lanes: 1,
            shape: numbers.as_ptr(),
            strides: numbers.as_ptr().wrapping_add(shape.len()),
            byte_offset: 0,
        };
        let context = ptr::null_mut();
        let raw = match abi {
            Abi::Legacy => {
                let deleter = Some(Exported::<Legacy, B>::delete as _);
                Exported::into_raw(
                    Legacy {
                        tensor,
                        context,
                        deleter,
                    },
                    numbers,
                    loan,
                )
            }
            Abi::Versioned => {
                let head = Versioned {
                    version: VERSION,
                    context,
                    deleter: Some(Exported::<Versioned, B>::delete),
                    flags: if is_written { 0 } else { READ_ONLY },
                    tensor,
                };
                Exported::into_raw(head, numbers, loan)
            }
        };
        Ok(Self {
            owned: Owned(raw, abi),
            is_read_only: !is_written,
            address,
            space,
            ordinal,
            dtype,
            geometry,
        })
    }
}
