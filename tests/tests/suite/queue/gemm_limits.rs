//! `gemm_batched` at the edges: of its sizes, of its number formats, and of threads and devices.

use anyhow::Result;
use cuda_copy::{Buffer, Queue, QueueOptions, Space, f16};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::products::{Case, PLACEMENTS, Placement, check, for_every_type};
use super::support::*;

fn a_batch_past_65535_is_right_in_every_entry(env: &Env) -> Result<()> {
    const COUNT: usize = 70_000;
    let queue = Queue::new(&env.device())?;
    let values: Vec<f32> = (0..4 * COUNT).map(|i| i as f32).collect();
    let (a, double) = (
        queue.upload(&values)?,
        queue.upload(&[2.0_f32, 0.0, 0.0, 2.0])?,
    );
    let matrices: Vec<_> = a.matrices(2, 2)?.collect();
    for order in [(0..COUNT).collect(), shuffled(1, COUNT)] {
        let mut c = queue.zeros::<f32>(4 * COUNT)?;
        let a = order.iter().map(|&i| matrices[i]);
        queue.gemm_batched(1.0, a, double.matrices(2, 2)?, 0.0, c.matrices_mut(2, 2)?)?;
        let expected = order
            .iter()
            .flat_map(|i| &values[4 * i..][..4])
            .map(|x| 2.0 * x);
        same(&queue.to_vec(&c)?, &expected.collect::<Vec<_>>());
    }
    Ok(())
}

fn a_stride_past_i32_is_right_and_such_a_dimension_is_refused(env: &Env) -> Result<()> {
    const FAR: usize = (1 << 31) + 64;
    let queue = Queue::new(&env.device())?;
    let mut wide = queue.alloc::<f16>(FAR + 64)?;
    let (two, three) = ([f16::from_f32(2.0); 64], [f16::from_f32(3.0); 64]);
    queue.write_many(&mut wide, [(0, &two), (FAR, &three)])?;
    let a = [
        wide.slice(..64)?.matrix(8, 8)?,
        wide.slice(FAR..)?.matrix(8, 8)?,
    ];
    let mut c = queue.zeros::<f32>(128)?;
    queue.gemm_batched(1.0, a, a, 0.0, c.matrices_mut(8, 8)?)?;
    same(&queue.to_vec(&c)?, &[[32.0; 64], [72.0; 64]].concat());

    let row = wide.matrix(1, FAR + 64)?;
    let c = c.slice_mut(..1)?.matrices_mut(1, 1)?;
    invalid(
        queue.gemm_batched(1.0, [row], [row.transpose()], 0.0, c),
        &["at most 2147483647"],
    );
    Ok(())
}

fn k_of_zero_scales_c_and_beta_of_zero_ignores_nans(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        for placement in PLACEMENTS {
            for (k, beta) in [(0, 3.0), (0, 0.0), (8, 0.0), (8, -0.0), (LONG_SUM, -0.0)] {
                let case = Case {
                    beta,
                    ..Case::new(4, [5, 8, k], placement)
                };
                for_every_type!(check(&queue, &case));
            }
        }
        // Empty buffers, whose addresses are null.
        let (none, mut c) = (queue.alloc::<f32>(0)?, queue.upload(&[2.0_f32; 24])?);
        queue.gemm_batched(
            1.0,
            none.matrices(2, 0)?,
            none.matrices(0, 3)?,
            3.0,
            c.matrices_mut(2, 3)?,
        )?;
        same(&queue.to_vec(&c)?, &[6.0; 24]);
        Ok(())
    })
}

fn halves_are_summed_and_scaled_in_f32(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        for (value, alpha, expected) in [(1.0, 1.0, 4096.0), (1.0 / 1024.0, 100_000.0, 390.625)] {
            let input = queue.upload(&vec![f16::from_f32(value); 3 * 8 * 4096])?;
            let matrices: Vec<_> = input.matrices(8, 4096)?.collect();
            for order in [[0, 1, 2], [1, 0, 2]] {
                let (a, mut c) = (order.map(|i| matrices[i]), queue.zeros::<f16>(3 * 64)?);
                queue.gemm_batched(
                    alpha,
                    a,
                    a.map(|a| a.transpose()),
                    0.0,
                    c.matrices_mut(8, 8)?,
                )?;
                for found in queue.to_vec(&c)? {
                    assert!(
                        (found.to_f32() - expected).abs() <= 0.125,
                        "{found} is not {expected}"
                    );
                }
            }
        }
        Ok(())
    })
}

fn a_batch_download_straight_after_a_gemm_gets_its_result(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = QueueOptions::new()
            .kernel_from(usize::MAX)
            .open(&env.device())?;
        queue.warm_up()?;
        queue.blas().warm_up()?;
        let (ones, mut c) = (
            queue.upload(&[1.0_f32; 1024])?,
            queue.zeros::<f32>(1024 * 1024)?,
        );
        let hold = env.hold(queue.stream());
        queue.gemm_batched(
            1.0,
            ones.matrices(1024, 1)?,
            ones.matrices(1, 1024)?,
            0.0,
            c.matrices_mut(1024, 1024)?,
        )?;
        // On the download stream, and on the product's own.
        let downloads = [&queue, &Queue::from_stream(queue.stream())]
            .map(|queue| queue.download_many(c.as_slice().chunks(LARGE)?.rev()));
        drop(hold);
        for download in downloads {
            same(&download?.wait()?, &vec![1.0; 1024 * 1024]);
        }
        Ok(())
    })
}

fn eight_threads_multiply_on_eight_streams(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        in_parallel(0..8, |thread| {
            let queue = Queue::new(&env.device())?;
            (0..12).try_for_each(|round| {
                let case = Case::new(6, [8, 8, [24, LONG_SUM][round % 2]], PLACEMENTS[round % 3]);
                check::<f32, f32>(
                    &queue,
                    &Case {
                        seed: (100 * thread + round) as u64,
                        ..case
                    },
                )
            })
        })
    })
}

fn an_operand_on_another_device_is_refused(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, sim| {
        let (here, there) = (Queue::new(&env.device())?, Queue::new(&sim.device(1)?)?);
        here.device().enable_peer_access(there.device())?;
        for (operand, name) in ["A", "B", "C"].into_iter().enumerate() {
            let mut batch = Case::new(3, [4; 3], Placement::Separate).upload::<f32, f32>(&here)?;
            let stray: &mut Buffer<f32> =
                &mut [&mut batch.a, &mut batch.b, &mut batch.c][operand][2];
            there.move_to(Space::Device, stray)?;
            let outcome = batch
                .multiply(&here)
                .map_err(|error| error.downcast::<cuda_copy::Error>().unwrap());
            invalid(outcome, &[&format!("a matrix of {name} is on device 1")]);
        }
        assert_eq!(sim.calls_to("cublasCreate_v2"), 0);
        Ok(())
    })
}

register! {
    both: [
        a_batch_past_65535_is_right_in_every_entry,
        k_of_zero_scales_c_and_beta_of_zero_ignores_nans,
        halves_are_summed_and_scaled_in_f32,
        eight_threads_multiply_on_eight_streams,
    ],
    alone: [a_stride_past_i32_is_right_and_such_a_dimension_is_refused],
    held: [a_batch_download_straight_after_a_gemm_gets_its_result],
    sim: [an_operand_on_another_device_is_refused],
}
