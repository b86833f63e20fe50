//! Chains of adopted buffers, each of which is held by the owner of the next.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::Result;
use cuda_copy::dlpack::{Abi, Managed};
use cuda_copy::{Buffer, Dtype, Error, Space, Stream};
use cuda_copy_tests::{Env, register};

use super::support::*;

/// Exports the buffer and adopts it again, so many times.
fn round_trips(stream: &Stream, buffer: Buffer<u32>, times: usize) -> Result<Buffer<u32>, Error> {
    (0..times).try_fold(buffer, |buffer, _| {
        let shape = [buffer.len()];
        // SAFETY: the only consumer is the adoption, on the same stream, which the loan keeps alive.
        let loan = unsafe { stream.lend(buffer) }?;
        let managed = Managed::export(loan, Dtype::U32, &shape, None, Abi::Versioned)?;
        // SAFETY: the loan has ordered earlier work before this point, and nothing else has the memory.
        Ok(unsafe { managed.adopt(stream) }?.into_buffer()?)
    })
}

/// Adopts the buffer's memory, with an owner that holds the buffer and then `extra`.
fn wrap(stream: &Stream, buffer: Buffer<u32>, extra: impl Send + 'static) -> Result<Buffer<u32>> {
    let (at, len) = (address(stream, &buffer)?, buffer.len());
    // SAFETY: the owner keeps the memory and never uses it, and all earlier work is on this stream.
    let adopted = unsafe { Buffer::from_raw(stream, Space::Device, at, len, (buffer, extra)) };
    Ok(adopted.map_err(Error::from)?)
}

fn a_tensor_that_made_100_000_round_trips_is_freed(env: &Env) -> Result<()> {
    const TRIPS: usize = 100_000;
    let [stream] = streams(env);
    let memory = Arc::new(filled(&stream, Space::Device, 7)?);
    let at = address(&stream, &*memory)?;
    // SAFETY: the owner keeps the memory, whose work has finished, and nothing else uses it.
    let first = unsafe { Buffer::from_raw(&stream, Space::Device, at, WORDS, memory.clone()) };
    let last = round_trips(&stream, first.map_err(Error::from)?, TRIPS)?;
    holds_only(&stream, &last, 7)?;
    drop(last);
    // Each link records the end of its loan, and the next may have to wait for that.
    for _ in (0..=TRIPS).take_while(|_| Arc::strong_count(&memory) > 1) {
        stream.synchronize()?;
    }
    assert_eq!(Arc::strong_count(&memory), 1);
    Ok(())
}

fn a_long_chain_of_owners_is_dropped_at_once_even_if_one_panics(env: &Env) -> Result<()> {
    struct Panics(bool);
    impl Drop for Panics {
        fn drop(&mut self) {
            assert!(!self.0, "this owner panics");
        }
    }

    let ([stream], owners) = (streams(env), Arc::new(()));
    for panicking in [Some(2), Some(2500), Some(4998), None] {
        let first = filled(&stream, Space::Device, 0)?;
        let chain = (0..5000).try_fold(first, |buffer, link| {
            let extra = (owners.clone(), Panics(panicking == Some(link)));
            wrap(&stream, buffer, extra)
        })?;
        stream.synchronize()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| drop(chain)));
        assert_eq!(outcome.is_err(), panicking.is_some());
        assert_eq!(Arc::strong_count(&owners), 1);
    }
    Ok(())
}

register! {
    both: [a_long_chain_of_owners_is_dropped_at_once_even_if_one_panics],
    long: [a_tensor_that_made_100_000_round_trips_is_freed],
}
