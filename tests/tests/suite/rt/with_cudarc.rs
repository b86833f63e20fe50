//! Sharing streams and memory with cudarc in one process.

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register};
use cuda_rt::{Buffer, Space, Stream};
use cudarc::driver::{CudaContext, DevicePtr};

use super::support::*;

fn we_use_cudarcs_stream_and_memory(env: &Env) -> Result<()> {
    let (context, [ours]) = (CudaContext::new(0)?, streams(env));
    assert_eq!(context.cu_ctx().cast(), env.device().as_raw());
    let kernel = suite_kernel(&env.device(), kernels::ADD_U32)?;
    for theirs in [context.new_stream()?, context.default_stream()] {
        let slice = theirs.clone_htod(&vec![40_u32; WORDS])?;
        let start = slice.device_ptr(&theirs).0;
        // SAFETY: `theirs` outlives the adopted stream. The slice owns the memory, and its one
        // write is on that stream.
        let (stream, src) = unsafe {
            let stream = Stream::from_raw(&env.device(), theirs.cu_stream().cast())?;
            let src = Buffer::<u32>::from_raw(&stream, Space::Device, start, WORDS, slice)?;
            (stream, src)
        };
        let (mut between, mut dst) = (
            Buffer::new(&stream, Space::Device, WORDS)?,
            filled(&ours, Space::Pinned, 0)?,
        );
        add(&ours, &kernel, &mut between, &src, 1)?;
        drop(src);
        add(&stream, &kernel, &mut dst, &between, 1)?;
        assert!(dst.view()? == vec![42; WORDS]);
        ours.synchronize()?;
    }
    Ok(context.check_err()?)
}

fn cudarc_uses_our_stream_and_memory(env: &Env) -> Result<()> {
    let (context, [writer, stream]) = (CudaContext::new(0)?, streams(env));
    let theirs = context.new_stream()?;
    let (mut src, mut dst) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Device, 0)?,
    );
    writer.fill(&mut src, 5)?;
    let mut operation = stream.operation();
    let (to, from) = (operation.write(&mut dst)?, operation.read(&src)?);
    operation.submit(|submission| {
        // SAFETY: the operation names both ranges, and the copy goes on its stream.
        unsafe {
            cudarc::driver::result::memcpy_dtod_async(to, from, MIB, submission.as_raw().cast())
        }?;
        anyhow::Ok(())
    })?;

    // SAFETY: the address is of `WORDS` finished elements, which cudarc may free.
    let slice = unsafe { theirs.upgrade_device_ptr::<u32>(dst.into_raw()?, WORDS) };
    let found = theirs.clone_dtoh(&slice)?;
    drop(slice);
    theirs.synchronize()?;
    assert!(found == vec![5; WORDS]);
    Ok(context.check_err()?)
}

register! {
    gpu: [we_use_cudarcs_stream_and_memory, cudarc_uses_our_stream_and_memory],
}
