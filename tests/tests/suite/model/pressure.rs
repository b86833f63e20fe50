//! What a program may run under: tight caps, and a bystander queue that never gets anywhere.

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Device, Error, ErrorKind, Fusion, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::data::SPACES;
use cuda_copy_tests::{Env, Hold};

use super::lifetime::LARGE;
use super::program::Step;
use super::world::World;

/// No step has more device memory of its own live at once.
const STEP_BYTES: usize = 2 * LARGE + (64 << 10);
/// The least that a transfer makes do with.
const SMALLEST_STAGING: usize = 4096;
/// What the bystander leaves behind in each space, in each of two buffers.
const BYSTANDERS_BYTES: usize = 1024;

/// Caps, set before each step.
///
/// The driver's pool gets just the room that a step may need, so running out of it is a failure.
/// Slabs get `slab_cap`, where live buffers may well leave no room: a step may then be refused, but
/// for its staging only if not even the smallest is to be had.
pub struct Caps {
    pub slab_cap: Option<usize>,
}

impl Caps {
    fn set(&self, device: &Device, room: usize) -> Result<()> {
        for space in SPACES {
            let pool = device.pool(space);
            pool.set_cap(match space {
                Space::Device if device.abilities().memory_pools => {
                    Some(pool.usage()?.live + room + 2 * BYSTANDERS_BYTES)
                }
                Space::Device => self.slab_cap.map(|cap| cap + 2 * LARGE),
                _ => self.slab_cap,
            })?;
        }
        Ok(())
    }

    pub fn lift(devices: &[Device]) -> Result<()> {
        let mut pools = devices
            .iter()
            .flat_map(|device| SPACES.map(|it| device.pool(it)));
        Ok(pools.try_for_each(|pool| pool.set_cap(None))?)
    }

    pub fn step(&self, world: &mut World, step: &Step) -> Result<()> {
        let devices = world.around.devices.clone();
        let leave = |room| devices.iter().try_for_each(|device| self.set(device, room));
        // Preparing may make each of a step's three operands.
        leave(3 * STEP_BYTES)?;
        if let Err(error) = world.prepare(step) {
            return self.judge(error, &devices[0]).map(drop);
        }
        // A capture moves its three buffers, and keeps its temporaries and its output.
        leave(STEP_BYTES * if step.op.may_capture() { 5 } else { 1 })?;
        let device = world.around.lanes[step.queue].queue.device().clone();
        let Err(error) = world.apply(step) else {
            return Ok(());
        };
        let error = self.judge(error, &device)?;
        if step.op.makes_buffers() {
            return Ok(());
        }
        let smallest = Buffer::<u8>::new(&Stream::new(&device)?, Space::Pinned, SMALLEST_STAGING);
        ensure!(smallest.is_err(), "there is room for staging, yet: {error}");
        // A write that fails may have changed some bytes.
        Self::lift(&devices)?;
        world.accept_contents()
    }

    /// Passes on any error but a slab pool's running out.
    fn judge(&self, error: anyhow::Error, device: &Device) -> Result<anyhow::Error> {
        let ran_out = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        let of_the_pool =
            device.abilities().memory_pools && format!("{error:#}").contains("out of device");
        match self.slab_cap.is_some() && error.downcast_ref().is_some_and(ran_out) && !of_the_pool {
            true => Ok(error),
            false => Err(error),
        }
    }
}

/// Holds a new queue that has staging, a workspace and dropped buffers of every space in flight. The
/// simulator reports any wait for it.
pub fn stall_a_bystander(env: &Env, devices: &[Device]) -> Result<Hold> {
    let open = |device| -> Result<Queue> {
        let queue = QueueOptions::new()
            .staging_cap(4096)
            .workers(0)
            .open(device)?;
        // Loading a kernel or making a handle waits for every stream.
        queue.warm_up()?;
        queue.blas().warm_up()?;
        Ok(queue)
    };
    // Their handles go back to the device with them.
    devices
        .iter()
        .try_for_each(|device| open(device).map(drop))?;
    let (queue, home) = (
        QueueOptions::new().open(&devices[0])?,
        Stream::new(&devices[0])?,
    );
    let hold = env.hold(queue.stream());
    let mut buffers = Vec::new();
    for (space, stream) in SPACES
        .into_iter()
        .flat_map(|it| [(it, queue.stream()), (it, &home)])
    {
        let mut buffer = Buffer::<f32>::new(stream, space, BYSTANDERS_BYTES / 4)?;
        queue.write(&mut buffer, &[1.0; BYSTANDERS_BYTES / 4])?;
        buffers.push(buffer);
    }
    if let [a, c, ..] = &mut buffers[..] {
        let a = a.matrix(16, 16)?;
        queue.gemm_fused(1.0, a, a, 0.0, c.matrix_mut(16, 16)?, Fusion::new())?;
    }
    Ok(hold)
}
