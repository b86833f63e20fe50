//! Running part of a test on other threads, or under an executor. Panics reach the caller.

use std::panic::resume_unwind;
use std::sync::Barrier;
use std::thread::{self, ScopedJoinHandle};

use anyhow::Result;

/// Runs `body` on a new thread, which has no current context.
pub fn on_another_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| join(scope.spawn(body)))
}

/// Gives each input to a thread of its own. They all start at once.
pub fn in_parallel<T: Send>(
    inputs: impl IntoIterator<Item = T>,
    body: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let inputs: Vec<_> = inputs.into_iter().collect();
    let (start, body) = (&Barrier::new(inputs.len()), &body);
    thread::scope(|scope| {
        let spawn = |input| {
            scope.spawn(move || {
                start.wait();
                body(input)
            })
        };
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        threads.into_iter().try_for_each(join)
    })
}

/// Blocks this thread until `future` is done.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let runtime = runtime.expect("a runtime with no drivers starts");
    runtime.block_on(future.into_future())
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
