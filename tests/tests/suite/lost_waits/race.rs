//! Rounds in which a value is written late on one stream and read at once on another, and their count.
//!
//! On a GPU a race needs the kind `huge`, which runs alone. Beside another process, a round could take a
//! whole time slice, and would seem to need its wait however short its delay was.

use anyhow::{Result, ensure};
use cuda_copy::{Fence, Kernel, LaunchConfig, Stream};
use cuda_copy_tests::{Env, kernels};

use super::Noise;

/// One round: its value is to be written behind a [`delay`](Self::delay).
pub struct Round<'a> {
    pub value: u32,
    nanoseconds: u64,
    spin: &'a Kernel,
}

/// What became of a round.
pub struct Outcome {
    /// Whether the writer was still busy once the reader had been told to wait.
    pub needed_a_wait: bool,
    pub found: u32,
}

impl Round<'_> {
    /// Keeps `writer` busy for a while.
    pub fn delay(&self, writer: &Stream) -> cuda_copy::Result<Fence> {
        // SAFETY: the kernel takes a time in nanoseconds, and touches no memory.
        let busy = unsafe { writer.launch(self.spin, LaunchConfig::new(1, 1), self.nanoseconds) };
        // So that the wait does not keep step with the noise.
        (0..self.value * 7 % 500).for_each(|_| std::hint::spin_loop());
        busy
    }
}

pub struct Race {
    spin: Kernel,
    is_simulated: bool,
}

impl Race {
    pub fn new(env: &Env) -> Result<Self> {
        Ok(Self {
            spin: kernels::load(&env.device())?.kernel(kernels::SPIN)?,
            is_simulated: env.sim().is_some(),
        })
    }

    /// Plays rounds until `waits` of them have needed a wait, or a few on the simulator. Fails if any read
    /// came early.
    pub fn run(
        &self,
        noise: Noise,
        waits: u32,
        mut play: impl FnMut(&Round<'_>) -> Result<Outcome>,
    ) -> Result<()> {
        let waits = if self.is_simulated { 30 } else { waits };
        // Long enough, at times, for the reader to get through the noise that is ahead of it.
        let spread = match noise {
            Noise::Replay => 61,
            Noise::HostFunction | Noise::Prefetch => 701,
        };
        let (mut value, mut needed, mut lost, mut least) = (0, 0, 0, 20_000);
        while needed < waits {
            value += 1;
            ensure!(value < 20 * waits, "only {needed} rounds needed a wait");
            let outcome = play(&Round {
                value,
                nanoseconds: least + 1000 * u64::from(value % spread),
                spin: &self.spin,
            })?;
            needed += u32::from(outcome.needed_a_wait);
            if outcome.found != value {
                println!("round {value} found {}", outcome.found);
                lost += 1;
            }
            // The delay follows the host's speed.
            least = match outcome.needed_a_wait {
                true => least - least / 256,
                false => least + 2000,
            };
        }
        println!("{noise:?}: {lost} lost of {needed} waits, in {value} rounds");
        ensure!(lost == 0, "{lost} of {needed} waits were lost");
        Ok(())
    }
}
