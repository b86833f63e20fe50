//! A diagnosis says what a machine has and lacks, and never fails.

use std::{
    ffi::{CStr, c_void},
    ptr::NonNull,
    sync::Arc,
};

use anyhow::Result;
use cuda_copy::{Diagnosis, Platform};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile, Sim};
use cuda_sys::{Libraries, Library, Resolver};

#[track_caller]
fn assert_says(platform: &Platform, phrases: &[&str]) -> String {
    let text = Diagnosis::of(platform).to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "`{phrase}` is not in:\n{text}");
    }
    text
}

fn a_diagnosis_names_the_device_and_the_drivers_file(env: &Env) -> Result<()> {
    let place = if env.sim().is_some() { "" } else { ", at " };
    let device = format!("Device 0: {}", env.device().name()?);
    assert_says(
        &env.platform(),
        &[
            "Driver: CUDA 1",
            place,
            &device,
            "gather/scatter kernel: yes",
            "strided kernel: yes",
            "product kernels: yes",
        ],
    );
    Ok(())
}

fn it_names_the_version_that_fixes_each_fault_of_cublas(_: &Env) -> Result<()> {
    let says = |version, phrases| {
        let profile = Profile::FaultyCublas {
            version,
            compute_capability: (9, 0),
            mps: false,
        };
        assert_says(&Sim::builder().profile(profile).build().platform(), phrases)
    };
    says(
        [12, 9, 1],
        &[
            "refused: a product of i8 into i32 can be wrong (CUB-8874); cuBLAS 13.0.2 fixes it",
            "\n    avoided: a sum that is split over k can lose its last terms (6580689); cuBLAS 13.8.0",
            "(CUB-9572); cuBLAS 12.9.2 fixes it",
        ],
    );
    assert!(!says([13, 1, 0], &["(CUB-9572); cuBLAS 13.1.1 fixes it"]).contains("NOT AVOIDED"));
    assert!(!says([13, 8, 0], &["(5113092); no fix is known"]).contains("6580689"));
    Ok(())
}

fn each_profile_shows_what_sets_it_apart(_: &Env) -> Result<()> {
    let cases: [(Profile, &[&str], usize); 7] = [
        (
            Profile::Cuda13,
            &[
                "Driver: CUDA 13.0",
                "cuBLAS (for matrix products only): version 13.",
                "cuBLASLt (for matrix products only): version 13.",
            ],
            0,
        ),
        (
            Profile::Cuda12_8,
            &["Driver: CUDA 12.8", "module only): CUDA 12.8"],
            0,
        ),
        (
            Profile::Cuda12_0,
            &["Driver: CUDA 12.0", "batch copy: no"],
            1,
        ),
        (Profile::NoMemoryPools, &["memory pools: no"], 1),
        (
            Profile::NoConcurrentManagedAccess,
            &["managed access: no", "use pinned memory"],
            1,
        ),
        (
            Profile::TwoGpus,
            &["Device 1: ", "device 0: yes", "device 1: yes"],
            0,
        ),
        (
            Profile::TwoGpusNoPeerAccess,
            &["device 0: no", "device 1: no"],
            2,
        ),
    ];
    for (profile, phrases, lacks) in cases {
        let text = assert_says(&Sim::builder().profile(profile).build().platform(), phrases);
        assert_eq!(text.matches(": no, ").count(), lacks, "{text}");
        assert!(!text.contains("NOT USABLE"), "{text}");
    }
    Ok(())
}

fn a_missing_library_is_reported_with_its_reason(_: &Env) -> Result<()> {
    struct Bare;

    impl Resolver for Bare {
        fn open(&self, library: Library) -> Result<(), String> {
            Err(format!("looked everywhere\ninstall {library}"))
        }

        fn resolve(&self, _: Library, _: &CStr) -> Option<NonNull<c_void>> {
            None
        }
    }

    // SAFETY: the resolver gives no address.
    let platform = Platform::new(unsafe { Libraries::from_resolver(Arc::new(Bare)) });
    assert_says(
        &platform,
        &[
            "Driver: NOT USABLE",
            "\n  install the CUDA driver",
            "\n  install cuBLAS",
            "none without a driver",
        ],
    );
    Ok(())
}

fn a_failure_is_reported_where_it_struck(_: &Env) -> Result<()> {
    let cases: [(Failure, &[&str]); 3] = [
        (
            Failure::every("cuInit").code(803),
            &["Driver: CUDA 13.0", "Devices: NOT USABLE", "803"],
        ),
        (
            Failure::next("cuDevicePrimaryCtxRetain"),
            &["Device 0: NOT USABLE", "Device 1: Sim"],
        ),
        (
            Failure::every("cuModuleLoadDataEx").code(221),
            &[
                "gather/scatter kernel: no",
                "is installed)\n    loading a module",
                "product kernels: no",
                "all strides\n    loading a module",
                "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
            ],
        ),
    ];
    for (failure, phrases) in cases {
        let sim = Sim::builder().profile(Profile::TwoGpus).build();
        sim.inject(failure);
        assert_says(&sim.platform(), phrases);
    }
    Ok(())
}

fn a_diagnosis_is_made_whichever_call_fails(_: &Env) -> Result<()> {
    let clean = Sim::new();
    assert_says(&clean.platform(), &["Device 0"]);
    for call in 0..clean.calls() {
        let sim = Sim::new();
        sim.inject(Failure::call(call).sticky());
        assert_says(&sim.platform(), &["Driver: ", "\nDevice"]);
    }
    Ok(())
}

register! {
    both: [a_diagnosis_names_the_device_and_the_drivers_file],
    sim: [
        each_profile_shows_what_sets_it_apart,
        it_names_the_version_that_fixes_each_fault_of_cublas,
        a_missing_library_is_reported_with_its_reason,
        a_failure_is_reported_where_it_struck,
        a_diagnosis_is_made_whichever_call_fails,
    ],
}
