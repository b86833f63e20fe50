//! A report on a machine's CUDA libraries and devices, for a person to read.

use std::{ffi::c_int, fmt, path::Path};

use cuda_rt::sys::cublas::{cublasStatus_t, libraryPropertyType};
use cuda_rt::sys::runtime::cudaError_t;
use cuda_rt::{Abilities, Device, Platform, Result};

use crate::batch::kernel;

/// Examines this machine's CUDA libraries and devices. Blocks as [`Diagnosis::of`] does.
///
/// ```no_run
/// if cuda_copy::Device::open(0).is_err() {
///     eprintln!("{}", cuda_copy::diagnose());
/// }
/// ```
pub fn diagnose() -> Diagnosis {
    Diagnosis::of(&Platform::system())
}

/// Which libraries were found, where and in which version; each device's abilities and the routes
/// that follow from them; and what to do about anything missing.
///
/// Print it with `{}`. The wording may change: a program should ask [`Device::abilities`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Diagnosis {
    driver: Result<Library>,
    cublas: Result<Library>,
    runtime: Result<Library>,
    devices: Result<Vec<Result<Gpu>>>,
}

#[derive(Clone, Debug)]
struct Library {
    version: Option<String>,
    path: Option<Box<Path>>,
}

#[derive(Clone, Debug)]
struct Gpu {
    name: String,
    memory: usize,
    free_memory: usize,
    abilities: Abilities,
    kernel_loads: bool,
    /// Each other device that opened, and whether this one could address its memory.
    peers: Vec<(usize, bool)>,
}

impl Diagnosis {
    /// Examines `platform`. It never fails: each failure becomes part of the report.
    ///
    /// Blocks while it loads all three libraries, opens every device and loads a kernel on each,
    /// which may wait for the device's work. On the system's platform the devices stay open, and
    /// each costs the memory of a context.
    pub fn of(platform: &Platform) -> Self {
        let examine_all = |count| {
            let opened: Vec<_> = (0..count).map(|ordinal| platform.device(ordinal)).collect();
            opened
                .iter()
                .map(|device| Gpu::examine(&device.clone()?, &opened))
                .collect()
        };
        Self {
            driver: Library::driver(platform),
            cublas: Library::cublas(platform),
            runtime: Library::runtime(platform),
            devices: platform.device_count().map(examine_all),
        }
    }
}

impl Library {
    fn new(version: Option<String>, path: Option<&Path>) -> Self {
        Self {
            version,
            path: path.map(Box::from),
        }
    }

    fn driver(platform: &Platform) -> Result<Self> {
        let path = platform.libraries().driver()?.path();
        Ok(Self::new(
            platform.driver_version().ok().map(cuda_version),
            path,
        ))
    }

    fn cublas(platform: &Platform) -> Result<Self> {
        let cublas = platform.libraries().cublas()?;
        let property = |which| {
            let mut value: c_int = 0;
            // SAFETY: the call only writes the integer, and needs no handle.
            let status = unsafe { cublas.cublasGetProperty(which, &mut value) };
            (status == Ok(cublasStatus_t::CUBLAS_STATUS_SUCCESS)).then(|| value.to_string())
        };
        let parts = [
            libraryPropertyType::MAJOR_VERSION,
            libraryPropertyType::MINOR_VERSION,
            libraryPropertyType::PATCH_LEVEL,
        ];
        let parts: Option<Vec<_>> = parts.into_iter().map(property).collect();
        let version = parts.map(|parts| format!("version {}", parts.join(".")));
        Ok(Self::new(version, cublas.path()))
    }

    fn runtime(platform: &Platform) -> Result<Self> {
        let runtime = platform.libraries().runtime()?;
        let mut version: c_int = 0;
        // SAFETY: the call only writes the integer.
        let status = unsafe { runtime.cudaRuntimeGetVersion(&mut version) };
        let version = (status == Ok(cudaError_t::cudaSuccess)).then_some(version.unsigned_abs());
        Ok(Self::new(version.map(cuda_version), runtime.path()))
    }
}

fn cuda_version(number: u32) -> String {
    format!("CUDA {}.{}", number / 1000, number % 1000 / 10)
}

impl Gpu {
    fn examine(device: &Device, all: &[Result<Device>]) -> Result<Self> {
        let others = all
            .iter()
            .flatten()
            .filter(|other| other.ordinal() != device.ordinal());
        let peers = others.map(|other| Ok((other.ordinal(), device.can_access_peer(other)?)));
        Ok(Self {
            name: device.name()?,
            memory: device.total_memory()?,
            free_memory: device.free_memory()?,
            abilities: *device.abilities(),
            kernel_loads: kernel::load(device).is_some(),
            peers: peers.collect::<Result<_>>()?,
        })
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Driver", &self.driver)?;
        section(f, "\ncuBLAS (for matrix products only)", &self.cublas)?;
        section(f, "\nRuntime (for the `cudart` module only)", &self.runtime)?;
        match &self.devices {
            Err(_) if self.driver.is_err() => f.write_str("\nDevices: none without a driver"),
            Err(error) => problem(f, "\nDevices", error),
            Ok(devices) if devices.is_empty() => {
                f.write_str("\nDevices: the driver sees none; check CUDA_VISIBLE_DEVICES")
            }
            Ok(devices) => (devices.iter().enumerate())
                .try_for_each(|(ordinal, gpu)| section(f, &format!("\nDevice {ordinal}"), gpu)),
        }
    }
}

fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    found: &Result<impl fmt::Display>,
) -> fmt::Result {
    match found {
        Ok(found) => write!(f, "{title}: {found}"),
        Err(error) => problem(f, title, error),
    }
}

/// The errors of loading and opening say themselves what to do.
fn problem(f: &mut fmt::Formatter<'_>, title: &str, error: &cuda_rt::Error) -> fmt::Result {
    write!(f, "{title}: NOT USABLE")?;
    error
        .to_string()
        .lines()
        .try_for_each(|line| write!(f, "\n  {line}"))
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.version.as_deref().unwrap_or("version unknown"))?;
        self.path
            .iter()
            .try_for_each(|path| write!(f, ", at {}", path.display()))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name, abilities, ..
        } = self;
        let (major, minor) = abilities.compute_capability;
        let (free, total) = (self.free_memory >> 20, self.memory >> 20);
        let multiprocessors = abilities.multiprocessors;
        write!(
            f,
            "{name}, compute capability {major}.{minor}, {multiprocessors} multiprocessors, {free} of {total} MiB free"
        )?;

        let mut line = |ability: &str, present, with, without| match present {
            true => write!(f, "\n  {ability}: yes, so {with}"),
            false => write!(f, "\n  {ability}: no, so {without}"),
        };
        line(
            "memory pools",
            abilities.memory_pools,
            "device memory is allocated and freed in stream order",
            "device memory comes from cuMemAlloc, and is cached until a trim",
        )?;
        line(
            "batch copy",
            abilities.batch_copy,
            "copies may go by cuMemcpyBatchAsync",
            "copies go one call each (a driver for CUDA 12.8 or later has it)",
        )?;
        line(
            "gather/scatter kernel",
            self.kernel_loads,
            "many small copies take one launch",
            "many small copies go to the driver (check that its PTX compiler is installed)",
        )?;
        line(
            "concurrent managed access",
            abilities.concurrent_managed_access,
            "the host may view managed memory",
            "a host view of managed memory is an error (use pinned memory, or copy)",
        )?;
        self.peers.iter().try_for_each(|&(peer, reachable)| {
            line(
                &format!("peer access to device {peer}"),
                reachable,
                "`enable_peer_access` gives direct copies",
                "copies pass through the host",
            )
        })
    }
}
