//! Calls with indices among other work: fences, scratch memory and graphs.

use anyhow::Result;
use cuda_copy::{ErrorKind, Queue, Space};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::case::{Case, Uploaded};
use super::draw;
use crate::queue::support::*;

/// One of each call, with its indices prepared in one launch, in several or not at all. Only they depend on the seed.
fn cases(seed: u64) -> [Case; 5] {
    let rng = &mut Rng::with_seed(seed);
    let mut indices = |len| Vec::from_iter((0..len).map(|_| rng.u32(..7)));
    let [few, many] = [40, 5000].map(|terms| [indices(terms), indices(terms)]);
    [
        Case::routed([20, 9, 8], 6, few[0].clone()),
        Case::routed([2500, 1, 2], 6, many[0].clone()),
        Case::indexed([5, 5, 5], 6, few.clone(), None),
        Case::indexed([5, 5, 5], 6, few, Some(draw::ends(rng, 9, 40))),
        Case::indexed([1, 1, 2], 6, many, Some(draw::ends(rng, 4100, 5000))),
    ]
}

fn upload(queue: &Queue, case: &Case) -> Result<Uploaded<f32, f32>> {
    case.upload(queue)
}

/// Another queue's write of a list comes before the call that reads it, and after the call before.
fn a_call_does_not_wait_and_takes_its_turn_on_each_list(env: &Env) -> Result<()> {
    let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
    for (first, second) in cases(0).into_iter().zip(cases(1)) {
        let mut uploaded = upload(&queue, &first)?;
        queue.synchronize()?;
        let hold = env.hold(other.stream());
        uploaded.reindex(&other, second.indices)?;
        pending(env, &uploaded.multiply(&queue)?);
        drop(hold);
        uploaded.verify(&queue)?;

        let hold = env.hold(queue.stream());
        pending(env, &uploaded.multiply(&queue)?);
        for list in &mut uploaded.lists {
            pending(env, &other.fill(list, 0)?);
        }
        drop(hold);
        uploaded.verify(&other)?;
    }
    Ok(())
}

fn operands_and_scratch_outlive_a_held_call(env: &Env) -> Result<()> {
    let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
    for case in cases(2) {
        let mut uploaded = upload(&other, &case)?;
        other.synchronize()?;
        let hold = env.hold(queue.stream());
        uploaded.multiply(&queue)?;
        uploaded.lists.clear();
        uploaded.inputs = [other.alloc(0)?, other.alloc(0)?];
        let litter = (0..18).map(|size| other.upload(&vec![0xff_u8; 1 << size]));
        let litter = litter.collect::<Result<Vec<_>, _>>()?;
        drop((hold, litter));
        uploaded.verify(&other)?;
    }
    Ok(())
}

fn a_replay_follows_the_indices_that_it_finds(env: &Env) -> Result<()> {
    let (queue, other) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    for (index, case) in cases(0).into_iter().enumerate() {
        let mut uploaded = upload(&queue, &Case { beta: 1.0, ..case })?;
        let (graph, _) = queue.capture(|q| uploaded.multiply(q))?;
        for seed in 1..4 {
            uploaded.reindex(&other, cases(seed)[index].indices.clone())?;
            queue.replay(&graph)?;
            uploaded.verify(&other)?;
        }
    }
    Ok(())
}

fn a_recorded_call_cannot_read_indices_or_results_that_none_has_written(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (one, ids) = (queue.upload(&[1.0_f32])?, queue.zeros::<u32>(1)?);
    let one = one.matrix(1, 1)?;
    queue.capture(|q| {
        let (blank, mut y) = (q.alloc::<u32>(1)?, q.alloc::<f32>(1)?);
        for (ids, beta) in [(&blank, 0.0), (&ids, 1.0)] {
            let routed = q.gemm_routed(1.0, one, one, ids, beta, y.matrix_mut(1, 1)?);
            invalid(routed, &["outside"]);
            let indexed = q.gemm_indexed(1.0, one, ids, one, ids, None, beta, y.matrix_mut(1, 1)?);
            invalid(indexed, &["outside"]);
        }
        anyhow::Ok(())
    })?;
    Ok(())
}

fn indices_may_be_in_host_memory(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for (case, space) in cases(3)
        .iter()
        .zip([Space::Pinned, Space::Managed].into_iter().cycle())
    {
        let mut uploaded = upload(&queue, case)?;
        for list in &mut uploaded.lists {
            queue.move_to(space, list)?;
        }
        uploaded.multiply(&queue)?;
        uploaded.verify(&queue)?;
    }
    Ok(())
}

fn with_no_room_for_scratch_nothing_is_enqueued(env: &Env) -> Result<()> {
    let device = env.device();
    let (queue, pool) = (Queue::new(&device)?, device.pool(Space::Device));
    let [_, routed, .., indexed] = cases(4);
    for case in [routed, indexed] {
        let mut uploaded = upload(&queue, &Case { beta: 1.0, ..case })?;
        queue.synchronize()?;
        pool.trim()?;
        pool.set_cap(Some(pool.usage()?.live))?;
        let outcome = uploaded
            .multiply(&queue)
            .map_err(|it| it.downcast::<cuda_copy::Error>().unwrap());
        pool.set_cap(None)?;
        refused(outcome, ErrorKind::OutOfMemory, &[]);
        uploaded.multiply(&queue)?;
        uploaded.verify(&queue)?;
    }
    Ok(())
}

register! {
    held: [
        a_call_does_not_wait_and_takes_its_turn_on_each_list,
        operands_and_scratch_outlive_a_held_call,
    ],
    both: [
        a_replay_follows_the_indices_that_it_finds,
        a_recorded_call_cannot_read_indices_or_results_that_none_has_written,
        indices_may_be_in_host_memory,
    ],
    alone: [with_no_room_for_scratch_nothing_is_enqueued],
}
