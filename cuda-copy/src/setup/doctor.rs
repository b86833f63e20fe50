//! A report on a machine's CUDA libraries and devices, for a person to read.

use std::fmt;
use std::path::Path;

use cuda_rt::{Cudart, cublas};

use crate::launch::kernels;
use crate::{Abilities, Device, ErrorKind, Platform, Result};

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
/// that follow from them; the known faults of its cuBLAS; and what to do about anything missing.
///
/// Print it with `{}`. The wording may change: a program should ask [`Device::abilities`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Diagnosis {
    driver: Result<Library>,
    cublas: Result<Library>,
    cublas_lt: Result<Library>,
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
    uses_batch_copy: bool,
    gather_kernel: Result<()>,
    strided_kernel: Result<()>,
    conversion_kernel: Result<()>,
    product_kernels: Result<()>,
    cublas_faults: Result<Vec<String>>,
    /// Each other device that opened, and whether this one could address its memory.
    peers: Vec<(usize, bool)>,
}

impl Diagnosis {
    /// Examines `platform`. It never fails: each failure becomes part of the report.
    ///
    /// Blocks while it loads every library, opens every device and loads our kernels on each,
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
            // First, since the choice of cuBLAS depends on them.
            devices: platform.device_count().map(examine_all),
            driver: Library::driver(platform),
            cublas: Library::cublas(platform),
            cublas_lt: Library::cublas_lt(platform),
            runtime: Library::runtime(platform),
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
        let path = platform.libraries().cublas()?.path();
        let version = cublas::version(platform.libraries());
        Ok(Self::new(version.ok().map(cublas_version), path))
    }

    fn cublas_lt(platform: &Platform) -> Result<Self> {
        let path = platform.libraries().cublas_lt()?.path();
        let version = cublas::lt_version(platform.libraries());
        Ok(Self::new(version.ok().map(cublas_version), path))
    }

    fn runtime(platform: &Platform) -> Result<Self> {
        let path = platform.libraries().runtime()?.path();
        let version = Cudart::load(platform.libraries())?.version();
        Ok(Self::new(version.ok().map(cuda_version), path))
    }
}

fn cublas_version([major, minor, patch]: [u32; 3]) -> String {
    format!("version {major}.{minor}.{patch}")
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
            uses_batch_copy: device.uses_batch_copy(),
            gather_kernel: kernels::gather(device).map(drop),
            strided_kernel: kernels::strided(device).map(drop),
            conversion_kernel: kernels::conversion(device).map(drop),
            product_kernels: (kernels::all_products(device).into_iter())
                .try_for_each(|(_, kernel)| kernel.map(drop)),
            cublas_faults: crate::gemm::describe_faults(device),
            peers: peers.collect::<Result<_>>()?,
        })
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Driver", &self.driver)?;
        section(f, "\ncuBLAS (for matrix products only)", &self.cublas)?;
        match self.cublas {
            Ok(_) => section(f, "\ncuBLASLt (for matrix products only)", &self.cublas_lt)?,
            Err(_) => f.write_str("\ncuBLASLt: none without cuBLAS")?,
        }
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
fn problem(f: &mut fmt::Formatter<'_>, title: &str, error: &crate::Error) -> fmt::Result {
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

        let because = |fallback: &str, loaded: &Result<()>| match loaded {
            Ok(()) => String::new(),
            Err(error) => format!(
                "{fallback}\n    {}",
                error.to_string().replace('\n', "\n    ")
            ),
        };
        let mut line = |ability: &str, present, with, without: &str| match present {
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
            self.uses_batch_copy,
            "copies may go by cuMemcpyBatchAsync",
            match abilities.batch_copy {
                true => "copies go one call each (CUDA_COPY_BATCH_COPY=1 switches it on)",
                false => "copies go one call each (a driver for CUDA 12.8 or later has it)",
            },
        )?;
        line(
            "gather/scatter kernel",
            self.gather_kernel.is_ok(),
            "many small copies take one launch",
            &because(
                "many small copies go to the driver (check that its PTX compiler is installed)",
                &self.gather_kernel,
            ),
        )?;
        line(
            "strided kernel",
            self.strided_kernel.is_ok(),
            "narrow rows and transposed arrays are put in place on the device",
            &because(
                "the driver copies narrow rows, slowly, and the host transposes arrays",
                &self.strided_kernel,
            ),
        )?;
        line(
            "conversion kernel",
            self.conversion_kernel.is_ok(),
            "the narrower type crosses the link",
            &because(
                "transfers convert on the host, and `copy_as` fails",
                &self.conversion_kernel,
            ),
        )?;
        line(
            "product kernels",
            self.product_kernels.is_ok(),
            "small products take one launch, and need no cuBLAS",
            &because(
                "products go to cuBLAS, which takes neither indices on the device nor all strides",
                &self.product_kernels,
            ),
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
        })?;
        f.write_str("\n  known faults of cuBLAS:")?;
        match &self.cublas_faults {
            Ok(faults) => faults
                .iter()
                .try_for_each(|fault| write!(f, "\n    {fault}")),
            // The library's own section says why.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                f.write_str(" none without cuBLAS")
            }
            Err(error) => write!(f, " unknown: {error}"),
        }
    }
}
