//! Loading our kernels: each on first need, and once for each device.

use std::sync::OnceLock;

use cuda_copy_kernels::gemm::{IMAGES, Input, Kind};
use cuda_copy_kernels::{ENTRY, PTX, convert, fill, strided};

use crate::sys::driver::CUresult;
use crate::{Device, Error, ErrorKind, Kernel, Module, Result};

/// A kernel, or why it does not load: the driver may have no compiler, for one.
type Slot = OnceLock<Result<Kernel>>;

struct Loaded {
    gather: Slot,
    convert: Slot,
    fill: Slot,
    strided: Slot,
    products: [Slot; IMAGES.len()],
}

impl Default for Loaded {
    fn default() -> Self {
        Self {
            gather: Slot::new(),
            convert: Slot::new(),
            fill: Slot::new(),
            strided: Slot::new(),
            products: [const { Slot::new() }; IMAGES.len()],
        }
    }
}

/// Whether the driver has refused the image itself, and so would again.
pub(crate) fn is_for_good(error: &Error) -> bool {
    const REFUSALS: [CUresult; 8] = [
        CUresult::CUDA_ERROR_INVALID_IMAGE,
        CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU,
        CUresult::CUDA_ERROR_INVALID_PTX,
        CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
        CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED,
        CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND,
        CUresult::CUDA_ERROR_SHARED_OBJECT_INIT_FAILED,
    ];
    let is_refusal = |refusal: &CUresult| error.code() == Some(refusal.0);
    error.kind() == ErrorKind::Unsupported || REFUSALS.iter().any(is_refusal)
}

/// `None` for a kernel that will never load, where the caller has another way. `diagnose` says why.
pub(crate) fn unless_refused(outcome: Result<Kernel>) -> Result<Option<Kernel>> {
    match outcome {
        Err(error) if is_for_good(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn load(slot: &Slot, device: &Device, ptx: &[u8], entry: &str) -> Result<Kernel> {
    if let Some(known) = slot.get() {
        return known.clone();
    }
    // SAFETY: the image is PTX text.
    match unsafe { Module::load(device, ptx) }.and_then(|module| module.kernel(entry)) {
        Err(error) if !is_for_good(&error) => Err(error),
        outcome => slot.get_or_init(|| outcome).clone(),
    }
}

/// The gather/scatter kernel.
pub(crate) fn gather(device: &Device) -> Result<Kernel> {
    let loaded = device.local_ref::<Loaded>();
    load(&loaded.gather, device, PTX.to_bytes(), ENTRY)
}

/// The conversion kernel.
pub(crate) fn conversion(device: &Device) -> Result<Kernel> {
    let loaded = device.local_ref::<Loaded>();
    load(
        &loaded.convert,
        device,
        convert::PTX.as_bytes(),
        convert::ENTRY,
    )
}

/// The fill kernel.
pub(crate) fn fill(device: &Device) -> Result<Kernel> {
    let loaded = device.local_ref::<Loaded>();
    load(&loaded.fill, device, fill::PTX.as_bytes(), fill::ENTRY)
}

/// The strided kernel.
pub(crate) fn strided(device: &Device) -> Result<Kernel> {
    let (loaded, ptx) = (device.local_ref::<Loaded>(), strided::PTX.as_bytes());
    load(&loaded.strided, device, ptx, strided::ENTRY)
}

/// One of the product kernels.
pub(crate) fn product(device: &Device, kind: Kind) -> Result<Kernel> {
    let (major, minor) = device.abilities().compute_capability;
    let index = kind.image_for(major).ok_or_else(|| {
        let message =
            format!("compute capability {major}.{minor} is too old for the product kernels");
        Error::new(ErrorKind::Unsupported, message)
    })?;
    let (loaded, image) = (device.local_ref::<Loaded>(), &IMAGES[index]);
    load(
        &loaded.products[index],
        device,
        image.ptx.as_bytes(),
        image.entry,
    )
}

/// Every product kernel that the device and the crate's features have a use for.
pub(crate) fn all_products(device: &Device) -> Vec<(Kind, Result<Kernel>)> {
    let mut kinds = Vec::from_iter(IMAGES.iter().map(|image| image.kind));
    kinds.dedup();
    kinds.retain(|kind| kind.is_used_on(device.abilities().compute_capability.0));
    kinds.retain(|kind| {
        cfg!(feature = "num-complex") || !kind.input().is_some_and(Input::is_complex)
    });
    let load = |kind| (kind, product(device, kind));
    kinds.into_iter().map(load).collect()
}
