//! Other libraries' work on our memory, and our work on their streams and memory.

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::Result;
use cuda_copy::{Buffer, Queue, Space, Stream};
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, register};
use cuda_sys::cublas::{cublasMath_t, cublasPointerMode_t, cublasStatus_t};
use cuda_sys::driver::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};

use super::support::*;

fn raw_work_is_ordered_with_ours(env: &Env) -> Result<()> {
    let ([before, stream, after], libraries) = (streams(env), env.libraries());
    let (mut dst, mut src) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Device, 0)?,
    );
    let hold = env.hold(&before);
    before.fill(&mut src, 1)?;
    let mut operation = stream.operation();
    let (to, from) = (operation.write(&mut dst)?, operation.read(&src)?);
    let copied = operation.submit(|submission| {
        // SAFETY: the operation names both ranges, and its context is current.
        check(unsafe {
            libraries
                .driver()?
                .cuMemcpyAsync(to, from, MIB, submission.as_raw())
        })
    })?;

    after.fill(&mut src, 2)?;
    pending(env, || copied.is_ready());
    drop(hold);
    holds_only(&after, &dst, 1)
}

fn a_lent_cublas_handle_is_on_its_stream_and_reset_afterwards(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let ([stream, other], libraries) = (streams(env), env.libraries());
    let (blas, cublas) = (
        Queue::from_stream(&stream).blas().clone(),
        libraries.cublas()?,
    );
    let value = 3.0_f32;
    let (mut a, mut c) = (
        upload(&stream, Space::Device, &[value])?,
        upload(&stream, Space::Device, &[0.0_f32])?,
    );
    for _ in 0..2 {
        let mut operation = stream.operation();
        operation.write(&mut a)?;
        blas.submit(operation, |_, handle| {
            let (mut bound, mut mode) =
                (null_mut(), cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE);
            let mut math = cublasMath_t::CUBLAS_DEFAULT_MATH;
            // SAFETY: the handle is lent for these calls, and the pointers are to locals.
            let statuses = unsafe {
                [
                    cublas.cublasGetStream_v2(handle, &mut bound)?,
                    cublas.cublasGetPointerMode_v2(handle, &mut mode)?,
                    cublas.cublasGetMathMode(handle, &mut math)?,
                    cublas.cublasSetStream_v2(handle, other.as_raw())?,
                    cublas.cublasSetMathMode(handle, cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH)?,
                    cublas.cublasSetPointerMode_v2(
                        handle,
                        cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE,
                    )?,
                ]
            };
            assert_eq!(statuses, [cublasStatus_t::CUBLAS_STATUS_SUCCESS; 6]);
            assert_eq!(
                math,
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
            );
            assert_eq!(
                (bound, mode),
                (
                    stream.as_raw(),
                    cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST
                )
            );
            anyhow::Ok(())
        })?;
    }
    Queue::from_stream(&stream).gemm(
        1.0,
        a.matrix(1, 1)?,
        a.matrix(1, 1)?,
        0.0,
        c.matrix_mut(1, 1)?,
    )?;
    invalid(
        blas.submit(other.operation(), |_, _| cuda_copy::Result::<()>::Ok(())),
        &["another stream"],
    );
    holds(&stream, &c, &[value * value])
}

fn adopted_streams_do_all_that_ours_do(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let (foreign, [ours]) = (ForeignStream::new(env)?, streams(env));
        for raw in [foreign.raw, null_mut(), CU_STREAM_LEGACY] {
            // SAFETY: `foreign` outlives the loop, and the default stream is always there.
            let stream = unsafe { Stream::from_raw(&env.device(), raw) }?;
            assert_eq!(stream.as_raw(), raw);
            let mut last = Buffer::<f32>::new(&stream, Space::Device, 64)?;
            stream.fill(&mut last, 2.0)?;
            for space in [Space::Pinned, Space::Pinned, Space::Managed, Space::Device] {
                let mut next = Buffer::new(&stream, space, 64)?;
                stream.copy(&mut next, &last)?;
                last = next;
            }
            let (input, mut product) = (
                last.matrix(8, 8)?,
                Buffer::<f32>::new(&stream, Space::Device, 64)?,
            );
            Queue::from_stream(&stream).gemm(1.0, input, input, 0.0, product.matrix_mut(8, 8)?)?;
            holds_only(&ours, &product, 32.0)?;
        }
        // SAFETY: dropping an adopted stream leaves it alive.
        foreign
            .context
            .with(|driver| check(unsafe { driver.cuStreamSynchronize(foreign.raw) }))
    })
}

fn the_legacy_stream_stands_for_the_per_thread_one(env: &Env) -> Result<()> {
    // SAFETY: the handle is of a stream that is never destroyed.
    let stream = unsafe { Stream::from_raw(&env.device(), CU_STREAM_PER_THREAD) }?;
    assert_eq!(stream.as_raw(), CU_STREAM_LEGACY);
    Ok(())
}

fn buffers_outlive_the_foreign_stream_that_allocated_them(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    for (space, len) in SPACES
        .into_iter()
        .flat_map(|space| [(space, 64), (space, WORDS)])
    {
        let foreign = ForeignStream::new(env)?;
        // SAFETY: the adopted stream is dropped first.
        let stream = unsafe { foreign.adopt(env) }?;
        let [read, unread] = [(); 2].map(|()| Buffer::<u32>::zeros(&stream, space, len));
        drop((stream, foreign));
        drop(unread?);
        holds_only(&ours, &read?, 0)?;
        ours.synchronize()?;
    }
    Ok(())
}

fn an_owner_lives_until_the_gpu_has_finished(env: &Env) -> Result<()> {
    let ([theirs, ours], libraries) = (streams(env), env.libraries());
    reserve_slabs(&ours)?;
    for space in SPACES {
        let owner = Arc::new(filled(&theirs, space, 0)?);
        let (start, mut copy) = (address(&theirs, &*owner)?, filled(&ours, Space::Device, 0)?);
        let hold = env.hold(&theirs);
        theirs.operation().submit(|submission| {
            // SAFETY: `owner` lives until the copy below, which follows this, has finished.
            check(unsafe {
                libraries
                    .driver()?
                    .cuMemsetD32Async(start, 6, WORDS, submission.as_raw())
            })
        })?;
        // SAFETY: the owner keeps the memory alive, and its one pending write is on `theirs`.
        let adopted =
            unsafe { Buffer::<u32>::from_raw(&theirs, space, start, WORDS, owner.clone()) }?;
        ours.copy(&mut copy, &adopted)?;
        drop(adopted);
        Buffer::<u8>::new(&ours, Space::Pinned, 1)?;
        assert!(!env.is_holding() || Arc::strong_count(&owner) == 2);
        drop(hold);
        ours.synchronize()?;
        assert_eq!(Arc::strong_count(&owner), 1);
        holds_only(&ours, &copy, 6)?;
    }
    Ok(())
}

fn an_impossible_pointer_hands_the_owner_back(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for (start, len, phrase) in [
        (0, 1, "0x0 cannot"),
        (0x1002, 1, "aligned to 4"),
        (u64::MAX - 3, 2, "2 elements"),
        (0x1000, usize::MAX, "overflow"),
    ] {
        // SAFETY: the call is documented to refuse each of these, so no buffer comes to exist.
        let rejected =
            unsafe { Buffer::<u32>::from_raw(&stream, Space::Device, start, len, "owner") }
                .unwrap_err();
        invalid(Err::<(), _>(rejected.error().clone()), &[phrase]);
        assert_eq!(rejected.into_inner(), "owner");
    }
    Ok(())
}

fn memory_that_is_given_up_is_finished_and_the_callers_to_free(env: &Env) -> Result<()> {
    let ([stream], context) = (streams(env), Primary::retain(env.libraries())?);
    for (space, skipped) in SPACES
        .into_iter()
        .flat_map(|space| [(space, 0), (space, 5)])
    {
        let mut buffer = Buffer::<u32>::new(&stream, space, WORDS + skipped)?;
        if skipped > 0 {
            buffer = buffer.split_off(skipped)?;
        }
        stream.fill(&mut buffer, 8)?;
        let (before, start) = (address(&stream, &buffer)?, buffer.into_raw()?);
        let whole_of_the_pool =
            space == Space::Device && skipped == 0 && env.device().abilities().memory_pools;
        assert_eq!(start == before, whole_of_the_pool);
        let _newcomer = filled(&stream, space, 0)?;

        let mut found = vec![0_u32; WORDS];
        // SAFETY: the address is of one MiB that is now ours alone.
        context.with(|driver| unsafe {
            check(driver.cuMemcpy(found.as_mut_ptr() as u64, start, MIB))?;
            // compute-sanitizer does not count the copy itself as a wait.
            check(driver.cuStreamSynchronize(std::ptr::null_mut()))?;
            check(match space {
                Space::Pinned => driver.cuMemFreeHost(start as *mut _),
                _ => driver.cuMemFree_v2(start),
            })
        })?;
        assert!(found == vec![8; WORDS], "{space}");
    }
    Ok(())
}

fn foreign_streams_and_memory_work_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(adopted_streams_do_all_that_ours_do)?;
    on_every_profile(buffers_outlive_the_foreign_stream_that_allocated_them)?;
    on_every_profile(memory_that_is_given_up_is_finished_and_the_callers_to_free)
}

register! {
    both: [
        a_lent_cublas_handle_is_on_its_stream_and_reset_afterwards,
        adopted_streams_do_all_that_ours_do,
        the_legacy_stream_stands_for_the_per_thread_one,
        buffers_outlive_the_foreign_stream_that_allocated_them,
        an_impossible_pointer_hands_the_owner_back,
        memory_that_is_given_up_is_finished_and_the_callers_to_free,
    ],
    held: [raw_work_is_ordered_with_ours, an_owner_lives_until_the_gpu_has_finished],
    sim: [foreign_streams_and_memory_work_on_every_profile],
}
