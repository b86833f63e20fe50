//! Work on another library's memory, against the same on our own buffers.

use anyhow::Result;
use cuda_copy::cudarc::{borrow, borrow_mut};
use cuda_copy::{LaunchConfig, Queue, Slice, SliceMut, Space, Stream};
use cuda_copy_tests::kernels;

use crate::MIB;
use crate::bench::{Bench, Peer};
use crate::peers::Cudarc;
use crate::rig::{Sink, Target};

/// One `f32` product of side 32 on an adopted stream.
pub fn borrowed_gemm(b: &Bench) -> Result<()> {
    const SIDE: usize = 32;
    const LEN: usize = SIDE * SIDE;
    let owner = Stream::new(b.setup.device())?;
    // SAFETY: `owner` outlives the adopted stream.
    let queue = Queue::from_stream(&unsafe { Stream::from_raw(owner.device(), owner.as_raw()) }?);
    let (left, left_at) = b.place(Space::Device, &[2.0_f32; LEN])?;
    let (right, right_at) = b.place(Space::Device, &[3.0_f32; LEN])?;
    let mut target = Target::new(b, Space::Device, LEN, |found: &[f32], _| {
        found == [6.0 * SIDE as f32; LEN]
    })?;
    let multiply = |a: Slice<f32>, b: Slice<f32>, c: SliceMut<f32>| {
        let (a, b, c) = (
            a.matrix(SIDE, SIDE)?,
            b.matrix(SIDE, SIDE)?,
            c.matrix_mut(SIDE, SIDE)?,
        );
        queue.gemm(1.0, a, b, 0.0, c)
    };
    let borrowed = b.time(&mut target, |it, _| {
        let done = queue.stream().borrowing(|lender| {
            // SAFETY: the three buffers are idle, and outlive the wait.
            unsafe {
                let [a, b] = [left_at, right_at].map(|at| lender.slice(Space::Device, at, LEN));
                multiply(a?, b?, lender.slice_mut(Space::Device, it.address, LEN)?)
            }
        });
        Ok(done?.wait()?)
    })?;
    let own = b.time(&mut target, |it, _| {
        Ok(multiply(left.as_slice(), right.as_slice(), it.buffer.as_slice_mut())?.wait()?)
    });
    b.compare(&vec![("", borrowed)], Peer::new("own buffers", own));
    Ok(())
}

/// A word is written behind a short kernel, and copied by a stream that has to wait for it. An adopted
/// stream does that by a hand-over, and one of ours by a plain wait for an event.
pub fn hand_over(b: &Bench) -> Result<()> {
    /// The kernel is still running when the reader is told to wait.
    const NANOSECONDS: u64 = 10_000;
    let (device, spin) = (b.setup.device(), b.kernel(kernels::SPIN)?);
    let (writer, owner) = (Stream::new(device)?, Stream::new(device)?);
    let (mut word, _) = b.place(Space::Device, &[0_u32])?;
    let mut target = Target::new(b, Space::Device, 1, |found: &[u32], turn| {
        found == [turn as u32]
    })?;
    let mut time = |reader: &Stream| {
        b.time(&mut target, |it, turn| {
            // SAFETY: the kernel takes a time, and touches no memory.
            unsafe { writer.launch(&spin, LaunchConfig::new(1, 1), NANOSECONDS) }?;
            writer.fill(&mut word, turn as u32)?;
            Ok(reader.copy(&mut it.buffer, &word)?.wait()?)
        })
    };
    for (kind, raw) in [("", owner.as_raw()), ("legacy", std::ptr::null_mut())] {
        // SAFETY: `owner` outlives the adopted stream, and the legacy stream always exists.
        let adopted = time(&unsafe { Stream::from_raw(device, raw) }?)?;
        let plain = Peer::new("event wait", time(&owner));
        b.compare(&vec![(kind, adopted)], plain);
    }
    Ok(())
}

/// 256 MiB of ordinary memory into a `CudaSlice`, and back.
pub fn cuda_slice(b: &Bench) -> Result<()> {
    let (bytes, queue) = (b.scale(256 * MIB, 2 * MIB), Queue::new(b.setup.device())?);
    let (source, device) = (|turn| b.host.source(bytes, turn), queue.device());
    let mut target = Target::new(b, Space::Device, bytes, |found: &[u8], turn| {
        found == source(turn)
    })?;
    let own_up = b.time(&mut target, |it, turn| {
        Ok(queue.write(&mut it.buffer, source(turn))?.wait()?)
    })?;
    queue.write(&mut target.buffer, source(0))?;
    let read = |src: Slice<u8>, turn| queue.read(&mut b.host.sink(bytes, turn), src);
    let own_down = b.time(&mut Sink(source(0)), |_, turn| {
        Ok(read(target.buffer.as_slice(), turn)?)
    })?;

    // cudarc cannot load the simulator.
    if b.smoke {
        return Ok(());
    }
    let cudarc = Cudarc::shared()?;
    // SAFETY: the buffer is idle, and is checked only when the work on the slice has finished.
    let mut slice = unsafe { cudarc.borrow::<u8>(target.address, bytes) };
    let mut write = |turn| {
        borrow_mut(device, &mut *slice, |it| queue.write(it, source(turn)))?;
        anyhow::Ok(cudarc.stream.synchronize()?)
    };
    let up = b.time(&mut target, |_, turn| write(turn))?;
    write(0)?;
    let down = b.time(&mut Sink(source(0)), |_, turn| {
        Ok(borrow(device, &*slice, |it| read(it, turn))?)
    })?;
    for (name, ours, own) in [
        ("own buffer, up", up, own_up),
        ("own buffer, down", down, own_down),
    ] {
        b.compare(&vec![("", ours.moving(bytes))], Peer::new(name, Ok(own)));
    }
    Ok(())
}
