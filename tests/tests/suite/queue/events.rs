//! The events of the `tracing` feature.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use cuda_copy::{Buffer, Queue, Space};
use cuda_copy_tests::{Env, register};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::support::*;

/// A line for each event.
struct Log(Arc<Mutex<String>>);

impl Subscriber for Log {
    fn event(&self, event: &Event<'_>) {
        let mut text = self.0.lock().unwrap();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(text, "{field}={value:?} ").unwrap()
        });
        text.push('\n');
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Asserts that one event of `body` has all of `phrases`.
#[track_caller]
fn emits<T>(phrases: &[&str], body: impl FnOnce() -> cuda_copy::Result<T>) -> T {
    let text = Arc::<Mutex<String>>::default();
    let value = tracing::subscriber::with_default(Log(text.clone()), body).unwrap();
    let text = text.lock().unwrap();
    assert!(
        text.lines()
            .any(|line| phrases.iter().all(|it| line.contains(it))),
        "{phrases:?} in:\n{text}"
    );
    value
}

fn routes_and_growth_are_told(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let a = emits(&["a pool grows", "space=device", "bytes=4096"], || {
        queue.zeros::<f32>(1024)
    });
    let mut c = emits(&["a pool grows", "space=pinned"], || {
        Buffer::<f32>::new(queue.stream(), Space::Pinned, 1024)
    });
    emits(&["driver's copies", "by_batch_call=true"], || {
        queue.copy(&mut c, &a)
    });
    emits(&["batch of copies", "by_kernel=8", "by_driver=0"], || {
        queue.copy_blocks(&mut c, &a, 1, (0..8).map(|it| (it, 2 * it)))
    });
    emits(
        &["batch of products", "Uniform(F32)", "cublas_calls=0"],
        || {
            queue.gemm_batched(
                1.0,
                a.matrices(4, 4)?,
                a.matrices(4, 4)?,
                0.0,
                c.matrices_mut(4, 4)?,
            )
        },
    );
    Ok(())
}

fn a_wait_between_streams_names_its_buffer(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut dst, mut src) = (queue.zeros::<u8>(256)?, queue.zeros::<u8>(256)?);
    let address = format!(
        "address={} ",
        queue.stream().operation().read(src.as_slice())?
    );
    let _hold = hold_buffer(env, &mut src)?;
    emits(&["wait between streams", "mode=Read", &address], || {
        queue.copy(&mut dst, &src)
    });
    Ok(())
}

fn back_pressure_is_told(env: &Env) -> Result<()> {
    let (queue, pool) = (
        miniature().open(&env.device())?,
        env.device().pool(Space::Pinned),
    );
    let mut dst = queue.alloc::<u8>(MIB)?;
    emits(&["staging cap", "cap=4096"], || {
        queue.write(&mut dst, &vec![0; MIB])
    });
    let churn = || (0..40).try_for_each(|_| queue.download(&dst).map(drop));
    pool.set_retire_budget(0);
    emits(&["retire budget", "space=pinned"], churn);
    pool.set_retire_budget(usize::MAX);
    queue.synchronize()?;
    pool.trim()?;
    pool.set_cap(Some(2 * MIB))?;
    emits(&["run out", "at_cap=true"], churn);
    Ok(())
}

register! {
    sim: [routes_and_growth_are_told, a_wait_between_streams_names_its_buffer, back_pressure_is_told],
}
