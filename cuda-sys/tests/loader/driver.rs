//! Stubs, missing symbols, and what loading leaves undone.

use cuda_sys::{
    Libraries,
    Library::{Cublas, Driver, Runtime},
    driver::CUresult,
};

use crate::{
    assert_fails, assert_loads, is_mapped, preload,
    sandbox::{Fake, Sandbox, run},
};

fn installation(sandbox: &mut Sandbox) {
    sandbox
        .library("lib/libcuda.so.1", Fake::Driver(12080))
        .library("lib/libcudart.so.12", Fake::Runtime(12080))
        .library("lib/libcublas.so.12", Fake::Cublas(12080))
        .env("LD_LIBRARY_PATH", &["lib"]);
}

fn stub_before_driver(sandbox: &mut Sandbox) {
    sandbox
        .library("stubs/libcuda.so", Fake::Stub)
        .link("stubs/libcuda.so.1", "stubs/libcuda.so")
        .library("real/libcuda.so.1", Fake::Driver(13000))
        .env("LD_LIBRARY_PATH", &["stubs", "real"]);
}

#[test]
fn each_library_loads_on_first_use_and_stays() {
    run(installation, || {
        let libraries = Libraries::system();
        assert!(!is_mapped("lib/libcuda.so.1"));
        assert_loads(Driver, "lib/libcuda.so.1");
        assert!(!is_mapped("lib/libcublas.so.12"));
        assert_loads(Cublas, "lib/libcublas.so.12");
        assert!(!is_mapped("lib/libcudart.so.12"));
        drop(libraries);
        assert!(is_mapped("lib/libcuda.so.1") && is_mapped("lib/libcublas.so.12"));
    });
}

#[test]
fn loading_and_asking_the_version_do_not_initialize_cuda() {
    run(installation, || {
        assert_loads(Runtime, "lib/libcudart.so.12");
        assert_loads(Cublas, "lib/libcublas.so.12");
        let libraries = Libraries::system();
        let driver = libraries.driver().unwrap();
        let (mut version, mut before, mut after) = (0, -1, -1);
        // SAFETY: the fake only writes the integers.
        unsafe {
            driver.cuDriverGetVersion(&mut version).unwrap();
            driver.cuDeviceGetCount(&mut before).unwrap();
            driver.cuInit(0).unwrap();
            driver.cuDeviceGetCount(&mut after).unwrap();
        }
        assert_eq!((version, before, after), (12080, 0, 1));
    });
}

#[test]
fn a_missing_symbol_fails_that_call_alone() {
    run(installation, || {
        let libraries = Libraries::system();
        let driver = libraries.driver().unwrap();
        assert!(driver.has(c"cuInit") && !driver.has(c"cuCtxSynchronize"));
        // SAFETY: neither call takes a pointer.
        let (missing, present) = unsafe { (driver.cuCtxSynchronize(), driver.cuInit(0)) };
        let error = missing.unwrap_err();
        assert_eq!(
            (error.symbol(), error.library()),
            ("cuCtxSynchronize", Driver)
        );
        assert!(error.to_string().contains("has no `cuCtxSynchronize`"));
        assert_eq!(present, Ok(CUresult::CUDA_SUCCESS));
    });
}

#[test]
fn a_stub_that_hides_the_driver_is_passed_over_and_unloaded() {
    run(stub_before_driver, || {
        assert_loads(Driver, "real/libcuda.so.1");
        assert!(!is_mapped("stubs/libcuda.so"));
    });
}

#[test]
fn a_stub_already_in_the_process_is_passed_over() {
    run(stub_before_driver, || {
        preload("stubs/libcuda.so");
        assert_loads(Driver, "real/libcuda.so.1");
    });
}

#[test]
fn a_stub_alone_is_an_error_that_names_it() {
    run(
        |sandbox| {
            sandbox
                .library("stubs/libcuda.so", Fake::Stub)
                .env("LD_LIBRARY_PATH", &["stubs"]);
        },
        || assert_fails(Driver, &["stubs/libcuda.so: it is the toolkit's stub"]),
    );
}

#[test]
fn a_missing_driver_is_an_error_that_says_what_to_do() {
    let phrases = [
        "libcuda.so.1",
        "Install NVIDIA's driver",
        "CUDA_COPY_DRIVER",
    ];
    run(|_| {}, || assert_fails(Driver, &phrases));
}
