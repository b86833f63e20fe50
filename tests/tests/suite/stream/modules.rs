//! Loading PTX, cubins and fatbins, and finding their kernels.

use std::process::Command;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, ErrorKind, Module, Space};
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, kernels, register, simulate, skip};
use cuda_sim::{Failure, ReportKind, Sim};
use cuda_sys::driver::{CUjitInputType, CUresult};

use super::support::*;

/// Loads a whole image of the suite's kernels from an odd address, and runs one.
fn image_runs(env: &Env, image: &[u8]) -> Result<()> {
    let [stream] = streams(env);
    let surrounded = [b"!", image, b"!"].concat();
    // SAFETY: the image is PTX, or comes whole from one of NVIDIA's tools.
    let module = unsafe { Module::load(&env.device(), &surrounded[1..=image.len()]) }?;
    let kernel = module.kernel(kernels::ADD_U32)?;
    drop(module);
    env.device().pool(Space::Device).trim()?;
    let (mut dst, src) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Device, 2)?,
    );
    add(&stream, &kernel, &mut dst, &src, 3)?;
    assert_eq!(kernel.name(), kernels::ADD_U32);
    drop(kernel);
    env.device().pool(Space::Device).trim()?;
    holds_only(&stream, &dst, 5)
}

fn ptx_runs_with_or_without_a_nul(env: &Env) -> Result<()> {
    image_runs(env, kernels::PTX.to_bytes())?;
    image_runs(env, kernels::PTX.to_bytes_with_nul())?;
    assert!(
        env.sim()
            .is_none_or(|sim| sim.calls_to("cuModuleUnload") == 2)
    );
    Ok(())
}

fn a_cubin_runs(env: &Env) -> Result<()> {
    let mut ptx = kernels::PTX.to_bytes_with_nul().to_vec();
    let cubin = Primary::retain(env.libraries())?.with(|driver| {
        let (mut linker, mut start, mut len) = (null_mut(), null_mut(), 0);
        let kind = CUjitInputType::CU_JIT_INPUT_PTX;
        // SAFETY: the pointers are to locals, and the output is copied while the linker lives.
        unsafe {
            check(driver.cuLinkCreate_v2(0, null_mut(), null_mut(), &mut linker))?;
            check(driver.cuLinkAddData_v2(
                linker,
                kind,
                ptx.as_mut_ptr().cast(),
                ptx.len(),
                c"suite".as_ptr(),
                0,
                null_mut(),
                null_mut(),
            ))?;
            check(driver.cuLinkComplete(linker, &mut start, &mut len))?;
            let cubin = std::slice::from_raw_parts(start.cast::<u8>(), len).to_vec();
            check(driver.cuLinkDestroy(linker))?;
            Ok(cubin)
        }
    })?;
    assert!(cubin.starts_with(b"\x7fELF"));
    image_runs(env, &cubin)
}

fn a_fatbin_runs(env: &Env) -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("suite.ptx"), kernels::PTX.to_bytes())?;
    let (major, minor) = env.device().abilities().compute_capability;
    let arguments = [
        &format!("-arch=sm_{major}{minor}"),
        "-fatbin",
        "suite.ptx",
        "-o",
        "suite.fatbin",
    ];
    let home = std::env::var("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let run = |nvcc| {
        Command::new(nvcc)
            .args(arguments)
            .current_dir(&folder)
            .output()
            .ok()
    };
    let Some(output) = ["nvcc".into(), home + "/bin/nvcc"]
        .into_iter()
        .find_map(run)
    else {
        return skip("needs nvcc, on PATH or in CUDA_HOME");
    };
    ensure!(
        output.status.success(),
        "nvcc failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    image_runs(env, &std::fs::read(folder.path().join("suite.fatbin"))?)
}

fn the_compilers_log_is_in_the_error(env: &Env) -> Result<()> {
    let ptx = ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry broken(.param .nonsense p) { ret; }\n";
    // SAFETY: both images are text.
    let [broken, empty] = [ptx, ""].map(|text| unsafe { Module::load(&env.device(), text) });
    refused(
        broken,
        ErrorKind::Driver,
        &["CUDA_ERROR_INVALID_PTX", "\nptxas", ".nonsense"],
    );
    refused(empty, ErrorKind::Driver, &["a module of 0 bytes"]);
    Ok(())
}

fn a_wrong_kernel_name_is_quoted(env: &Env) -> Result<()> {
    let module = kernels::load(&env.device())?;
    refused(
        module.kernel("absent"),
        ErrorKind::InvalidInput,
        &["\"absent\"", "extern \"C\"", "CUDA_ERROR_NOT_FOUND"],
    );
    invalid(module.kernel("add_u32\0tail"), &["add_u32\\0tail", "NUL"]);
    Ok(())
}

/// The simulator's unload waits by itself, which the manual does not promise. So there it fails.
fn trim_waits_for_launches_before_it_unloads_even_on_a_full_device(_: &Env) -> Result<()> {
    const MEMORY: usize = 4 << 20;
    for is_full in [false, true] {
        simulate(Sim::builder().device_memory(MEMORY).build(), |env| {
            env.platform().allow_memory_pools(false);
            let ([stream], sim) = (streams(env), env.expect_sim());
            let device = stream.device();
            let mut dst = filled(&stream, Space::Device, 0)?;
            let src = filled(&stream, Space::Device, 2)?;
            let mut ballast = Vec::new();
            while is_full && device.free_memory()? > 0 {
                ballast.push(Buffer::<u8>::new(&stream, Space::Device, 64 << 10)?);
            }
            let kernel = suite_kernel(device, kernels::ADD_U32)?;
            let hold = env.hold(&stream);
            add(&stream, &kernel, &mut dst, &src, 3)?;
            drop(kernel);

            sim.inject(Failure::every("cuModuleUnload"));
            device.pool(Space::Device).trim()?;
            let reports: Vec<_> = sim.take_reports().iter().map(|it| it.kind()).collect();
            assert_eq!(reports, [ReportKind::HeldWait]);
            drop(hold);
            assert!(sim.calls_to("cuModuleUnload") > 0);
            assert_eq!(sim.calls_to("cuMemFreeHost"), u64::from(is_full));
            holds_only(&stream, &dst, 5)
        })?;
    }
    Ok(())
}

fn a_module_stays_loaded_while_trim_cannot_wait(env: &Env) -> Result<()> {
    let (device, sim) = (env.device(), env.expect_sim());
    drop(kernels::load(&device)?);
    for call in ["cuMemAlloc_v2", "cuMemFree_v2"] {
        sim.inject(Failure::next(call));
        refused(
            device.pool(Space::Device).trim(),
            ErrorKind::Driver,
            &[call],
        );
        assert_eq!(sim.calls_to("cuModuleUnload"), 0);
    }
    device.pool(Space::Device).trim()?;
    assert_eq!(sim.calls_to("cuModuleUnload"), 1);
    Ok(())
}

fn dropped_modules_do_not_pile_up(env: &Env) -> Result<()> {
    let ([stream], sim) = (streams(env), env.expect_sim());
    let mut dst = filled(&stream, Space::Device, 0)?;
    let src = filled(&stream, Space::Device, 2)?;
    for loads in 1..=70 {
        let kernel = suite_kernel(stream.device(), kernels::ADD_U32)?;
        add(&stream, &kernel, &mut dst, &src, loads)?;
        assert!(u64::from(loads) - sim.calls_to("cuModuleUnload") <= 32);
    }
    holds_only(&stream, &dst, 72)
}

fn dropped_modules_are_unloaded_before_device_memory_runs_out(_: &Env) -> Result<()> {
    for has_pools in [true, false] {
        simulate(Sim::builder().device_memory(64 * MIB).build(), |env| {
            env.platform().allow_memory_pools(has_pools);
            let ([stream], sim) = (streams(env), env.expect_sim());
            let pool = stream.device().pool(Space::Device);
            let take = || Buffer::<u8>::new(&stream, Space::Device, 8 * MIB);
            let fill_up = || Vec::from_iter(std::iter::from_fn(|| take().ok()));
            drop(kernels::load(stream.device())?);

            // Modules do not count against a cap, so it is no reason to wait for the device.
            pool.set_cap(Some(16 * MIB))?;
            let _under_the_cap = fill_up();
            assert_eq!(sim.calls_to("cuModuleUnload"), 0);
            pool.set_cap(None)?;

            // With less than the device has, so that the request is not one that can never fit.
            let out_of_memory = CUresult::CUDA_ERROR_OUT_OF_MEMORY.0;
            for call in ["cuMemAllocFromPoolAsync", "cuMemAlloc_v2"] {
                sim.inject(Failure::every(call).code(out_of_memory));
            }
            refused(take(), ErrorKind::OutOfMemory, &[]);
            assert_eq!(sim.calls_to("cuModuleUnload"), 1);
            Ok(())
        })?;
    }
    Ok(())
}

register! {
    sim: [
        dropped_modules_do_not_pile_up,
        dropped_modules_are_unloaded_before_device_memory_runs_out,
        trim_waits_for_launches_before_it_unloads_even_on_a_full_device,
        a_module_stays_loaded_while_trim_cannot_wait,
    ],
    both: [
        ptx_runs_with_or_without_a_nul,
        the_compilers_log_is_in_the_error,
        a_wrong_kernel_name_is_quoted,
    ],
    gpu: [a_cubin_runs, a_fatbin_runs],
}
