//! The panel kernel behind a queue: its scratch memory, its tables and its graphs.
//!
//! These tests do without cuBLAS, and their sums are far too long for the uniform kernel. So no estimate that is
//! close decides their routes.

use anyhow::Result;
use cuda_copy::{Queue, QueueOptions, Space};
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register, skip};

use super::products::{Case, Placement, check, of_shapes};
use super::support::*;

/// So few sums of this length are sliced.
pub const SLICED_SUM: usize = 1 << 16;

/// The machine without cuBLAS, if its card has the panel kernel.
pub fn with_panels(env: &Env) -> Result<&Env> {
    let env = env.without_cublas();
    match env.device().abilities().compute_capability {
        (8.., _) => Ok(env),
        _ => skip("needs compute capability 8"),
    }
}

fn sliced() -> Case {
    Case::new(1, [2, 1, SLICED_SUM], Placement::Even)
}

/// A sliced sum, a list of one shape, and many shapes. Both tables are too long for a launch's parameters.
fn cases() -> [Case; 3] {
    [
        sliced(),
        Case::new(70, [1, 1, 600], Placement::Scattered),
        of_shapes((0..30).map(|it| [1 + it % 3, 2, 200 + it])),
    ]
}

/// Asserts that the simulator has run these routes since it was last asked, and no others.
#[track_caller]
fn took(routes: Option<&Routes>, expected: &[Route]) {
    if let Some(routes) = routes {
        assert_eq!(routes.take(), expected);
    }
}

const OF_CASES: [Route; 4] = [
    Route::EvenPanels,
    Route::ListedPanels,
    Route::MixedPanels,
    Route::Slices,
];

fn with_no_room_for_scratch_a_sum_is_not_sliced(env: &Env) -> Result<()> {
    let (device, routes) = (with_panels(env)?.device(), Routes::of(env));
    let (queue, pool) = (Queue::new(&device)?, device.pool(Space::Device));
    let many_shapes = of_shapes([[1, 1, SLICED_SUM], [1, 1, SLICED_SUM - 5]]);
    for (case, route) in [
        (sliced(), Route::EvenPanels),
        (many_shapes, Route::MixedPanels),
    ] {
        let mut batch = case.upload::<f32, f32>(&queue)?;
        queue.synchronize()?;
        pool.trim()?;
        pool.set_cap(Some(pool.usage()?.live))?;
        batch.multiply(&queue)?;
        pool.set_cap(None)?;
        batch.verify(&queue)?;
        took(routes.as_ref(), &[route]);
        // The shortage is not remembered.
        check::<f32, f32>(&queue, &case)?;
        took(routes.as_ref(), &[route, Route::Slices]);
    }
    Ok(())
}

/// Later batches and another queue would take the scratch and the tables, if those were let go.
fn no_launch_waits_once_warm_or_lets_go_of_its_memory(env: &Env) -> Result<()> {
    let (env, routes) = (with_panels(env)?, Routes::of(env));
    let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
    let upload = |(seed, case)| Case { seed, ..case }.upload::<f32, f32>(&other);
    let batches = (0..).zip([cases(), cases(), cases()].concat()).map(upload);
    let mut batches = batches.collect::<Result<Vec<_>>>()?;
    other.synchronize()?;

    let (held, free) = batches.split_at_mut(6);
    let hold = env.hold(queue.stream());
    for batch in held {
        pending(env, &batch.multiply(&queue)?);
        drop((std::mem::take(&mut batch.a), std::mem::take(&mut batch.b)));
        for words in [32, 64, 256, 4000] {
            other.upload(&vec![u64::MAX; words])?;
        }
    }
    for batch in free {
        batch.multiply(&other)?.wait()?;
    }
    drop(hold);
    batches.iter().try_for_each(|batch| batch.verify(&other))?;
    took(routes.as_ref(), &OF_CASES);
    Ok(())
}

/// The second product reuses a block whose own allocation has long passed.
fn scratch_is_not_given_back_while_slices_use_it(env: &Env) -> Result<()> {
    let (device, routes) = (with_panels(env)?.device(), Routes::of(env));
    let queue = Queue::new(&device)?;
    for seed in 0..2 {
        let mut batch = Case { seed, ..sliced() }.upload::<f32, f32>(&queue)?;
        batch.multiply(&queue)?;
        if seed == 1 {
            device.pool(Space::Device).trim()?;
        }
        batch.verify(&queue)?;
        queue.synchronize()?;
    }
    took(routes.as_ref(), &[Route::EvenPanels, Route::Slices]);
    Ok(())
}

/// The graphs of a queue share their temporaries, and the scratch is one.
fn sliced_and_listed_products_are_replayed(env: &Env) -> Result<()> {
    let (device, routes) = (with_panels(env)?.device(), Routes::of(env));
    let queues = [Queue::new(&device)?, Queue::new(&device)?];
    let mut captured = Vec::new();
    for (seed, case) in (0..).zip(cases().into_iter().chain([sliced()])) {
        let case = Case {
            seed,
            beta: 0.0,
            ..case
        };
        let mut batch = case.upload::<f32, f32>(&queues[0])?;
        let (graph, _) = queues[0].capture(|q| batch.multiply(q))?;
        drop((std::mem::take(&mut batch.a), std::mem::take(&mut batch.b)));
        queues[0].upload(&[u64::MAX; 256])?;
        captured.push((graph, batch));
    }
    queues[0].synchronize()?;
    took(routes.as_ref(), &[]);
    for round in 0..2 {
        for (at, (graph, _)) in captured.iter().enumerate() {
            queues[(round + at) % 2].replay(graph)?;
        }
    }
    for (_, batch) in &captured {
        batch.verify(&queues[1])?;
    }
    took(routes.as_ref(), &OF_CASES);
    Ok(())
}

/// Each sum has one term that is not zero, which TF32 would round to 1.
fn our_kernels_sum_f32_in_full_with_tf32_on(env: &Env) -> Result<()> {
    const VALUE: f32 = 1.0 + 1.0 / (1 << 20) as f32;
    let device = with_panels(env)?.device();
    let queue = QueueOptions::new().tf32(true).open(&device)?;
    for [m, n, k] in [[16; 3], [128; 3], [4096, 8, 8], [8, 4, SLICED_SUM]] {
        let mut picks = vec![0.0_f32; k * n];
        (0..n).for_each(|column| picks[(k - 1 - column) * n + column] = 1.0);
        let (mut a, b) = (queue.alloc::<f32>(m * k)?, queue.upload(&picks)?);
        queue.fill(&mut a, VALUE)?;
        let mut c = queue.alloc::<f32>(m * n)?;
        queue.gemm(
            1.0,
            a.matrix(m, k)?,
            b.matrix(k, n)?,
            0.0,
            c.matrix_mut(m, n)?,
        )?;
        same(&queue.to_vec(&c)?, &vec![VALUE; m * n]);
    }
    Ok(())
}

/// The bytes of pinned memory that the products of `case` read.
fn pinned_reads(env: &Env, case: &Case) -> Result<u64> {
    let queue = Queue::new(&env.device())?;
    let reads = || env.expect_sim().usage().pinned_bytes_by_kernels();
    let mut batch = case.upload::<f32, f32>(&queue)?;
    queue.synchronize()?;
    let before = reads();
    batch.multiply(&queue)?.wait()?;
    let found = reads() - before;
    batch.verify(&queue).map(|()| found)
}

fn a_table_that_many_blocks_read_is_on_the_device(env: &Env) -> Result<()> {
    let (env, routes) = (with_panels(env)?, Routes::of(env));
    let [_, listed, _] = cases();
    assert!(pinned_reads(env, &listed)? > 0);
    took(routes.as_ref(), &[Route::ListedPanels]);
    // Each product has as many blocks as the tallest needs, and each of those reads the table.
    let tall = of_shapes([[200_000, 1, 1]].into_iter().chain([[1, 1, 2]; 100]));
    assert_eq!(pinned_reads(env, &tall)?, 0);
    took(routes.as_ref(), &[Route::MixedPanels]);
    Ok(())
}

fn cublas_reads_every_table_from_the_device(env: &Env) -> Result<()> {
    let [_, listed, mixed] = cases();
    for case in [Case::new(3, [8; 3], Placement::Scattered), listed, mixed] {
        assert_eq!(pinned_reads(env.through_cublas(), &case)?, 0);
    }
    let calls = ["cublasGemmBatchedEx", "cublasGemmGroupedBatchedEx"];
    assert_eq!(calls.map(|it| env.expect_sim().calls_to(it)), [2, 1]);
    Ok(())
}

register! {
    held: [no_launch_waits_once_warm_or_lets_go_of_its_memory],
    both: [
        with_no_room_for_scratch_a_sum_is_not_sliced,
        scratch_is_not_given_back_while_slices_use_it,
        sliced_and_listed_products_are_replayed,
        our_kernels_sum_f32_in_full_with_tf32_on,
    ],
    sim: [
        a_table_that_many_blocks_read_is_on_the_device,
        cublas_reads_every_table_from_the_device,
    ],
}
