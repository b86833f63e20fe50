//! A user's drops, wakers and closures may call back into the library. Under one of its locks they
//! would hang, and on a thread of the driver's their calls would fail.

use std::pin::Pin;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use anyhow::Result;
use cuda_copy::{Buffer, FenceFuture, Space, Stream};
use cuda_copy_tests::{Env, register};

use super::support::*;

/// Takes each of the library's locks, and waits for `stream`.
fn use_the_library(stream: &Stream) -> Result<()> {
    for space in SPACES {
        holds_only(stream, &Buffer::<u32>::zeros(stream, space, 9)?, 0)?;
        stream.device().pool(space).usage()?;
    }
    Ok(stream.synchronize()?)
}

struct Owner {
    stream: Stream,
    report: Sender<Result<()>>,
    _memory: Buffer<u32>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.report.send(use_the_library(&self.stream));
    }
}

fn an_owners_drop_may_use_the_library(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let sweeps: [&dyn Fn() -> cuda_copy::Result<()>; 3] = [
        &|| stream.synchronize(),
        &|| Buffer::<u8>::new(&stream, Space::Pinned, 1).map(drop),
        &|| env.device().pool(Space::Device).trim(),
    ];
    for (sweep, busy) in sweeps
        .into_iter()
        .flat_map(|sweep| [(sweep, true), (sweep, false)])
    {
        let ((report, reports), memory) = (mpsc::channel(), filled(&stream, Space::Device, 0)?);
        let start = address(&stream, &memory)?;
        let owner = Owner {
            stream: stream.clone(),
            report,
            _memory: memory,
        };
        // SAFETY: the owner keeps the memory alive, and nothing else uses it.
        let mut adopted =
            unsafe { Buffer::<u32>::from_raw(&stream, Space::Device, start, WORDS, owner) }?;
        let hold = busy.then(|| env.hold(&stream));
        let fence = stream.fill(&mut adopted, 1)?;
        if !busy {
            fence.wait()?;
        }
        drop(adopted);
        drop(hold);
        fence.wait()?;
        // One allocation looks at only a few parts of the retire list.
        let report = (0..100).find_map(|_| {
            reports
                .try_recv()
                .ok()
                .or_else(|| sweep().err().map(|error| Err(error.into())))
        });
        report.expect("the owner is dropped")?;
    }
    Ok(())
}

/// Polls its own future when woken, as an inline executor does.
struct Task {
    future: Mutex<FenceFuture>,
    stream: Stream,
    report: Sender<Result<()>>,
}

impl Task {
    fn poll(self: &Arc<Self>) -> Poll<cuda_copy::Result<()>> {
        let waker = Waker::from(self.clone());
        Pin::new(&mut *self.future.lock().unwrap()).poll(&mut Context::from_waker(&waker))
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let act = || {
            anyhow::ensure!(
                matches!(self.poll(), Poll::Ready(Ok(()))),
                "woken too early"
            );
            use_the_library(&self.stream)?;
            let _another = Pin::new(&mut self.stream.fence()?.into_future())
                .poll(&mut Context::from_waker(Waker::noop()))?;
            Ok(())
        };
        let (outcome, report) = (act(), self.report.clone());
        drop(self);
        let _ = report.send(outcome);
    }
}

fn a_waker_may_use_the_library(env: &Env) -> Result<()> {
    let ([stream], (report, reports)) = (streams(env), mpsc::channel());
    let hold = env.hold(&stream);
    let future = Mutex::new(stream.fence()?.into_future());
    let task = Arc::new(Task {
        future,
        stream,
        report,
    });
    let waits = task.poll().is_pending();
    assert!(waits || !env.is_holding());
    drop(hold);
    if waits { reports.recv()? } else { Ok(()) }
}

fn a_closure_may_use_its_own_stream(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let (blas, buffer) = (
        cuda_copy::Queue::from_stream(&stream).blas().clone(),
        filled(&stream, Space::Device, 1)?,
    );
    let reading = || {
        let mut operation = stream.operation();
        operation.read(&buffer).map(|_| operation)
    };
    let inside = || {
        use_the_library(&stream)?;
        blas.warm_up()?;
        holds_only(&stream, &buffer, 1)
    };
    reading()?.submit(|_| inside())?;
    Ok(blas.submit(reading()?, |_, _| inside())?.wait()?)
}

register! {
    both: [a_closure_may_use_its_own_stream],
    held: [an_owners_drop_may_use_the_library, a_waker_may_use_the_library],
}
