//! The environment variables that name a library.

use cuda_sys::Library::{Cublas, Driver, Runtime};

use crate::{
    assert_fails, assert_loads, preload,
    sandbox::{Fake, run},
};

#[test]
fn a_setting_names_a_file_or_a_folder_and_outranks_everything() {
    run(
        |sandbox| {
            sandbox
                .library("system/libcuda.so.1", Fake::Driver(13000))
                .library("mine/driver.so", Fake::Driver(13000))
                .library("mine/libcudart.so.12", Fake::Runtime(12000))
                .library("blas.so", Fake::Cublas(13000))
                .env("CUDA_COPY_DRIVER", &["mine/driver.so"])
                .env("CUDA_COPY_CUDART", &["mine"])
                .raw_env("CUDA_COPY_CUBLAS", "blas.so");
        },
        || {
            preload("system/libcuda.so.1");
            assert_loads(Driver, "mine/driver.so");
            assert_loads(Runtime, "mine/libcudart.so.12");
            assert_loads(Cublas, "blas.so");
        },
    );
}

#[test]
fn a_wrong_setting_is_an_error_though_another_copy_exists() {
    run(
        |sandbox| {
            sandbox
                .library("lib/libcuda.so.1", Fake::Driver(13000))
                .library("lib/libcudart.so.13", Fake::Runtime(13000))
                .library("old/libcudart.so", Fake::Runtime(11080))
                .env("LD_LIBRARY_PATH", &["lib"])
                .env("CUDA_COPY_DRIVER", &["typo.so"])
                .env("CUDA_COPY_CUDART", &["old/libcudart.so"])
                .env("CUDA_COPY_CUBLAS", &["lib/libcudart.so.13"]);
        },
        || {
            assert_fails(Driver, &["typo.so: ", "Correct CUDA_COPY_DRIVER"]);
            assert_fails(Runtime, &["old/libcudart.so: it is from CUDA 11"]);
            assert_fails(Cublas, &["libcudart.so.13: it is not cuBLAS"]);
        },
    );
}

#[test]
fn an_empty_setting_counts_as_unset() {
    run(
        |sandbox| {
            sandbox
                .library("lib/libcuda.so.1", Fake::Driver(13000))
                .env("LD_LIBRARY_PATH", &["lib"])
                .raw_env("CUDA_COPY_DRIVER", "");
        },
        || assert_loads(Driver, "lib/libcuda.so.1"),
    );
}
