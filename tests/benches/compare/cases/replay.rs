//! The host's time for a replay.

use anyhow::{Result, ensure};
use cuda_copy::{Fence, LaunchConfig};
use cuda_copy_tests::kernels::{ADD_U32, BUMP_EACH};
use cuda_copy_tests::threads::in_parallel;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::MIB;
use crate::bench::{Bench, Peer};
use crate::row::Figure;

/// Waits when dropped, which is off the clock. A failure shows in the check that follows.
pub struct Finish(pub Fence);

impl Drop for Finish {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// The time inside a replay whose one kernel writes 100 buffers, against that inside a launch.
pub fn host_time(b: &Bench) -> Result<()> {
    let (bump, add, config) = (
        b.kernel(BUMP_EACH)?,
        b.kernel(ADD_U32)?,
        LaunchConfig::new(1, 128),
    );
    let both = b.ours(|queue| {
        let buffers = (0..100).map(|_| queue.zeros::<u32>(1));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let (graph, _) = queue.capture(|q| {
            let table = q.pointer_array_mut(&mut buffers)?;
            // SAFETY: the table lists 100 arrays of one element.
            unsafe { q.launch(&bump, config, (&table, 100_u64, 1_u64, 1_u32)) }
        })?;
        let mut replays = 0;
        let replayed = b.timer.sample(|_| {
            replays += 1;
            Ok(Finish(queue.replay(&graph)?))
        })?;
        for buffer in &buffers {
            ensure!(b.inspect(buffer, |it| it == [replays])?, "wrong result");
        }
        let (mut dst, src) = (queue.zeros::<u32>(1)?, queue.zeros::<u32>(1)?);
        let launch = |_| {
            // SAFETY: both buffers have one element.
            let fence = unsafe { queue.launch(&add, config, (&mut dst, &src, 1_u32, 1_u64)) };
            Ok(Finish(fence?))
        };
        let launched = b.timer.sample(launch)?;
        ensure!(b.inspect(&dst, |it| it == [1])?, "wrong result");
        Ok((replayed, launched))
    })?;
    for (setting, (replayed, launched)) in both {
        let peer = Peer::new("our launch", Ok(launched));
        b.compare(&vec![(setting, replayed)], peer);
    }
    Ok(())
}

/// The slowest of 200 replays and their median, while eight threads keep reading the MiB that they write.
pub fn among_readers(b: &Bench) -> Result<()> {
    let (bump, len) = (b.kernel(BUMP_EACH)?, b.scale(MIB, 4096) / 4);
    let ours = b.ours(|queue| {
        let mut state = queue.zeros::<u32>(len)?;
        let (graph, _) = queue.capture(|q| {
            let (table, config) = (
                q.pointer_array_mut([&mut state])?,
                LaunchConfig::new(64, 256),
            );
            // SAFETY: the table lists one array of `len` elements.
            unsafe { q.launch(&bump, config, (&table, 1_u64, len as u64, 1_u32)) }
        })?;
        queue.replay(&graph)?;
        queue.to_vec(&state)?;
        let is_done = AtomicBool::new(false);
        let read = |_| {
            while !is_done.load(Ordering::Relaxed) {
                let found = queue.to_vec(&state)?;
                ensure!(found[0] == found[len - 1], "wrong result");
            }
            Ok(())
        };
        let replay = |_| {
            queue.to_vec(&state)?;
            let start = Instant::now();
            queue.replay(&graph)?;
            Ok(start.elapsed().as_secs_f64())
        };
        std::thread::scope(|scope| {
            let readers = scope.spawn(|| in_parallel(0..8, read));
            let times = (0..b.scale(200, 3)).map(replay).collect::<Result<Vec<_>>>();
            is_done.store(true, Ordering::Relaxed);
            readers.join().expect("no reader panics").and(times)
        })
    })?;
    for (setting, times) in ours {
        let slowest = Figure::seconds(vec![times.iter().copied().fold(0.0, f64::max)]);
        b.record("", setting, &Figure::seconds(times));
        b.record(", slowest", setting, &slowest);
    }
    Ok(())
}
