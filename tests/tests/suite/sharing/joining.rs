//! Our calls in another library's graph.

use anyhow::Result;
use cuda_copy::{ErrorKind, Queue, Recorded, Space};
use cuda_copy_tests::{Env, register};

use super::Library;
use crate::stream::support::*;

fn join<R>(queue: &Queue, record: impl FnOnce(&Queue) -> Result<R>) -> Result<(Recorded, R)> {
    // SAFETY: the tests keep the result, and wait for each replay before they use what it names.
    unsafe { queue.join_capture(record) }
}

fn their_graph_replays_our_calls_on_their_memory(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        const SIDE: usize = 512;
        let (ours, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
        let (queue, input, output) = (
            Queue::from_stream(&theirs.stream),
            theirs.alloc()?,
            theirs.alloc()?,
        );
        let (mut weights, between) = (ours.alloc::<f32>(SIDE * 2)?, theirs.alloc()?);
        queue.blas().warm_up()?;
        // This is still to run when the capture ends.
        ours.fill(&mut weights, 2.0)?;
        let (graph, (recorded, ())) = theirs.capture(|| {
            assert!(theirs.stream.is_captured_by_another()?);
            theirs.copy(between, input)?;
            join(&queue, |q| {
                q.stream().borrowing(|lender| {
                    // SAFETY: both are their words, which they use in the order of their stream.
                    let (src, dst) = unsafe {
                        (
                            lender.slice::<f32>(Space::Device, between, WORDS)?,
                            lender.slice_mut::<f32>(Space::Device, output, SIDE * 2)?,
                        )
                    };
                    refused(
                        ours.to_vec(src),
                        ErrorKind::Capturing,
                        &["borrowed inside a capture"],
                    );
                    refused(q.to_vec(src), ErrorKind::Capturing, &[]);
                    let mut sums = q.upload(&[1.0_f32; SIDE * 2])?;
                    let (a, b) = (src.matrix(SIDE, SIDE)?, weights.matrix(SIDE, 2)?);
                    q.gemm(1.0, a, b, 1.0, sums.matrix_mut(SIDE, 2)?)?;
                    q.copy(dst, &sums)?;
                    Ok(())
                })
            })
        })?;
        drop(weights);
        let _newcomer = ours.zeros::<f32>(SIDE * 2)?;
        for value in [1.0_f32, 3.0] {
            theirs.fill(input, value.to_bits())?;
            graph.launch()?;
            let expected = (2.0 * value * SIDE as f32 + 1.0).to_bits();
            assert!(theirs.read(output)?[..SIDE * 2] == [expected; SIDE * 2]);
        }
        drop((graph, recorded));
        [input, between, output]
            .into_iter()
            .try_for_each(|it| theirs.recycle(it))
    })
}

fn a_joined_captures_outputs_start_as_zeros_and_share_nothing(env: &Env) -> Result<()> {
    let (ours, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    let queue = Queue::from_stream(&theirs.stream);
    ours.warm_up()?;
    drop([queue.upload(&[9_u32; 64])?, ours.upload(&[9_u32; 64])?]);
    let capture = |value: u32| theirs.capture(|| join(&queue, |q| Ok(q.upload(&[value; 64])?)));
    let both = [capture(1)?, capture(2)?];
    for (graph, (_, output)) in &both {
        assert_eq!(ours.to_vec(output)?, [0; 64]);
        graph.launch()?;
        theirs.synchronize()?;
    }
    for ((_, (_, output)), value) in both.iter().zip(1..) {
        assert_eq!(ours.to_vec(output)?, [value; 64]);
    }
    Ok(())
}

fn an_address_from_a_joined_capture_stays_good(env: &Env) -> Result<()> {
    let (ours, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    let (queue, mut slot) = (Queue::from_stream(&theirs.stream), None);
    ours.warm_up()?;
    let (place, ours) = (&mut slot, &ours);
    let (_graph, (_recorded, (output, operation, early))) = theirs.capture(|| {
        join(&queue, move |q| {
            let (output, mut operation) = (
                &*place.insert(q.zeros::<u32>(4)?),
                ours.stream().operation(),
            );
            let early = operation.read(output)?;
            Ok((output, operation, early))
        })
    })?;
    assert_eq!(ours.stream().operation().read(output)?, early);
    operation.submit(|_| anyhow::Ok(()))?.wait()?;
    Ok(())
}

fn only_an_open_capture_of_theirs_can_be_joined(env: &Env) -> Result<()> {
    let (ours, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    let queue = Queue::from_stream(&theirs.stream);
    let refusal = |queue| {
        join(queue, |_| -> Result<()> { panic!("the closure ran") })
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&queue).contains("no library is capturing"));
    theirs.capture(|| {
        let (_recorded, stray) = join(&queue, |q| {
            assert!(refusal(&queue).contains("inside another"));
            Ok(q.clone())
        })?;
        refused(
            stray.fill(&mut ours.alloc(1)?, 0_u8),
            ErrorKind::Capturing,
            &["until its closure returns"],
        );
        Ok(())
    })?;
    Ok(())
}

register! {
    both: [
        their_graph_replays_our_calls_on_their_memory,
        a_joined_captures_outputs_start_as_zeros_and_share_nothing,
        an_address_from_a_joined_capture_stays_good,
        only_an_open_capture_of_theirs_can_be_joined,
    ],
}
