//! What a small call costs the host, in calls of the driver and in allocations, and how it waits.

use anyhow::Result;
use cuda_copy::sys::Library;
use cuda_copy::{Buffer, Queue, Space, Stream, bf16};
use cuda_copy_tests::heap::allocations;
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Sim};

use super::support::*;

/// The most calls and allocations that `step` makes once it is warm. Polls are left out, since their number is
/// the GPU's doing.
fn costs(sim: &Sim, mut step: impl FnMut() -> Result<()>) -> Result<[u64; 2]> {
    let count = || [sim.calls() - sim.calls_to("cuEventQuery"), allocations()];
    (0..8).try_for_each(|_| step())?;
    (0..8).try_fold([0; 2], |most, _| {
        let before = count();
        step()?;
        let after = count();
        Ok([0, 1].map(|it| most[it].max(after[it] - before[it])))
    })
}

fn warm_calls_make_few_driver_calls_and_allocate_nothing(env: &Env) -> Result<()> {
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let (mut src, mut dst, mut found) = (queue.zeros(64)?, queue.zeros(64)?, [0; 64]);
    let mut launch = || add(&queue, &mut dst, &src, 1).map(drop);
    assert_eq!(costs(sim, &mut launch)?, [8, 0]);
    let in_context = queue.device().with_context(|_| costs(sim, launch))?;
    assert_eq!(in_context, [5, 0]);
    let write = || Ok(queue.write(&mut src, &[1; 64])?.wait()?);
    assert_eq!(costs(sim, write)?, [10, 0]);
    assert_eq!(costs(sim, || Ok(queue.read(&mut found, &src)?))?, [10, 0]);
    let round_trip = || {
        queue.write(&mut src, &[2; 64])?;
        add(&queue, &mut dst, &src, 1)?;
        Ok(queue.read(&mut found, &dst)?)
    };
    assert_eq!(costs(sim, round_trip)?, [27, 0]);
    assert_eq!(found, [3; 64]);
    assert_eq!(costs(sim, || Ok(queue.alloc::<u8>(64).map(drop)?))?, [1, 2]);
    Ok(())
}

fn a_warm_product_allocates_nothing(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let (ones, mut c) = (queue.upload(&[1.0_f32; 64 * 64])?, queue.alloc::<f32>(64)?);
    let (x, weights) = (ones.slice(..64)?.matrix(1, 64)?, ones.matrix(64, 64)?);
    let product = || {
        queue.gemm(1.0, x, weights, 0.0, c.matrix_mut(1, 64)?)?;
        Ok(())
    };
    assert_eq!(costs(sim, product)?, [8, 0]);
    same(&queue.to_vec(&c)?, &[64.0; 64]);
    Ok(())
}

/// One that succeeds takes the driver over a microsecond.
fn a_round_trip_asks_about_one_event_and_waits_once(env: &Env) -> Result<()> {
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let (mut src, mut dst) = (queue.zeros(64)?, queue.zeros(64)?);
    let count = || ["cuEventQuery", "cuEventSynchronize"].map(|it| sim.calls_to(it));
    for turn in 0..8 {
        let before = count();
        queue.write(&mut src, &[turn; 64])?;
        add(&queue, &mut dst, &src, 1)?;
        sim.run_queued();
        same(&queue.to_vec(&dst)?, &[turn + 1; 64]);
        assert!(turn == 0 || count() == before.map(|it| it + 1), "{turn}");
    }
    Ok(())
}

/// That wait keeps a core busy, so a read may leave it only its own copy.
fn a_read_behind_long_work_stays_out_of_the_drivers_wait(env: &Env) -> Result<()> {
    let (own, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let theirs = Stream::new(&env.device())?;
    // SAFETY: `theirs` outlives the queue.
    let adopted = Queue::from_stream(&unsafe { Stream::from_raw(own.device(), theirs.as_raw()) }?);
    load_kernels(&own)?;
    for (queue, slow) in [(&own, "writer"), (&own, "neighbour"), (&adopted, "theirs")] {
        let [src, mut dst, mut other] = [(); 3].map(|()| queue.zeros::<u32>(64).unwrap());
        let mut found = Buffer::new(queue.stream(), Space::Pinned, 64)?;
        let mut hold = (slow == "writer").then(|| env.hold(queue.stream()));
        add(queue, &mut dst, &src, 1)?;
        sim.run_queued();
        hold.get_or_insert_with(|| env.hold(queue.stream()));
        if slow == "neighbour" {
            add(queue, &mut other, &src, 1)?;
        }
        let [polls, waits] = ["cuEventQuery", "cuEventSynchronize"].map(|it| sim.calls_to(it));
        let has_waited = || sim.calls_to("cuEventSynchronize") > waits;
        let (copied, has_waited) = std::thread::scope(|scope| {
            let reader = scope.spawn(|| queue.stream().copy_blocking(&mut found, &dst));
            until(|| has_waited() || sim.calls_to("cuEventQuery") > polls + 100);
            let has_waited = has_waited();
            drop(hold);
            (reader.join().unwrap(), has_waited)
        });
        assert!(!has_waited, "{slow}");
        copied?;
        same(found.view()?, &[1; 64]);
    }
    Ok(())
}

/// Returns the calls of cuBLASLt's heuristic and product, and of `cublasGemmEx`, for three equal layers.
fn three_layers(env: &Env) -> Result<[u64; 3]> {
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let ones = queue.upload(&[bf16::ONE; 64 * 64])?;
    for _ in 0..3 {
        let (ones, mut c): (_, Buffer<f32>) = (ones.matrix(64, 64)?, queue.alloc(64 * 64)?);
        queue.gemm(1.0, ones, ones, 0.0, c.matrix_mut(64, 64)?)?;
        same(&queue.to_vec(&c)?, &[64.0; 64 * 64]);
    }
    let names = [
        "cublasLtMatmulAlgoGetHeuristic",
        "cublasLtMatmul",
        "cublasGemmEx",
    ];
    Ok(names.map(|it| sim.calls_to(it)))
}

fn a_layer_of_16_bit_floats_has_its_algorithm_chosen_once(env: &Env) -> Result<()> {
    assert_eq!(three_layers(env.through_cublas())?, [1, 3, 0]);
    Ok(())
}

fn such_a_layer_does_without_cublaslt(env: &Env) -> Result<()> {
    env.expect_sim().uninstall(Library::CublasLt);
    assert_eq!(three_layers(env.through_cublas())?, [0, 0, 3]);
    Ok(())
}

fn such_a_layer_goes_to_cublas_if_cublaslt_refuses_it(env: &Env) -> Result<()> {
    const NOT_SUPPORTED: u32 = 15;
    (env.expect_sim()).inject(Failure::every("cublasLtMatmul").code(NOT_SUPPORTED));
    assert_eq!(three_layers(env.through_cublas())?, [1, 3, 3]);
    Ok(())
}

register! {
    sim: [
        warm_calls_make_few_driver_calls_and_allocate_nothing,
        a_warm_product_allocates_nothing,
        a_round_trip_asks_about_one_event_and_waits_once,
        a_read_behind_long_work_stays_out_of_the_drivers_wait,
        a_layer_of_16_bit_floats_has_its_algorithm_chosen_once,
        such_a_layer_does_without_cublaslt,
        such_a_layer_goes_to_cublas_if_cublaslt_refuses_it,
    ],
}
