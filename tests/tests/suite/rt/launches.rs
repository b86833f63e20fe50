//! Modules, launches and graphs.

use std::ptr::from_mut;

use anyhow::Result;
use cuda_copy_tests::expect::{invalid, refused};
use cuda_copy_tests::{Env, kernels, register};
use cuda_rt::{CuFunction, CuLaunchConfig, CuMemory, CuModule, CuStream, ErrorKind};

use super::{download, stream, upload};

fn load(stream: &CuStream) -> Result<CuModule> {
    // SAFETY: the image is PTX text.
    Ok(unsafe { CuModule::load(stream.context(), kernels::PTX.to_bytes()) }?)
}

/// # Safety
///
/// `kernel` must be `add_u32`, and `data` must be of `stream`. Both must outlive the work.
unsafe fn add(
    stream: &CuStream,
    kernel: &CuFunction,
    data: &CuMemory,
    mut addend: u32,
) -> Result<()> {
    let (mut address, mut len) = (data.address(), data.len() as u64 / 4);
    let (address, addend, len) = (
        from_mut(&mut address),
        from_mut(&mut addend),
        from_mut(&mut len),
    );
    let mut parameters = [address.cast(), address.cast(), addend.cast(), len.cast()];
    // SAFETY: the caller's terms, and these are the kernel's parameters.
    Ok(unsafe {
        stream.launch(
            kernel,
            &CuLaunchConfig::new([1; 3], [32, 1, 1]),
            &mut parameters,
        )
    }?)
}

fn a_function_keeps_its_module_and_knows_its_parameters(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (kernel, data) = (
        load(&stream)?.function(kernels::ADD_U32)?,
        upload(&stream, &[1_u32, 2])?,
    );
    assert!(
        kernel
            .parameter_sizes()?
            .is_none_or(|sizes| sizes == [8, 8, 4, 8])
    );
    assert!(kernel.blocks_per_multiprocessor(32, 0)? > 0);
    // SAFETY: both outlive the read, which waits.
    unsafe { add(&stream, &kernel, &data, 10) }?;
    assert_eq!(download::<u32>(&data)?, [11, 12]);
    Ok(())
}

fn a_bad_image_or_name_is_explained(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    // SAFETY: the image is text.
    let outcome = unsafe { CuModule::load(stream.context(), b"not PTX") };
    refused(outcome, ErrorKind::Driver, &["loading a module of 7 bytes"]);
    invalid(
        load(&stream)?.function("absent"),
        &["\"absent\"", "extern \"C\""],
    );
    invalid(load(&stream)?.function("a\0b"), &["NUL"]);
    Ok(())
}

fn a_graph_runs_at_each_launch_and_refuses_allocations(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (kernel, mut data) = (
        load(&stream)?.function(kernels::ADD_U32)?,
        upload(&stream, &[0_u32])?,
    );
    // SAFETY: no other thread has the stream, and nothing of it is dropped meanwhile.
    unsafe { stream.begin_capture() }?;
    assert!(stream.is_capturing()?);
    refused(
        stream.malloc_async(4),
        ErrorKind::Capturing,
        &["end the capture"],
    );
    refused(
        data.write(0, &[9_u32]),
        ErrorKind::Capturing,
        &["end the capture"],
    );
    // SAFETY: both outlive the read below, which waits for the launches.
    unsafe { add(&stream, &kernel, &data, 5) }?;
    let graph = stream.end_capture()?.instantiate()?;
    assert_eq!(download::<u32>(&data)?, [0]);
    // SAFETY: as above.
    (0..3).try_for_each(|_| unsafe { stream.launch_graph(&graph) })?;
    drop(graph);
    assert_eq!(download::<u32>(&data)?, [15]);
    Ok(())
}

register! {
    both: [
        a_function_keeps_its_module_and_knows_its_parameters,
        a_bad_image_or_name_is_explained,
        a_graph_runs_at_each_launch_and_refuses_allocations,
    ],
}
