//! The plain calls of libcudart, beside the driver-based types.

use std::ffi::c_void;

use anyhow::Result;
use cuda_copy::cudart::Cudart;
use cuda_copy::{Buffer, ErrorKind, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Profile, Sim};

use super::support::*;

fn the_runtimes_memory_works_as_a_buffer(env: &Env) -> Result<()> {
    let (cudart, [stream]) = (Cudart::of(&env.platform())?, streams(env));
    let (values, mut back) = (words(WORDS, 1), vec![0_u32; WORDS]);
    cudart.set_device(0)?;
    let pointer = cudart.malloc(MIB)?;
    // SAFETY: every range has one MiB. The buffer has finished and gone before the pointer is used
    // again, and the copy before it is complete.
    unsafe {
        cudart.memcpy(pointer, values.as_ptr().cast(), MIB)?;
        let mut buffer =
            Buffer::<u32>::from_raw(&stream, Space::Device, pointer as u64, WORDS, ())?;
        holds(&stream, &buffer, &values)?;
        stream.fill(&mut buffer, 7)?.wait()?;
        drop(buffer);
        cudart.memcpy(back.as_mut_ptr().cast(), pointer, MIB)?;
        cudart.free(pointer)?;
    }
    assert!(back == vec![7; WORDS]);
    Ok(())
}

fn asynchronous_calls_follow_our_stream(env: &Env) -> Result<()> {
    let (cudart, [stream]) = (Cudart::of(&env.platform())?, streams(env));
    let (mut src, mut dst) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Pinned, 0)?,
    );
    let hold = env.hold(&stream);
    stream.fill(&mut src, 3)?;
    let mut operation = stream.operation();
    let (to, from) = (
        operation.write(&mut dst)? as *mut c_void,
        operation.read(&src)? as *const c_void,
    );
    let copied = operation.submit(|_| {
        let between = cudart.malloc_async(MIB, &stream)?;
        // SAFETY: every range has one MiB, and all the work is on the operation's stream.
        unsafe {
            cudart.memcpy_async(between, from, MIB, &stream)?;
            cudart.memcpy_async(to, between, MIB, &stream)?;
            cudart.free_async(between, &stream)
        }
    })?;
    pending(env, || copied.is_ready());
    drop(hold);
    assert!(dst.view()? == vec![3; WORDS]);
    Ok(())
}

fn a_blocking_copy_on_the_device_is_complete_when_it_returns(env: &Env) -> Result<()> {
    let (cudart, [stream]) = (Cudart::of(&env.platform())?, streams(env));
    let (dst, src) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Device, 1)?,
    );
    // SAFETY: both buffers have one MiB, and no work or view.
    unsafe {
        cudart.memcpy(
            address(&stream, &dst)? as *mut c_void,
            address(&stream, &src)? as *const c_void,
            MIB,
        )
    }?;
    holds_only(&stream, &dst, 1)
}

fn the_runtimes_errors_name_the_call_and_the_numbers(env: &Env) -> Result<()> {
    let cudart = Cudart::of(&env.platform())?;
    refused(
        cudart.malloc(1 << 50),
        ErrorKind::OutOfMemory,
        &["1.0 PiB", "cudaMalloc", "cudaErrorMemoryAllocation"],
    );
    refused(
        cudart.set_device(99),
        ErrorKind::Driver,
        &["device 99", "cudaErrorInvalidDevice"],
    );
    invalid(cudart.set_device(1 << 32), &["no device 4294967296"]);
    invalid(
        cudart.malloc_async(8, &Stream::new(&Sim::new().device(0)?)?),
        &["another platform"],
    );
    assert_eq!(cudart.device()?, 0);
    Ok(())
}

fn our_calls_leave_the_runtimes_device_alone(_: &Env) -> Result<()> {
    on_profile(Profile::TwoGpus, |env| {
        let cudart = Cudart::of(&env.platform())?;
        cudart.set_device(1)?;
        let [stream] = streams(env);
        holds_only(&stream, &filled(&stream, Space::Device, 1)?, 1)?;
        assert_eq!(cudart.device()?, 1);
        Ok(())
    })
}

register! {
    both: [
        the_runtimes_memory_works_as_a_buffer,
        a_blocking_copy_on_the_device_is_complete_when_it_returns,
        the_runtimes_errors_name_the_call_and_the_numbers,
    ],
    held: [asynchronous_calls_follow_our_stream],
    sim: [our_calls_leave_the_runtimes_device_alone],
}
