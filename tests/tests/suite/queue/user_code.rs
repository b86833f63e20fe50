//! Users' iterators, closures and wakers may use the queue, and may lie.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use anyhow::Result;
use cuda_copy::{FenceFuture, Queue};
use cuda_copy_tests::{Env, register};

use super::products::{Case, Placement, check};
use super::support::*;

/// Takes every lock that a call could be holding: those of staging, the pools, cuBLAS and the stream.
fn use_queue(queue: &Queue) -> Result<()> {
    let values = noise::<u8>(1, 600);
    same(&queue.to_vec(&queue.upload(&values)?)?, &values);
    check::<f32, f32>(queue, &Case::new(3, [2; 3], Placement::Scattered))?;
    Ok(queue.synchronize()?)
}

/// An iterator that uses the queue at each step, and claims a length that it does not have.
struct Unruly<'a, I> {
    items: I,
    queue: &'a Queue,
    claim: usize,
}

impl<I: Iterator> Iterator for Unruly<'_, I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        use_queue(self.queue).unwrap();
        self.items.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.claim, Some(self.claim))
    }
}

fn iterators_may_use_the_queue_and_lie_about_their_length(env: &Env) -> Result<()> {
    let queue = &miniature().open(&env.device())?;
    let values: Vec<f32> = (1..=5).map(|x| x as f32).collect();
    let reversed: Vec<f32> = values.iter().rev().copied().collect();
    let (src, pairs) = (queue.upload(&values)?, || (0..5).rev().zip(0..5));
    for claim in [0, 2, 1000] {
        macro_rules! unruly {
            ($items:expr) => {
                Unruly {
                    items: $items,
                    queue,
                    claim,
                }
            };
        }
        let parts = || src.as_slice().chunks(1).unwrap();
        let mut dst = [(); 4].map(|()| queue.zeros::<f32>(5).unwrap());
        queue.write_many(&mut dst[0], unruly!((0..5).rev().zip(values.chunks(1))))?;
        queue.copy_many(unruly!(dst[1].as_slice_mut().chunks(1)?.rev().zip(parts())))?;
        queue.copy_blocks(&mut dst[2], &src, 1, unruly!(pairs()))?;
        queue.copy(&mut dst[3], &src)?;
        queue.copy_blocks_within(&mut dst[3], 1, unruly!(pairs()))?;
        same(
            &queue.download_many(unruly!(dst.iter()))?.wait()?,
            &reversed.repeat(4),
        );
        let uploaded = queue.upload_many(unruly!(values.chunks(1)))?;
        same(&queue.download_many(&uploaded)?.wait()?, &values);
        assert_eq!(queue.pointer_array(unruly!(parts()))?.len(), 5);

        let (a, b) = (
            unruly!(src.matrices(1, 1)?.rev()),
            unruly!(src.matrices(1, 1)?),
        );
        queue.gemm_batched(1.0, a, b, 0.0, unruly!(dst[0].matrices_mut(1, 1)?))?;
        same(&queue.to_vec(&dst[0])?, &[5.0, 8.0, 9.0, 8.0, 5.0]);
        let (a, c) = (
            unruly!(src.matrices(1, 1)?.take(2)),
            dst[0].matrices_mut(1, 1)?,
        );
        invalid(
            queue.gemm_batched(1.0, a, src.matrices(1, 1)?, 0.0, c),
            &["A has 2 matrices"],
        );
    }
    Ok(())
}

fn a_source_that_changes_its_answer_is_asked_once(env: &Env) -> Result<()> {
    /// Four elements at first, and then far more.
    struct Fickle(Cell<usize>);

    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &[9; 4096][..self.0.replace(4096)]
        }
    }

    let queue = Queue::new(&env.device())?;
    let mut buffer = queue.zeros::<u8>(4096)?;
    queue.write_many(buffer.slice_mut(..4)?, [(0, &Fickle(Cell::new(4)))])?;
    same(
        &queue.to_vec(buffer.slice(..8)?)?,
        &[9, 9, 9, 9, 0, 0, 0, 0],
    );
    same(
        &queue.to_vec(&queue.upload_many([&Fickle(Cell::new(4))])?[0])?,
        &[9; 4],
    );
    Ok(())
}

fn fills_and_edits_may_use_the_queue(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    let values = noise::<u8>(1, 3000);
    for space in SPACES {
        let (src, mut dst) = (queue.upload(&values)?, place(&queue, space, &[0; 3000])?);
        queue.write_with(&mut dst, |offset, chunk| {
            use_queue(&queue)?;
            anyhow::Ok(queue.read(chunk, src.slice(offset..offset + chunk.len())?)?)
        })?;
        queue.edit(&mut dst, |_| use_queue(&queue))??;
        same(&queue.to_vec(&dst)?, &values);
    }
    Ok(())
}

fn a_waker_may_use_the_queue_and_poll_its_own_future(env: &Env) -> Result<()> {
    struct Inline {
        queue: Queue,
        future: Mutex<FenceFuture>,
        done: mpsc::Sender<Result<bool>>,
    }

    impl Wake for Inline {
        fn wake(self: Arc<Self>) {
            let context = &mut Context::from_waker(Waker::noop());
            let ready = Pin::new(&mut *self.future.lock().unwrap())
                .poll(context)
                .is_ready();
            let (outcome, done) = (use_queue(&self.queue).map(|()| ready), self.done.clone());
            // The test may end as soon as it hears, and the queue must be gone by then.
            drop(self);
            _ = done.send(outcome);
        }
    }

    let (queue, (done, outcome)) = (Queue::new(&env.device())?, mpsc::channel());
    let hold = env.hold(queue.stream());
    let future = Mutex::new(queue.fence()?.into_future());
    let inline = Arc::new(Inline {
        queue,
        future,
        done,
    });
    let waker = Waker::from(inline.clone());
    let first =
        Pin::new(&mut *inline.future.lock().unwrap()).poll(&mut Context::from_waker(&waker));
    assert!(first.is_pending());
    drop((inline, waker, hold));
    assert!(outcome.recv()??);
    Ok(())
}

register! {
    both: [
        iterators_may_use_the_queue_and_lie_about_their_length,
        a_source_that_changes_its_answer_is_asked_once,
        fills_and_edits_may_use_the_queue,
    ],
    sim: [a_waker_may_use_the_queue_and_poll_its_own_future],
}
