//! What a test is given: a device, and a way to hold its streams, on either back end.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use cuda_copy::{Device, Platform, Stream};
use cuda_sim::Sim;
use cuda_sys::Libraries;
use cuda_sys::driver::CUstream;

use super::gpu::{Gate, Gpu};
use super::lack::Lack;

/// The machine that a test runs on.
#[derive(Debug)]
pub struct Env {
    device: OnceLock<Device>,
    platform: Platform,
    machine: Machine,
    holding: bool,
    /// The same machine with each [`Lack`].
    lacking: [OnceLock<Box<Env>>; 2],
}

#[derive(Clone, Debug)]
enum Machine {
    Sim(Sim),
    Gpu(&'static Gpu),
}

impl Env {
    pub(super) fn on_sim(sim: Sim, holding: bool) -> Self {
        Self::new(sim.platform(), Machine::Sim(sim), holding)
    }

    pub(super) fn on_gpu(gpu: &'static Gpu, platform: Platform, holding: bool) -> Self {
        Self::new(platform, Machine::Gpu(gpu), holding)
    }

    fn new(platform: Platform, machine: Machine, holding: bool) -> Self {
        Self {
            device: OnceLock::new(),
            platform,
            machine,
            holding,
            lacking: Default::default(),
        }
    }

    /// Switches holds on. The devices stay open.
    pub(super) fn start_holding(&mut self) {
        self.holding = true;
        let others = self.lacking.iter_mut().filter_map(OnceLock::get_mut);
        others.for_each(|other| other.start_holding());
    }

    fn lacking(&self, lack: Lack) -> &Self {
        self.lacking[lack as usize].get_or_init(|| {
            let libraries = match &self.machine {
                Machine::Sim(sim) => lack.on_sim(sim),
                Machine::Gpu(_) => lack.on_gpu(),
            };
            let platform = Platform::new(libraries);
            Box::new(Self::new(platform, self.machine.clone(), self.holding))
        })
    }

    /// The same machine through a platform of its own, on which the uniform and the panel kernel do not load.
    /// So cuBLAS gets every product whatever the estimates, apart from the small ones among many shapes. The
    /// repacking kernel still serves it.
    ///
    /// The simulator refuses those kernels to `self` too from then on, so use that first.
    pub fn through_cublas(&self) -> &Self {
        self.lacking(Lack::Kernels)
    }

    /// The same machine through a platform of its own, on which cuBLAS does not load. So our kernels get every
    /// product, whatever the estimates.
    ///
    /// # Panics
    ///
    /// On a simulator that has loaded cuBLAS. It refuses that to `self` too from then on.
    pub fn without_cublas(&self) -> &Self {
        self.lacking(Lack::Cublas)
    }

    /// Runs `body` by the planner's own choice of routes, and then [through cuBLAS](Self::through_cublas).
    pub fn also_through_cublas(&self, body: impl Fn(&Self) -> Result<()>) -> Result<()> {
        body(self)?;
        println!("through cuBLAS");
        body(self.through_cublas()).context("through cuBLAS")
    }

    /// Lets go of the device and gives the simulator back.
    pub(super) fn into_sim(self) -> Option<Sim> {
        match self.machine {
            Machine::Sim(sim) => Some(sim),
            Machine::Gpu(_) => None,
        }
    }

    /// Device 0, which stays open from the first call to the end of the test.
    ///
    /// # Panics
    ///
    /// If it cannot be opened.
    pub fn device(&self) -> Device {
        let open = || self.platform.device(0).expect("device 0 opens");
        self.device.get_or_init(open).clone()
    }

    /// The way to the other devices.
    pub fn platform(&self) -> Platform {
        self.platform.clone()
    }

    /// The function tables, for raw calls.
    pub fn libraries(&self) -> Libraries {
        self.platform.libraries().clone()
    }

    /// The simulator, or `None` on a GPU.
    pub fn sim(&self) -> Option<&Sim> {
        match &self.machine {
            Machine::Sim(sim) => Some(sim),
            Machine::Gpu(_) => None,
        }
    }

    /// The simulator of a `sim` test.
    ///
    /// # Panics
    ///
    /// On a GPU.
    #[track_caller]
    pub fn expect_sim(&self) -> &Sim {
        self.sim().expect("the test is registered under `sim`")
    }

    /// Whether holds hold. They do not in one pass of each `held` test, so only
    /// assert that work is unfinished when this is true.
    pub fn is_holding(&self) -> bool {
        self.holding
    }

    /// Keeps work that is enqueued on `stream` from now on from starting, until the hold is
    /// dropped. A wait for that work fails the test.
    ///
    /// # Panics
    ///
    /// If the driver refuses.
    pub fn hold(&self, stream: &Stream) -> Hold {
        self.hold_raw(stream.as_raw())
    }

    /// Like [`Env::hold`], for a live stream of device 0 that was made by raw calls.
    pub fn hold_raw(&self, stream: CUstream) -> Hold {
        let (sim, _gate) = match &self.machine {
            _ if !self.holding => (None, None),
            Machine::Sim(sim) => (Some(sim.hold_raw(stream)), None),
            Machine::Gpu(gpu) => (
                None,
                Some(gpu.hold(stream).expect("the stream can be held")),
            ),
        };
        Hold { sim, _gate }
    }
}

/// A held stream. Dropping this lets the stream go on, and does not wait.
#[derive(Debug)]
#[must_use = "the stream is released when this is dropped"]
pub struct Hold {
    sim: Option<cuda_sim::Hold>,
    _gate: Option<Gate>,
}

impl Hold {
    /// For a test that hands the hold to another thread to drop, and then waits for the held work.
    /// Without this the simulator reports that wait as a deadlock.
    pub fn allow_waits(mut self) -> Self {
        self.sim = self.sim.map(cuda_sim::Hold::allow_waits);
        self
    }
}
