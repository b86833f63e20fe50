//! Loading and launching the gather/scatter kernel.

use std::sync::OnceLock;

use cuda_copy_kernels::{ENTRY, PTX, Segment, THREADS};
use cuda_rt::{
    Argument, Arguments, Device, ErrorKind, Fence, Kernel, LaunchConfig, Module, Operation, Result,
    Slice, Stream,
};

use crate::Queue;

/// Over the link, this many blocks keep enough bytes in flight, and leave the GPU to compute.
const LINK_BLOCKS: u32 = 32;
/// Within the device, the grid is as many blocks as can be resident.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

/// A device's kernel, or `None` once it is known not to load there.
#[derive(Default)]
struct Loaded(OnceLock<Option<Kernel>>);

/// The kernel, unless the driver cannot load it (it may have no compiler, for one).
pub(crate) fn load(device: &Device) -> Option<Kernel> {
    let loaded = device.local::<Loaded>();
    if let Some(known) = loaded.0.get() {
        return known.clone();
    }
    // SAFETY: the image is PTX text.
    match unsafe { Module::load(device, PTX.to_bytes()) }.and_then(|module| module.kernel(ENTRY)) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
        outcome => loaded.0.get_or_init(|| outcome.ok()).clone(),
    }
}

/// Enqueues the copies in `table`, as part of `operation`.
///
/// # Safety
///
/// `operation` must be of `stream` and name the memory of every segment, which the stream's device
/// must be able to address. No destination may overlap a source or another destination.
pub(super) unsafe fn launch(
    stream: &Stream,
    kernel: &Kernel,
    operation: &Operation<'_>,
    table: Slice<'_, Segment>,
    local: bool,
) -> Result<Fence> {
    struct Including<'a, 'b>(&'b Operation<'a>);

    impl<'a: 'c, 'c> Argument<'c> for Including<'a, '_> {
        fn append(self, arguments: &mut Arguments<'c>) -> Result<()> {
            arguments.include(self.0)
        }
    }

    let most = if local {
        stream.device().abilities().multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    } else {
        LINK_BLOCKS
    };
    let blocks = u32::try_from(table.len())
        .unwrap_or(u32::MAX)
        .div_ceil(THREADS / 32)
        .min(most.max(1));
    // SAFETY: the kernel takes a table and a count, and touches only the table and its segments.
    unsafe {
        stream.launch(
            kernel,
            LaunchConfig::new(blocks, THREADS),
            (table, table.len() as u64, Including(operation)),
        )
    }
}

impl Queue {
    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_kernel(&self) -> Result<()> {
        let Some(kernel) = load(self.device()) else {
            return Ok(());
        };
        let table = self.zeros::<Segment>(1)?;
        // SAFETY: the one segment is empty.
        unsafe {
            launch(
                self.stream(),
                &kernel,
                &self.stream().operation(),
                table.as_slice(),
                true,
            )
        }?
        .wait()
    }
}
