//! Replays and the calls of other threads take turns, a whole call at a time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Error, Graph, Queue, Space};
use cuda_copy_tests::{Env, register};

use super::support::*;

/// Eight chunks of a miniature queue.
const LEN: usize = 2000;

/// Gives another thread every chance to make `condition` true, which it may be unable to.
fn give_a_chance(condition: impl Fn() -> bool) {
    for _ in (0..25).take_while(|_| !condition()) {
        thread::sleep(Duration::from_micros(200));
    }
}

/// Runs `call`, which gets a function to call between its chunks. There, another thread tries to replay.
fn with_a_replay_inside(
    graph: &Graph,
    call: impl FnOnce(&(dyn Fn() + Sync)) -> Result<()>,
) -> Result<()> {
    let (may_start, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    let queue = Queue::new(graph.device())?;
    thread::scope(|scope| {
        let replayer = scope.spawn(|| {
            until(|| may_start.load(SeqCst));
            queue.replay(graph).map(|_| is_done.store(true, SeqCst))
        });
        let outcome = call(&|| {
            may_start.store(true, SeqCst);
            give_a_chance(|| is_done.load(SeqCst));
        });
        may_start.store(true, SeqCst);
        outcome.and(Ok(replayer.join().unwrap()?))
    })
}

fn a_replay_sees_all_of_a_write_or_none(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    let mut weights = queue.zeros::<u32>(LEN)?;
    let (graph, seen) = queue.capture(|q| q.copy_to(Space::Device, &weights))?;
    with_a_replay_inside(&graph, |between| {
        queue.write_with(&mut weights, |at, chunk| {
            if at >= LEN / 2 {
                between();
            }
            chunk.fill(1);
            anyhow::Ok(())
        })?;
        Ok(())
    })?;
    same(&queue.to_vec(&seen)?, &[1; LEN]);
    Ok(())
}

fn a_read_and_an_edit_see_the_state_of_one_step(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    let mut state = queue.zeros::<u32>(LEN)?;
    let (graph, _) = queue.capture(|q| bump(q, &mut state, 1))?;
    with_a_replay_inside(&graph, |between| {
        queue.read_with(&state, |_, chunk| {
            between();
            ensure!(chunk.iter().all(|&it| it == 0), "two steps in one read");
            Ok(())
        })
    })?;
    with_a_replay_inside(&graph, |between| {
        Ok(queue.edit(&mut state, |values| {
            between();
            values.iter_mut().for_each(|it| *it *= 10);
        })?)
    })?;
    same(&queue.to_vec(&state)?, &[11; LEN]);
    Ok(())
}

/// Each reader stays until a later one has begun, so the buffer is free only if newcomers give way.
fn readers_that_overlap_do_not_keep_a_replay_out(env: &Env) -> Result<()> {
    const READERS: usize = 8;
    const MOST_READS: usize = 5000;
    let queue = Queue::new(&env.device())?;
    let mut state = queue.zeros::<u32>(1)?;
    let (graph, _) = queue.capture(|q| bump(q, &mut state, 1))?;
    let (begun, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    in_parallel(0..=READERS, |id| {
        if id == READERS {
            until(|| begun.load(SeqCst) > 2 * READERS);
            return Ok(queue.replay(&graph).map(|_| is_done.store(true, SeqCst))?);
        }
        while !is_done.load(SeqCst) {
            ensure!(begun.load(SeqCst) < MOST_READS, "the replay got no turn");
            let mut operation = queue.stream().operation();
            operation.read(&state)?;
            operation.submit(|_| {
                let mine = begun.fetch_add(1, SeqCst);
                give_a_chance(|| begun.load(SeqCst) > mine + 1);
                queue.to_vec(&state).map(drop)
            })?;
        }
        Ok(())
    })?;
    assert_eq!(queue.to_vec(&state)?, [1]);
    Ok(())
}

fn a_closure_may_wait_for_a_call_that_a_waiting_replay_conflicts_with(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut first, mut second) = (queue.zeros::<u32>(1)?, queue.zeros::<u32>(1)?);
    let (graph, _) = queue.capture(|q| bump(q, &mut first, 1).and(bump(q, &mut second, 1)))?;
    with_a_replay_inside(&graph, |between| {
        queue.edit(&mut first, |values| {
            between();
            values[0] = 10 + on_another_thread(|| queue.to_vec(&second))?[0];
            Ok(())
        })?
    })?;
    assert_eq!(queue.to_vec(&first)?, [11]);
    Ok(())
}

fn counter(queue: &Queue) -> Result<(Graph, Buffer<u32>)> {
    let mut data = queue.zeros::<u32>(LEN)?;
    Ok((queue.capture(|q| bump(q, &mut data, 1))?.0, data))
}

fn a_closure_cannot_replay_what_waits_for_its_own_call(env: &Env) -> Result<()> {
    const WOULD_WAIT: &[&str] = &["would wait for a call"];
    // With the second, the closures run on workers too.
    for (options, len) in [
        (miniature(), LEN),
        (miniature().chunk_size(4 * MIB).staging_cap(16 * MIB), MIB),
    ] {
        let queue = options.open(&env.device())?;
        let (mut data, (apart, count)) = (queue.zeros::<u32>(len)?, counter(&queue)?);
        let (graph, _) = queue.capture(|q| q.fill(&mut data, 1))?;
        let replays = AtomicUsize::new(0);
        let try_both = || {
            invalid(queue.replay(&graph), WOULD_WAIT);
            replays.fetch_add(1, SeqCst);
            give_a_chance(|| replays.load(SeqCst) > 1);
            queue.replay(&apart).map(drop)
        };
        queue.write_with(&mut data, |_, chunk| try_both().map(|()| chunk.fill(2)))?;
        queue.edit(&mut data, |_| try_both())??;
        same(&queue.to_vec(&data)?, &vec![2; len]);
        same(&queue.to_vec(&count)?, &[replays.into_inner() as u32; LEN]);
    }
    Ok(())
}

fn two_closures_that_replay_over_each_others_buffers_both_return(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let [(first, a), (second, b)] = [counter(&queue)?, counter(&queue)?];
    let (both_inside, outcomes) = (Barrier::new(2), Mutex::new(Vec::<Result<_, Error>>::new()));
    in_parallel([(a, second), (b, first)], |(mut own, theirs)| {
        Ok(queue.edit(&mut own, |_| {
            both_inside.wait();
            let outcome = queue.replay(&theirs);
            both_inside.wait();
            outcomes.lock().unwrap().push(outcome);
        })?)
    })?;
    for outcome in outcomes.into_inner()? {
        invalid(outcome, &["would wait for a call"]);
    }
    Ok(())
}

register! {
    both: [
        a_replay_sees_all_of_a_write_or_none,
        a_read_and_an_edit_see_the_state_of_one_step,
        readers_that_overlap_do_not_keep_a_replay_out,
        a_closure_may_wait_for_a_call_that_a_waiting_replay_conflicts_with,
        a_closure_cannot_replay_what_waits_for_its_own_call,
        two_closures_that_replay_over_each_others_buffers_both_return,
    ],
}
