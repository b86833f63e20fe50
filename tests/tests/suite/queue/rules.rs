//! The rules about scratch, workers, staging and routes that an obvious implementation breaks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cuda_copy::{Buffer, Queue, QueueOptions, Space};
use cuda_copy_tests::{Env, register};

use super::products::{Case, Placement};
use super::support::*;

fn threads_on_one_queue_never_swap_tables(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    queue.blas().warm_up()?;
    // Tables that are read from pinned memory, tables that go up, and the kernel's.
    for count in [5, 300] {
        let case = |seed| Case {
            seed,
            ..Case::new(count, [2; 3], Placement::Scattered)
        };
        let batches: Vec<_> = (0..12)
            .map(|seed| Mutex::new(case(seed).upload::<f32, f32>(&queue).unwrap()))
            .collect();
        let buffers: Vec<_> = (0..12)
            .map(|_| Mutex::new(queue.zeros::<u32>(64).unwrap()))
            .collect();
        let (hold, start) = (env.hold(queue.stream()), Barrier::new(4));
        in_parallel(0..4, |thread| {
            start.wait();
            for index in (thread..12).step_by(4) {
                batches[index].lock().unwrap().multiply(&queue)?;
                let values = noise::<u32>(index, 32);
                let writes = (0..).step_by(2).zip(values.chunks(1));
                queue.write_many(&mut *buffers[index].lock().unwrap(), writes)?;
            }
            Ok(())
        })?;
        drop(hold);
        for (index, (batch, buffer)) in batches.iter().zip(&buffers).enumerate() {
            batch.lock().unwrap().verify(&queue)?;
            let expected: Vec<_> = noise(index, 32).into_iter().flat_map(|x| [x, 0]).collect();
            same(&queue.to_vec(&*buffer.lock().unwrap())?, &expected);
        }
    }
    Ok(())
}

fn workers_have_left_when_a_fill_fails_or_panics(env: &Env) -> Result<()> {
    let queue = QueueOptions::new().workers(2).open(&env.device())?;
    let (caller, mut buffer) = (thread::current().id(), queue.alloc::<u8>(4 * MIB)?);
    for panics in [false, true] {
        let [entered, left] = [0; 2].map(AtomicUsize::new);
        let failing = AtomicBool::new(false);
        let fill = |_, _: &mut [u8]| {
            if thread::current().id() == caller {
                until(|| entered.load(SeqCst) > 0);
                failing.store(true, SeqCst);
                return if panics {
                    resume_unwind(Box::new(()))
                } else {
                    Err(anyhow!("failed"))
                };
            }
            entered.fetch_add(1, SeqCst);
            until(|| failing.load(SeqCst));
            // The pause only gives a caller that does not wait the time to get away.
            thread::sleep(Duration::from_millis(50));
            left.fetch_add(1, SeqCst);
            Ok(())
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| queue.write_with(&mut buffer, fill)));
        assert_eq!(left.load(SeqCst), entered.load(SeqCst));
        assert_eq!(
            outcome.ok().map(|result| result.is_err()),
            (!panics).then_some(true)
        );
    }
    Ok(())
}

fn a_transfer_needs_no_free_worker(env: &Env) -> Result<()> {
    let queue = QueueOptions::new().workers(2).open(&env.device())?;
    let (busy, done, values) = (
        AtomicUsize::new(0),
        AtomicBool::new(false),
        noise::<u8>(1, 3 * MIB),
    );
    thread::scope(|scope| {
        let hog = scope.spawn(|| {
            queue.write_with(&mut queue.alloc::<u8>(4 * MIB)?, |_, _| {
                busy.fetch_add(1, SeqCst);
                until(|| done.load(SeqCst));
                anyhow::Ok(())
            })
        });
        until(|| busy.load(SeqCst) == 3);
        let found = queue
            .upload(&values)
            .and_then(|buffer| queue.to_vec(&buffer));
        done.store(true, SeqCst);
        same(&found?, &values);
        hog.join().unwrap().map(drop)
    })
}

fn threads_that_hold_the_whole_cap_unsent_can_all_stage_more(env: &Env) -> Result<()> {
    let (queue, all_hold_a_slot) = (miniature().workers(0).open(&env.device())?, Barrier::new(6));
    in_parallel(0..6, |thread| {
        let (values, mut outer) = (noise::<u8>(thread, 10_000), queue.alloc::<u8>(500)?);
        let mut large = queue.alloc::<[u8; 2048]>(1)?;
        queue.write_with(&mut large, |_, _| {
            all_hold_a_slot.wait();
            same(&queue.to_vec(&queue.upload(&values)?)?, &values);
            anyhow::Ok(())
        })?;
        // This holds its data's slot while it asks for its table's.
        queue.write_many(&mut outer, (0..250).map(|i| (2 * i, &values[i..=i])))?;
        let found: Vec<_> = queue.to_vec(&outer)?.into_iter().step_by(2).collect();
        same(&found, &values[..250]);
        Ok(())
    })
}

fn downloads_that_a_user_keeps_are_not_staging(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .staging_cap(2 * MIB)
        .open(&env.device())?;
    warm_queue(env)?;
    let values = noise::<u32>(1, LARGE);
    let mut buffer = queue.upload(&values)?;
    let hold = hold_buffer(env, &mut buffer)?;
    let kept: Vec<_> = (0..8).map(|_| queue.download(&buffer).unwrap()).collect();
    queue.upload(&noise::<u32>(2, 8 * LARGE))?.fence()?.wait()?;
    pending(env, kept[0].fence());
    drop(hold);
    for download in kept {
        same(&download.wait()?, &values);
    }
    Ok(())
}

fn a_strided_gemm_over_separate_allocations_fences_them_all(env: &Env) -> Result<()> {
    [8, LONG_SUM]
        .into_iter()
        .try_for_each(|k| multiply_a_pair(env, k))?;
    let calls = || (env.sim()).map(|sim| sim.calls_to("cublasGemmStridedBatchedEx"));
    let before = calls();
    multiply_a_pair(env.through_cublas(), LONG_SUM)?;
    assert_eq!(calls(), before.map(|calls| calls + 1));
    Ok(())
}

fn multiply_a_pair(env: &Env, k: usize) -> Result<()> {
    let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
    queue.blas().warm_up()?;
    // Any two matrices are evenly spaced, if their addresses rise.
    let pair = |len| {
        let mut pair = [(); 2].map(|()| other.upload(&vec![1.0_f32; len]).unwrap());
        pair.sort_by_key(|buffer| other.stream().operation().read(buffer).unwrap());
        pair
    };
    let (mut a, mut c) = (pair(8 * k), pair(64));
    let hold = hold_buffer(env, &mut a[1])?;
    let inputs = a.each_ref().map(|a| a.matrix(8, k).unwrap());
    let transposes = inputs.map(|a| a.transpose());
    let outputs = c.each_mut().map(|c| c.matrix_mut(8, 8).unwrap());
    pending(
        env,
        &queue.gemm_batched(1.0, inputs, transposes, 0.0, outputs)?,
    );
    for buffer in a.iter().chain(&c) {
        assert!(!env.is_holding() || !buffer.is_ready()?);
    }
    let download = other.download(&c[1])?;
    other.fill(&mut a[1], 0.0)?;
    drop(hold);
    same(&download.wait()?, &[k as f32; 64]);
    Ok(())
}

fn every_route_of_a_batch_fences_every_buffer(env: &Env) -> Result<()> {
    warm_queue(env)?;
    for options in [
        QueueOptions::new(),
        QueueOptions::new().kernel_from(usize::MAX),
    ] {
        let queue: Queue = options.open(&env.device())?;
        let buffers = |space, seed: usize| -> Vec<Buffer<u32>> {
            (0..9)
                .map(|i| place(&queue, space, &noise(seed + i, 64)).unwrap())
                .collect()
        };
        let (mut targets, mut sources) = (buffers(Space::Pinned, 100), buffers(Space::Device, 0));
        queue.synchronize()?;
        let hold = hold_buffer(env, &mut sources[8])?;
        pending(env, &queue.copy_many(targets.iter_mut().zip(&sources))?);
        for buffer in targets.iter().chain(&sources) {
            assert!(!env.is_holding() || !buffer.is_ready()?);
        }
        // The result of a batch has the batch's fence.
        let download = queue.download_many(&sources)?;
        pending(env, download.fence());
        drop(hold);
        let packed = download.wait()?;
        for (i, (target, part)) in targets.iter().zip(packed.chunks(64)).enumerate() {
            same(target.view()?, &noise(i, 64));
            same(part, &noise(i, 64));
        }
    }
    Ok(())
}

register! {
    both: [
        workers_have_left_when_a_fill_fails_or_panics,
        a_transfer_needs_no_free_worker,
        threads_that_hold_the_whole_cap_unsent_can_all_stage_more,
    ],
    held: [
        threads_on_one_queue_never_swap_tables,
        downloads_that_a_user_keeps_are_not_staging,
        a_strided_gemm_over_separate_allocations_fences_them_all,
        every_route_of_a_batch_fences_every_buffer,
    ],
}
