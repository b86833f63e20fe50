//! Owning one of the protocol's structs, and checking what it says.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::abi::{CODES, Description, Legacy, READ_ONLY, SPACES, VERSION, Versioned};
use super::geometry::Geometry;
use crate::support::invalid;
use crate::{Dtype, Result, Space};

/// Which of the protocol's two structs a pointer is to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// `DLManagedTensorVersioned`, in Python a capsule named `dltensor_versioned`.
    Versioned,
    /// `DLManagedTensor`, in a capsule named `dltensor`. It cannot say that a tensor is read-only.
    Legacy,
}

/// Calls a struct's deleter when dropped.
#[derive(Debug)]
pub(super) struct Owned(pub(super) NonNull<c_void>, pub(super) Abi);

// SAFETY: whoever makes one vouches that any thread may call the deleter.
unsafe impl Send for Owned {}
// SAFETY: a shared one gives access to nothing.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        let raw = self.0.as_ptr();
        // SAFETY: the struct is ours to delete, and every version has its deleter there.
        unsafe {
            let deleter = match self.1 {
                Abi::Versioned => (*raw.cast::<Versioned>()).deleter,
                Abi::Legacy => (*raw.cast::<Legacy>()).deleter,
            };
            deleter.inspect(|deleter| deleter(raw));
        }
    }
}

/// A DLPack tensor of any type, whose description has been checked. Dropping it calls its deleter. No
/// method blocks, unless that does.
#[derive(Debug)]
#[doc(alias = "DLManagedTensor", alias = "DLManagedTensorVersioned")]
pub struct Managed {
    pub(super) owned: Owned,
    pub(super) address: u64,
    pub(super) space: Space,
    pub(super) ordinal: usize,
    pub(super) dtype: Dtype,
    pub(super) geometry: Geometry,
    pub(super) is_read_only: bool,
}

impl Managed {
    /// Takes over a producer's struct. Its deleter, unless null, is called exactly once, also if this
    /// fails.
    ///
    /// Fails for a major version other than 1, for memory that is not CUDA's device, pinned or managed
    /// memory, for a type that is no [`Dtype`] of whole bytes, for a negative size or stride, and for an
    /// extent that overflows.
    ///
    /// # Safety
    ///
    /// `raw` must point to a struct of that kind which nobody else will delete. Its shape, and its strides
    /// unless null, must have as many entries as it says. Any thread must be able to call its deleter.
    pub unsafe fn from_raw(raw: NonNull<c_void>, abi: Abi) -> Result<Self> {
        let owned = Owned(raw, abi);
        let (versioned, legacy) = (
            raw.as_ptr().cast::<Versioned>(),
            raw.as_ptr().cast::<Legacy>(),
        );
        // SAFETY: the caller's terms. The version comes first, and vouches for the rest.
        let (tensor, flags) = unsafe {
            match abi {
                Abi::Legacy => ((*legacy).tensor, 0),
                Abi::Versioned => match (*versioned).version {
                    [major, _] if major == VERSION[0] => ((*versioned).tensor, (*versioned).flags),
                    [major, minor] => {
                        return Err(invalid!(
                            "the tensor is of DLPack {major}.{minor}: ask its producer for version 1"
                        ));
                    }
                },
            }
        };
        let (space, ordinal) = place(&tensor)?;
        let dtype = dtype(&tensor)?;
        let address = (tensor.data.expose_provenance() as u64).checked_add(tensor.byte_offset);
        Ok(Self {
            address: address
                .ok_or_else(|| invalid!("the tensor's byte offset overflows the address space"))?,
            // SAFETY: the caller's terms.
            geometry: unsafe { geometry(&tensor, dtype) }?,
            is_read_only: flags & READ_ONLY != 0,
            owned,
            space,
            ordinal,
            dtype,
        })
    }

    /// Gives the struct to a consumer, who must call its deleter. It is of the kind that it was made as.
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self.owned).0
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The size along each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.geometry.shape
    }

    /// Where the memory is.
    pub fn space(&self) -> Space {
        self.space
    }

    /// The number of its device. For pinned and managed memory, producers may give 0.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }
}

fn place(tensor: &Description) -> Result<(Space, usize)> {
    let (kind, id) = (tensor.device_type, tensor.device_id);
    let space = SPACES.iter().find(|(_, number)| *number == kind);
    (space.map(|(space, _)| *space).zip(usize::try_from(id).ok())).ok_or_else(|| {
        invalid!("the tensor is on device {id} of DLPack's type {kind}: move it to a CUDA device")
    })
}

fn dtype(
    &Description {
        code, bits, lanes, ..
    }: &Description,
) -> Result<Dtype> {
    let is_it =
        |&&(dtype, its): &&(Dtype, u8)| (its, dtype.bits(), 1) == (code, bits.into(), lanes);
    (CODES.iter().find(is_it).map(|(dtype, _)| *dtype)).ok_or_else(|| {
        invalid!(
            "the tensor's type (code {code}, {bits} bits, {lanes} lanes) is not one that we have"
        )
    })
}

/// # Safety
///
/// The shape and the strides must each be null, or have `ndim` entries.
unsafe fn geometry(tensor: &Description, dtype: Dtype) -> Result<Geometry> {
    let list = |numbers: *const i64| match usize::try_from(tensor.ndim).ok()? {
        0 => Some(&[][..]),
        // SAFETY: the caller's terms.
        len => (!numbers.is_null()).then(|| unsafe { std::slice::from_raw_parts(numbers, len) }),
    };
    let shape = list(tensor.shape).ok_or_else(|| {
        invalid!(
            "the tensor has {} dimensions, and no shape for them",
            tensor.ndim
        )
    })?;
    let sizes = shape.iter().map(|&size| usize::try_from(size));
    let sizes = (sizes.collect::<Result<Vec<_>, _>>())
        .map_err(|_| invalid!("the tensor's shape {shape:?} has a negative size"))?;
    let is_empty = sizes.contains(&0);
    let forwards = |strides: &[i64]| {
        // A stride that leads nowhere may be anything.
        let step = |(&size, &stride)| {
            usize::try_from(stride)
                .ok()
                .or((size == 1 || is_empty).then_some(0))
        };
        (sizes
            .iter()
            .zip(strides)
            .map(step)
            .collect::<Option<Vec<_>>>())
        .ok_or_else(|| {
            invalid!(
                "the tensor has the negative strides {strides:?}: make a contiguous copy of it"
            )
        })
    };
    let strides = list(tensor.strides).map(forwards).transpose()?;
    Geometry::new(&sizes, strides.as_deref(), dtype.bits() / 8)
}
