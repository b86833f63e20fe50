//! Small operations, where the bookkeeping of each call shows.

use anyhow::Result;
use cuda_copy::{Buffer, LaunchConfig, Queue, Space};
use cuda_copy_tests::kernels::{ADD_U32, SUM_U32};
use cuda_copy_tests::raw::check;
use cudarc::driver::{CudaSlice, PushKernelArg};

use crate::bench::{Bench, Peer};
use crate::race::{Race, Step};
use crate::rig::{Answer, Target};

/// The elements of a small buffer, and the threads of the one block that works on it.
const LEN: usize = 256;
const CUDARC_BLOCK: cudarc::driver::LaunchConfig = cudarc::driver::LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (LEN as u32, 1, 1),
    shared_mem_bytes: 0,
};

fn words<'a>(b: &'a Bench, turn: usize) -> &'a [u32] {
    bytemuck::cast_slice(b.host.source(4 * LEN, turn))
}

/// Each link allocates a buffer, launches a kernel from the last buffer into it, and drops that one.
pub fn chain(b: &Bench, is_replayed: bool) -> Result<()> {
    let (links, kernel, data) = (b.scale(500, 5), b.kernel(ADD_U32)?, words(b, 0));
    let (first, first_at) = b.place(Space::Device, data)?;
    let mut last = Target::new(b, Space::Device, LEN, |found: &[u32], _| {
        found
            .iter()
            .zip(data)
            .all(|(found, start)| *found == start.wrapping_add(links as u32 + 1))
    })?;

    let enqueue = |queue: &Queue, end: &mut Buffer<u32>| {
        // SAFETY: the arguments are the kernel's, and every buffer holds `LEN` elements.
        let add = |dst: &mut Buffer<u32>, src: &Buffer<u32>| unsafe {
            queue.launch(
                &kernel,
                LaunchConfig::new(1, LEN as u32),
                (dst, src, 1_u32, LEN as u64),
            )
        };
        let mut previous = None;
        for _ in 0..links {
            let mut next = queue.alloc(LEN)?;
            add(&mut next, previous.as_ref().unwrap_or(&first))?;
            previous = Some(next);
        }
        add(end, previous.as_ref().unwrap_or(&first))
    };
    let capture = || b.setup.capture(|q| enqueue(q, &mut last.buffer));
    let (graph, last_at) = (is_replayed.then(capture).transpose()?, last.address);
    let mut race = |peer_name, peer| {
        let race = Race {
            peer_name,
            peer,
            moved: None,
        };
        b.race(&mut last, race, |queue, last, _| match &graph {
            Some((graph, _)) => Ok(queue.replay(graph)?.wait()?),
            None => Ok(enqueue(queue, &mut last.buffer)?.wait()?),
        })
    };

    let raw = b.raw_calls();
    // SAFETY: as for ours.
    let raw_add = |dst: u64, src: u64| unsafe {
        raw.launch(&kernel, [1, 1, LEN as u64, 0], &[dst, src, 1, LEN as u64])
    };
    // Frees `src` after the launch, unless it is the start of the chain.
    let add = |dst: u64, src: u64| {
        raw_add(dst, src)?;
        if src != first_at {
            // SAFETY: it is freed in stream order after its last use.
            check(unsafe { raw.driver.cuMemFreeAsync(src, raw.stream()) })?;
        }
        anyhow::Ok(dst)
    };
    let peer: Step<_> = Box::new(|_, _| {
        let mut previous = first_at;
        for _ in 0..links {
            let mut next = 0;
            // SAFETY: the pointer is to a local.
            check(unsafe { raw.driver.cuMemAllocAsync(&mut next, 4 * LEN, raw.stream()) })?;
            previous = add(next, previous)?;
        }
        add(last_at, previous)?;
        raw.synchronize()
    });
    race("raw", Some(peer))?;

    if is_replayed {
        let spares = [b.place(Space::Device, data)?, b.place(Space::Device, data)?];
        let middle = spares
            .iter()
            .map(|&(_, address)| address)
            .cycle()
            .take(links);
        let path = Vec::from_iter([first_at].into_iter().chain(middle).chain([last_at]));
        let add = |&[src, dst]: &[u64; 2]| raw_add(dst, src);
        let graph = raw.with_context(|| raw.capture(|| path.array_windows().try_for_each(add)))?;
        // SAFETY: the buffers outlive the wait.
        let peer: Step<_> =
            Box::new(move |_, _| unsafe { graph.launch() }.and_then(|()| raw.synchronize()));
        race("raw graph", Some(peer))?;
    }

    let peer = b.cudarc_step(|cudarc| {
        let (stream, kernel) = (&cudarc.stream, cudarc.kernel(ADD_U32)?);
        // SAFETY: both buffers hold `LEN` elements, and each side waits for its work on them.
        let (first, mut end) =
            unsafe { (cudarc.borrow(first_at, LEN), cudarc.borrow(last_at, LEN)) };
        // SAFETY: as for ours.
        let add = move |dst: &mut CudaSlice<u32>, src: &CudaSlice<u32>| unsafe {
            stream
                .launch_builder(&kernel)
                .arg(dst)
                .arg(src)
                .arg(&1_u32)
                .arg(&(LEN as u64))
                .launch(CUDARC_BLOCK)
        };
        Ok(Box::new(move |_, _| {
            let mut previous = None;
            for _ in 0..links {
                // SAFETY: the kernel writes every element before one is read.
                let mut next = unsafe { stream.alloc(LEN) }?;
                add(&mut next, previous.as_ref().unwrap_or(&*first))?;
                previous = Some(next);
            }
            add(&mut end, previous.as_ref().unwrap_or(&*first))?;
            Ok(stream.synchronize()?)
        }))
    })?;
    race("cudarc", peer).map(drop)
}

/// Writes 1 KiB, sums it with a kernel, and reads the sum.
pub fn round_trip(b: &Bench) -> Result<()> {
    let kernel = b.kernel(SUM_U32)?;
    let is_right =
        |sum: &[u32], turn| Ok(sum == [words(b, turn).iter().copied().fold(0, u32::wrapping_add)]);
    let peer = b.cudarc_step(|cudarc| {
        let (stream, kernel) = (&cudarc.stream, cudarc.kernel(SUM_U32)?);
        let (mut input, mut output) = (
            stream.alloc_zeros::<u32>(LEN)?,
            stream.alloc_zeros::<u32>(1)?,
        );
        Ok(Box::new(move |sum: &mut Answer<_>, turn| {
            stream.memcpy_htod(words(b, turn), &mut input)?;
            // SAFETY: as for ours.
            unsafe {
                stream
                    .launch_builder(&kernel)
                    .arg(&mut output)
                    .arg(&input)
                    .arg(&(LEN as u64))
                    .launch(CUDARC_BLOCK)
            }?;
            Ok(stream.memcpy_dtoh(&output, &mut sum.0[..])?)
        }))
    })?;
    let race = Race {
        peer_name: "cudarc",
        peer,
        moved: None,
    };
    let (mut input, mut output) = (b.setup.alloc::<u32>(LEN)?, b.setup.alloc::<u32>(1)?);
    b.race(&mut Answer(vec![0], is_right), race, |queue, sum, turn| {
        queue.write(&mut input, words(b, turn))?;
        let arguments = (&mut output, &input, LEN as u64);
        // SAFETY: the arguments are the kernel's, and the input holds `LEN` elements.
        unsafe { queue.launch(&kernel, LaunchConfig::new(1, LEN as u32), arguments) }?;
        Ok(queue.read(&mut sum.0, &output)?)
    })
    .map(drop)
}

/// A 4-byte download awaited under tokio, against waiting for it.
pub fn awaited(b: &Bench) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let data = words(b, 0);
    let (src, _) = b.place(Space::Device, data)?;
    let both = b.ours(|queue| {
        let start = |turn: usize| queue.download(src.slice(turn % LEN..=turn % LEN)?);
        let is_right =
            |found: cuda_copy::Downloaded<u32>, turn: usize| Ok(*found == [data[turn % LEN]]);
        let awaited = b.time_output(
            |turn| Ok(runtime.block_on(start(turn)?.into_future())?),
            is_right,
        )?;
        Ok((
            awaited,
            b.time_output(|turn| Ok(start(turn)?.wait()?), is_right),
        ))
    })?;
    for (setting, (awaited, waited)) in both {
        b.compare(&vec![(setting, awaited)], Peer::new("our wait", waited));
    }
    Ok(())
}
