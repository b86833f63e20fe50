//! Each asynchronous copy and fill.

use anyhow::Result;
use cuda_copy_tests::data::noise;
use cuda_copy_tests::expect::{invalid, refused, same};
use cuda_copy_tests::{Env, register, simulate};
use cuda_rt::{BatchHints, CuMemory, CuStream, ErrorKind, Memcpy, Pitched, Space};
use cuda_sim::{Profile, Sim};

use super::{context, download, stream, upload};

/// A box of 5 × 3 × 2 bytes has pitches of 8 and 4 rows at one end, and of 7 and 3 rows at the other.
const EXTENT: [usize; 3] = [5, 3, 2];

fn ends(dst: &CuMemory, src: &CuMemory) -> (Pitched, Pitched) {
    let end = |memory: &CuMemory, pitch, layer_rows| Pitched {
        address: memory.address(),
        pitch,
        layer_rows,
    };
    (end(dst, 8, 4), end(src, 7, 3))
}

/// What 64 zeros become, when so many layers of the box are copied from `src`.
fn boxed(src: &[u8], layers: usize) -> Vec<u8> {
    let mut expected = vec![0; 64];
    for (layer, row) in (0..layers * 3).map(|it| (it / 3, it % 3)) {
        expected[(layer * 4 + row) * 8..][..5].copy_from_slice(&src[(layer * 3 + row) * 7..][..5]);
    }
    expected
}

fn pitched_copies_move_a_box_and_nothing_else(env: &Env) -> Result<()> {
    let (stream, bytes) = (stream(env)?, noise::<u8>(1, 42));
    let (src, dst) = (upload(&stream, &bytes)?, upload(&stream, &[0_u8; 64])?);
    let (to, from) = ends(&dst, &src);
    // SAFETY: the box lies within both, which are used in their own stream's order.
    unsafe { stream.memcpy_2d_async(to, from, [5, 3]) }?;
    same(&download(&dst)?, &boxed(&bytes, 1));
    // SAFETY: as above.
    unsafe { stream.memcpy_3d_async(to, from, EXTENT) }?;
    same(&download(&dst)?, &boxed(&bytes, 2));
    Ok(())
}

fn copies_between_devices_need_no_peer_access(_: &Env) -> Result<()> {
    simulate(
        Sim::builder().profile(Profile::TwoGpusNoPeerAccess).build(),
        |env| {
            let (here, there, bytes) = (
                stream(env)?,
                CuStream::new(&context(env, 1)?)?,
                noise::<u8>(2, 42),
            );
            assert!(
                !here
                    .context()
                    .device()
                    .can_access_peer(there.context().device())?
            );
            let (src, mut dst) = (upload(&there, &bytes)?, upload(&here, &[0_u8; 64])?);
            let ((to, from), contexts) = (
                ends(&dst, &src),
                [&here, &there].map(|it| it.context().as_raw()),
            );
            // SAFETY: the box lies within both, and `src` is idle until the read has waited for the stream.
            unsafe { here.memcpy_3d_peer_async(to, from, EXTENT, contexts) }?;
            same(&download(&dst)?, &boxed(&bytes, 2));
            // SAFETY: as above.
            unsafe { here.memcpy_peer_async(dst.address(), src.address(), 42, contexts) }?;
            same(&download(&dst)?[..42], &bytes);
            let pool = cuda_rt::CuMemPool::new(there.context())?;
            invalid(
                here.malloc_from_pool_async(&pool, 4),
                &["pool is of device 1"],
            );
            invalid(dst.copy_from(0, &src), &["source is of device 1"]);
            Ok(())
        },
    )
}

fn a_batch_of_any_length_is_copied_without_its_empty_entries(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    if !stream.context().has_memcpy_batch() {
        return cuda_copy_tests::skip("the driver has no batch call");
    }
    for count in [0, 1, 2, 8192, 8193] {
        let values = noise::<u32>(count, count);
        let (src, dst) = (
            upload(&stream, &values)?,
            upload(&stream, &vec![0_u32; count])?,
        );
        // Backwards, and each third is empty.
        let copy = |at: usize| Memcpy {
            dst: dst.address() + 4 * at as u64,
            src: src.address() + 4 * (count - 1 - at) as u64,
            len: if at % 3 == 1 { 0 } else { 4 },
        };
        // SAFETY: each copy is of one word of the two, which are idle, and no destination repeats.
        unsafe {
            stream.memcpy_batch_async(&Vec::from_iter((0..count).map(copy)), BatchHints::default())
        }?;
        let expected = (0..count).map(|at| {
            if at % 3 == 1 {
                0
            } else {
                values[count - 1 - at]
            }
        });
        same(&download(&dst)?, &Vec::from_iter(expected));
    }
    Ok(())
}

fn the_batch_call_takes_the_form_that_the_driver_has(_: &Env) -> Result<()> {
    let on = |profile| Sim::builder().profile(profile).build();
    simulate(
        on(Profile::Cuda12_8),
        a_batch_of_any_length_is_copied_without_its_empty_entries,
    )?;
    simulate(on(Profile::Cuda12_0), |env| {
        let stream = stream(env)?;
        let memory = stream.malloc_async(2)?;
        let copy = Memcpy {
            dst: memory.address(),
            src: memory.address() + 1,
            len: 1,
        };
        // SAFETY: the copy is from one byte of the allocation to the other.
        let outcome = unsafe { stream.memcpy_batch_async(&[copy], BatchHints::default()) };
        refused(outcome, ErrorKind::Unsupported, &["cuMemcpyBatchAsync"]);
        assert!(!stream.context().has_memcpy_batch());
        Ok(())
    })
}

fn fills_set_words_of_each_width(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let memory = upload(&stream, &[0_u8; 12])?;
    // SAFETY: the words are aligned and within the allocation, in its own stream's order.
    unsafe {
        stream.memset_d8_async(memory.address(), 1, 1)?;
        stream.memset_d16_async(memory.address() + 2, 0x0302, 1)?;
        stream.memset_d32_async(memory.address() + 4, 0x0706_0504, 2)?;
    }
    assert_eq!(
        download::<u8>(&memory)?,
        [1, 0, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7]
    );
    Ok(())
}

fn a_prefetch_keeps_the_contents(env: &Env) -> Result<()> {
    let (stream, values) = (stream(env)?, noise::<u32>(3, 2048));
    let mut memory = stream.context().malloc(Space::Managed, 8192)?;
    memory.write(0, &values)?;
    for to in [Space::Device, Space::Pinned] {
        // SAFETY: the memory is managed and outlives the wait, and no other thread has the stream.
        unsafe { stream.prefetch_async(memory.address(), 8192, to) }?;
        stream.synchronize()?;
        same(&download(&memory)?, &values);
    }
    Ok(())
}

register! {
    both: [
        pitched_copies_move_a_box_and_nothing_else,
        a_batch_of_any_length_is_copied_without_its_empty_entries,
        fills_set_words_of_each_width,
        a_prefetch_keeps_the_contents,
    ],
    sim: [copies_between_devices_need_no_peer_access, the_batch_call_takes_the_form_that_the_driver_has],
}
