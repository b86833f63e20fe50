//! GPUs and drivers that refuse valid calls, or get them wrong.

use anyhow::Result;
use cuda_copy::cudart::Cudart;
use cuda_copy::raw::check;
use cuda_copy::sys::driver::CUresult;
use cuda_copy::sys::runtime::{cudaError_t, cudaMemcpyKind};
use cuda_copy::{
    Diagnosis, Element, ErrorKind, Fence, Output, Queue, QueueOptions, Space, bf16, f16,
};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile, ReportKind};

use crate::queue::support::*;

/// Batches of sides up to 32 are for our own kernels.
fn square<T: Element<Scalar = f32> + Output<T>>(
    queue: &Queue,
    side: usize,
) -> cuda_copy::Result<Fence> {
    let (a, mut c) = (
        queue.zeros::<T>(side * side)?,
        queue.alloc::<T>(side * side)?,
    );
    let a = a.matrices(side, side)?;
    queue.gemm_batched(1.0, a.clone(), a, 0.0, c.matrices_mut(side, side)?)
}

fn a_refused_type_names_the_card_and_the_rest_works(_: &Env) -> Result<()> {
    on(Profile::Pascal, |env, _| {
        let queue = Queue::new(&env.device())?;
        refused(
            square::<bf16>(&queue, LONG_SUM),
            ErrorKind::Unsupported,
            &["compute capability 6.0"],
        );
        square::<bf16>(&queue, 8)?;
        square::<f16>(&queue, LONG_SUM)?;
        Ok(square::<f32>(&queue, LONG_SUM)?.wait()?)
    })
}

fn cublas_13_on_an_older_card_advises_12(_: &Env) -> Result<()> {
    on(Profile::Volta, |env, _| {
        let queue = Queue::new(&env.device())?;
        refused(
            square::<f32>(&queue, LONG_SUM),
            ErrorKind::Unsupported,
            &["capability 7.0", "nvidia-cublas-cu12"],
        );
        Ok(square::<f32>(&queue, 8)?.wait()?)
    })
}

fn the_batch_call_is_off_from_capability_10(_: &Env) -> Result<()> {
    on(Profile::Blackwell, |env, sim| {
        let queue = Queue::new(&env.device())?;
        same(&queue.to_vec(&queue.upload(&[1, 2])?)?, &[1, 2]);
        assert!(
            Diagnosis::of(&env.platform())
                .to_string()
                .contains("CUDA_COPY_BATCH_COPY=1")
        );
        assert_eq!(batch_calls(sim), 0);
        env.device().allow_batch_copy(true);
        queue.upload(&[1])?;
        assert_eq!(sim.take_reports()[0].kind(), ReportKind::Crash);
        Ok(())
    })
}

fn an_unsupported_batch_call_falls_back_to_the_loop(env: &Env) -> Result<()> {
    let (sim, queue) = (
        env.expect_sim(),
        QueueOptions::new()
            .kernel_from(usize::MAX)
            .open(&env.device())?,
    );
    let values = noise::<u32>(1, 100);
    sim.inject(Failure::every("cuMemcpyBatchAsync_v2").code(801));
    for (to, from) in pairs_of_spaces() {
        let (mut dst, src) = (place(&queue, to, &[0; 100])?, place(&queue, from, &values)?);
        queue.synchronize()?;
        env.device().allow_batch_copy(true);
        let before = batch_calls(sim);
        queue.copy_blocks(&mut dst, &src, 1, (0..100).rev().zip(0..))?;
        assert!(queue.to_vec(&dst)?.iter().eq(values.iter().rev()));
        assert_eq!(batch_calls(sim), before + 1);
    }
    Ok(())
}

fn a_grant_that_loses_writes_is_refused_and_copies_still_work(_: &Env) -> Result<()> {
    on(Profile::TwoGpusLostWrites, |env, _| {
        let [near, far] = [0, 1].map(|it| Queue::new(&env.platform().device(it).unwrap()).unwrap());
        refused(
            near.device().enable_peer_access(far.device()),
            ErrorKind::Unsupported,
            &["loses writes"],
        );
        let (src, values) = (near.upload(&[7_u32; 64])?, [7; 64]);
        for queue in [&near, &far] {
            let mut dst = far.zeros::<u32>(64)?;
            queue.copy_blocks(&mut dst, &src, 1, (0..64).rev().zip(0..))?;
            same(&far.to_vec(&dst)?, &values);
        }
        Ok(())
    })
}

fn peer_access_is_refused_until_there_is_room_to_prove_it(_: &Env) -> Result<()> {
    for profile in [Profile::TwoGpus, Profile::TwoGpusLostWrites] {
        on(profile, |env, _| {
            let (near, far) = (
                Queue::new(&env.device())?,
                Queue::new(&env.platform().device(1)?)?,
            );
            let (ours, mut theirs) = (near.upload(&[3_u32; 64])?, far.zeros::<u32>(64)?);
            let pool = near.device().pool(Space::Device);
            let enable = || near.device().enable_peer_access(far.device());
            pool.set_cap(Some(256))?;
            refused(enable(), ErrorKind::OutOfMemory, &["cap"]);
            pool.set_cap(None)?;
            near.copy(&mut theirs, &ours)?;
            same(&far.to_vec(&theirs)?, &[3; 64]);

            if profile == Profile::TwoGpusLostWrites {
                refused(enable(), ErrorKind::Unsupported, &["loses writes"]);
                return Ok(());
            }
            enable()?;
            add(&near, &mut theirs, &ours, 1)?;
            same(&far.to_vec(&theirs)?, &[4; 64]);
            Ok(())
        })?;
    }
    Ok(())
}

fn each_status_has_its_kind_and_advice(_: &Env) -> Result<()> {
    let sticky =
        [226, 702, 721, 810, 911].map(|code| (code, ErrorKind::Driver, "until the process exits"));
    let others = [
        (3, ErrorKind::Unavailable, "fork"),
        (36, ErrorKind::Unsupported, "newer driver"),
        (46, ErrorKind::Unavailable, "compute mode"),
        (102, ErrorKind::Unavailable, "licence"),
        (802, ErrorKind::Unavailable, "fabricmanager"),
        (805, ErrorKind::Unavailable, "MPS daemon"),
    ];
    for (code, kind, advice) in sticky.into_iter().chain(others) {
        refused(check(Ok(CUresult(code))), kind, &[advice]);
        refused(check(Ok(cudaError_t(code))), kind, &[advice]);
    }
    Ok(())
}

fn cudart_copies_pool_memory_in_the_streams_context(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, sim| {
        on_another_thread(|| {
            let (cudart, queue) = (
                Cudart::of(&env.platform())?,
                Queue::new(&env.platform().device(1)?)?,
            );
            let (dst, src) = (queue.zeros::<u32>(1)?, queue.upload(&[5_u32])?);
            let [to, from] = [&dst, &src]
                .map(|it| queue.stream().operation().read(it.as_slice()).unwrap() as *mut _);
            let (libraries, kind) = (env.libraries(), cudaMemcpyKind::cudaMemcpyDefault);
            cudart.set_device(0)?;
            // SAFETY: both hold a word, and all their work is on that stream.
            unsafe {
                cudart.memcpy_async(to, from, 4, queue.stream())?;
                assert!(
                    check(libraries.runtime()?.cudaMemcpyAsync(
                        to,
                        from,
                        4,
                        kind,
                        queue.stream().as_raw()
                    ))
                    .is_err()
                );
            }
            assert_eq!(sim.take_reports()[0].kind(), ReportKind::WrongContext);
            assert!(queue.to_vec(&dst)? == [5] && cudart.device()? == 0);
            Ok(())
        })
    })
}

fn an_asynchronous_download_to_ordinary_memory_orders_nothing(env: &Env) -> Result<()> {
    let (sim, [first, second]) = (
        env.expect_sim(),
        [(); 2].map(|()| Queue::new(&env.device()).unwrap()),
    );
    let (src, mut host) = (first.zeros::<u32>(1)?, 0_u32);
    let address = first.stream().operation().read(src.as_slice())?;
    first.synchronize()?;
    // SAFETY: both ends hold a word, and outlive the work.
    first.device().with_context(|driver| unsafe {
        check(driver.cuMemcpyDtoHAsync_v2(
            (&raw mut host).cast(),
            address,
            4,
            first.stream().as_raw(),
        ))?;
        check(driver.cuMemsetD32Async(address, 1, 1, second.stream().as_raw()))
    })?;
    second.synchronize()?;
    first.synchronize()?;
    assert_eq!(sim.take_reports()[0].kind(), ReportKind::Race);
    Ok(())
}

register! {
    sim: [
        a_refused_type_names_the_card_and_the_rest_works,
        cublas_13_on_an_older_card_advises_12,
        the_batch_call_is_off_from_capability_10,
        an_unsupported_batch_call_falls_back_to_the_loop,
        a_grant_that_loses_writes_is_refused_and_copies_still_work,
        peer_access_is_refused_until_there_is_room_to_prove_it,
        each_status_has_its_kind_and_advice,
        cudart_copies_pool_memory_in_the_streams_context,
        an_asynchronous_download_to_ordinary_memory_orders_nothing,
    ],
}
