//! What a kernel takes, and checking a launch against that and the device's limits.

use cuda_rt::{CuFunction, CuLaunchConfig};

use super::Kernel;
use crate::support::invalid;
use crate::sys::driver::CUfunction_attribute as Attribute;
use crate::{Error, ErrorKind, Result, Stream};

/// Every device that has clusters takes this many blocks in one.
const PORTABLE_CLUSTER: u64 = 8;

/// What the driver says of a kernel.
pub(super) struct Signature {
    /// The size of each parameter. Drivers before 12.4 do not say.
    parameters: Option<Vec<usize>>,
    threads: u32,
    static_shared_memory: u32,
}

impl Signature {
    pub(super) fn query(function: &CuFunction) -> Result<Self> {
        Ok(Self {
            parameters: function.parameter_sizes()?,
            threads: function
                .attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?
                .unsigned_abs(),
            static_shared_memory: function
                .attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?
                .unsigned_abs(),
        })
    }

    fn check_parameters(&self, given: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        let Some(wanted) = &self.parameters else {
            return Ok(());
        };
        if given.len() != wanted.len() {
            let (given, wanted) = (given.len(), wanted.len());
            return Err(invalid!(
                "it has {wanted} parameters, but was given {given}"
            ));
        }
        match (given.zip(wanted).enumerate()).find(|(_, (given, wanted))| given != *wanted) {
            None => Ok(()),
            Some((index, (given, wanted))) => Err(invalid!(
                "parameter {index}, counting from 0, takes {wanted} bytes, but was given {given}: a number with no suffix is an `i32` or an `f64`"
            )),
        }
    }
}

fn count(sizes: [u32; 3]) -> u64 {
    (sizes.iter()).fold(1, |all: u64, &size| all.saturating_mul(size.into()))
}

fn check_axes(what: &str, sizes: [u32; 3], most: [u32; 3]) -> Result<()> {
    match (0..3).find(|&axis| !(1..=most[axis]).contains(&sizes[axis])) {
        None => Ok(()),
        Some(axis) => {
            let (name, size, most) = (["x", "y", "z"][axis], sizes[axis], most[axis]);
            Err(invalid!(
                "the {what} has {size} along {name}, but the device takes from 1 to {most}"
            ))
        }
    }
}

fn lacking(stream: &Stream, what: &str) -> Error {
    let device = stream.device();
    let (ordinal, (major, minor)) = (device.ordinal(), device.abilities().compute_capability);
    let message = format!("device {ordinal}, of compute capability {major}.{minor}, has no {what}");
    Error::new(ErrorKind::Unsupported, message)
}

impl Kernel {
    pub(super) fn check_device(&self, stream: &Stream) -> Result<()> {
        let (theirs, ours) = (self.context(), stream.core().context());
        if theirs.same_device(ours) {
            return Ok(());
        }
        let (name, there, here) = (self.name(), theirs.ordinal, ours.ordinal);
        Err(invalid!(
            "the kernel {name} was loaded on device {there}, but the stream is on another (device {here})"
        ))
    }

    /// Checks a launch on the kernel's own device, with parameters of these sizes, and readies the kernel
    /// for its shared memory.
    pub(super) fn prepare(
        &self,
        stream: &Stream,
        config: &CuLaunchConfig,
        parameters: impl ExactSizeIterator<Item = usize>,
    ) -> Result<()> {
        let (signature, limits) = (self.signature(), &stream.device().abilities().launches);
        signature.check_parameters(parameters)?;
        check_axes("grid", config.grid, limits.grid)?;
        check_axes("block", config.block, limits.block)?;
        let (threads, most) = (count(config.block), signature.threads);
        if threads > most.into() {
            return Err(invalid!(
                "a block has {threads} threads, but this kernel takes at most {most}"
            ));
        }
        let (all, fixed) = (limits.shared_memory, signature.static_shared_memory);
        if config.shared_bytes > all.saturating_sub(fixed) {
            return Err(invalid!(
                "the device has {all} bytes of shared memory for a block, of which the kernel itself takes {fixed}"
            ));
        }
        self.allow_shared_memory(config.shared_bytes)?;
        if config.cluster != [1; 3] {
            self.check_clusters(stream, config)?;
        }
        if config.is_cooperative {
            self.check_residence(stream, config)?;
        }
        Ok(())
    }

    fn check_clusters(&self, stream: &Stream, config: &CuLaunchConfig) -> Result<()> {
        let (grid, cluster) = (config.grid, config.cluster);
        if !stream.device().abilities().launches.clusters {
            return Err(lacking(stream, "clusters, which need 9.0"));
        }
        if !(0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis])) {
            return Err(invalid!(
                "the grid is not a whole number of clusters of {cluster:?}"
            ));
        }
        if count(cluster) <= PORTABLE_CLUSTER {
            return Ok(());
        }
        let _scope = self.context().enter()?;
        let which = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        match self.inner().attribute(which)? {
            0 => Err(invalid!(
                "a cluster has {} blocks, but at most {PORTABLE_CLUSTER} are portable",
                count(cluster)
            )),
            _ => Ok(()),
        }
    }

    fn check_residence(&self, stream: &Stream, config: &CuLaunchConfig) -> Result<()> {
        let abilities = stream.device().abilities();
        if !abilities.launches.cooperative {
            return Err(lacking(stream, "cooperative launches"));
        }
        let (_scope, threads) = (self.context().enter()?, count(config.block) as u32);
        let each = self
            .inner()
            .blocks_per_multiprocessor(threads, config.shared_bytes)?;
        let (blocks, most) = (count(config.grid), each * abilities.multiprocessors);
        if blocks > most.into() {
            return Err(invalid!(
                "a cooperative grid runs all at once, and the device holds {most} such blocks, not {blocks}"
            ));
        }
        Ok(())
    }
}
