//! Drivers that are old, broken or newer than this code.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Platform, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile};
use cuda_sys::{Libraries, Library, Resolver};

use super::support::*;

fn an_unknown_status_is_an_error_that_holds_the_number(env: &Env) -> Result<()> {
    let device = env.device();
    env.expect_sim()
        .inject(Failure::next("cuStreamCreateWithPriority").code(31_337));
    let error = refused(
        Stream::new(&device),
        ErrorKind::Driver,
        &["cuStreamCreateWithPriority", "unknown status", "31337"],
    );
    assert_eq!(
        (error.call(), error.code()),
        (Some("cuStreamCreateWithPriority"), Some(31_337))
    );
    Ok(())
}

fn a_driver_that_cannot_start_says_what_to_do(env: &Env) -> Result<()> {
    for (code, name, advice) in [
        (100, "CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES"),
        (803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"),
        (
            804,
            "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
            "`compat` folder",
        ),
    ] {
        env.expect_sim().inject(Failure::next("cuInit").code(code));
        let error = refused(
            env.platform().device(0),
            ErrorKind::Unavailable,
            &["cuInit", name, advice],
        );
        assert_eq!(error.code(), Some(code));
    }
    assert_eq!(
        env.platform().device(0)?.ordinal(),
        0,
        "a failure is not remembered"
    );
    Ok(())
}

fn asking_the_version_does_not_start_the_driver(env: &Env) -> Result<()> {
    assert_eq!(env.platform().driver_version()?, 13_000);
    assert_eq!(env.expect_sim().calls_to("cuInit"), 0);
    env.platform().device_count()?;
    assert_eq!(env.expect_sim().calls_to("cuInit"), 1);
    Ok(())
}

/// A CUDA 11.8 driver, of which only the version can be asked.
struct OldDriver;

impl Resolver for OldDriver {
    fn resolve(&self, _: Library, symbol: &CStr) -> Option<NonNull<c_void>> {
        extern "C" fn version(version: &mut i32) -> u32 {
            *version = 11_080;
            0
        }
        NonNull::new(version as *mut c_void).filter(|_| symbol == c"cuDriverGetVersion")
    }
}

fn an_old_driver_is_named_beside_the_version_needed(_: &Env) -> Result<()> {
    // SAFETY: the one function has its symbol's signature, and no state.
    let platform = Platform::new(unsafe { Libraries::from_resolver(Arc::new(OldDriver)) });
    assert_eq!(platform.driver_version()?, 11_080);
    refused(
        platform.device(0),
        ErrorKind::Unavailable,
        &["CUDA 11.8", "12.0 is needed", "update"],
    );
    Ok(())
}

fn each_driver_gives_the_same_bytes_by_its_own_calls(_: &Env) -> Result<()> {
    let calls = [
        "cuLaunchHostFunc",
        "cuMemcpyBatchAsync",
        "cuMemcpyBatchAsync_v2",
    ];
    for (profile, own) in [Profile::Cuda12_0, Profile::Cuda12_8, Profile::Cuda13]
        .into_iter()
        .zip(calls)
    {
        on_profile(profile, |env| {
            let ([stream], values) = (streams(env), words(5000, 3));
            let mut last = upload(&stream, Space::Device, &values)?;
            for space in [Space::Pinned, Space::Pinned, Space::Managed, Space::Device] {
                let mut next = Buffer::new(&stream, space, values.len())?;
                stream.copy(&mut next, &last)?;
                last = next;
            }
            holds(&stream, &last, &values)?;
            assert_eq!(
                calls.map(|call| env.expect_sim().calls_to(call) > 0),
                calls.map(|call| call == own)
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn copies_load_only_the_driver(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let _unused = cuda_copy::Queue::from_stream(&stream).blas().clone();
    holds(
        &stream,
        &upload(&stream, Space::Device, &[1, 2, 3])?,
        &[1, 2, 3],
    )?;
    assert!(
        !env.expect_sim().is_loaded(Library::Runtime)
            && !env.expect_sim().is_loaded(Library::Cublas)
    );
    Ok(())
}

register! {
    sim: [
        an_unknown_status_is_an_error_that_holds_the_number,
        a_driver_that_cannot_start_says_what_to_do,
        asking_the_version_does_not_start_the_driver,
        an_old_driver_is_named_beside_the_version_needed,
        each_driver_gives_the_same_bytes_by_its_own_calls,
        copies_load_only_the_driver,
    ],
}
