//! Our work on another library's memory, which that reuses at once.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, bail};
use cuda_copy::raw::check;
use cuda_copy::sys::cublas::cublasStatus_t;
use cuda_copy::sys::driver::CUresult;
use cuda_copy::{ErrorKind, Lender, Queue, SliceMut, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;

use super::{Library, warm_queue};
use crate::stream::support::*;

fn words_at<'a>(lender: &'a Lender<'_>, address: u64) -> Result<SliceMut<'a, u32>> {
    // SAFETY: the tests give an address from `Library::alloc`, once in a borrow.
    Ok(unsafe { lender.slice_mut(Space::Device, address, WORDS) }?)
}

fn our_work_follows_theirs(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    for theirs in Library::of_each_kind(env)? {
        let (src, dst) = (theirs.alloc()?, theirs.alloc()?);
        let hold = theirs.hold(env);
        theirs.fill(src, 1)?;
        theirs.fill(dst, 2)?;
        let download = theirs.stream.borrowing(|lender| {
            queue.write(words_at(lender, dst)?, &words(WORDS, 3))?;
            anyhow::Ok(queue.download(&words_at(lender, src)?)?)
        })?;
        theirs.recycle(src)?;
        pending(env, || download.is_ready());
        drop(hold);
        assert!(*download.wait()? == vec![1; WORDS] && theirs.read(dst)? == words(WORDS, 3));
        theirs.recycle(dst)?;
    }
    Ok(())
}

fn their_work_follows_ours_however_the_borrow_ends(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    let endings: [fn() -> Result<()>; 3] = [|| Ok(()), || bail!("no"), || panic!("on purpose")];
    for theirs in Library::of_each_kind(env)? {
        for (index, ending) in endings.into_iter().enumerate() {
            let (src, dst) = (theirs.alloc()?, theirs.alloc()?);
            let mut copy = filled(&ours, Space::Device, 0)?;
            theirs.fill(src, 1)?;
            let hold = env.hold(&ours);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                theirs.stream.borrowing(|lender| {
                    ours.copy(&mut copy, &words_at(lender, src)?)?;
                    ours.fill(words_at(lender, dst)?, 2)?;
                    ending()
                })
            }));
            assert_eq!(matches!(outcome, Ok(Ok(()))), index == 0);
            theirs.recycle(src)?;
            pending(env, || theirs.stream.is_ready());
            drop(hold);
            assert!(theirs.read(dst)? == vec![2; WORDS]);
            holds_only(&ours, &copy, 1)?;
            theirs.recycle(dst)?;
        }
    }
    Ok(())
}

fn a_large_transfer_does_not_wait_for_our_kernels(env: &Env) -> Result<()> {
    let (queue, theirs) = (warm_queue(env)?, Library::new(env)?);
    let (address, values) = (theirs.alloc()?, words(WORDS, 1));
    let _hold = env.hold(queue.stream());
    let found = theirs.stream.borrowing(|lender| {
        let mut slice = words_at(lender, address)?;
        queue.write(&mut slice, &values)?;
        anyhow::Ok(queue.to_vec(&slice)?)
    })?;
    assert!(found == values);
    theirs.recycle(address)
}

fn where_their_stream_cannot_wait_the_host_does(env: &Env) -> Result<()> {
    let ([ours], theirs) = (streams(env), Library::new(env)?);
    let address = theirs.alloc()?;
    theirs.stream.borrowing(|lender| {
        ours.fill(words_at(lender, address)?, 5)?;
        theirs.begin_capture()
    })?;
    refused(
        theirs
            .stream
            .borrowing(|_| -> cuda_copy::Result<()> { panic!("the closure ran") }),
        ErrorKind::Capturing,
        &[],
    );
    theirs.end_capture()?;
    assert!(theirs.read(address)? == vec![5; WORDS]);
    theirs.recycle(address)
}

fn work_whose_end_was_not_recorded_is_waited_for(env: &Env) -> Result<()> {
    let ([ours], theirs) = (streams(env), Library::new(env)?);
    let address = theirs.alloc()?;
    let ([earlier], mut copy) = (streams(env), filled(&ours, Space::Device, 0)?);
    // The capture rules out a wait for the whole device, and must survive.
    earlier.capture(|_| {
        let outcome = theirs.stream.borrowing(|lender| {
            let slice = words_at(lender, address)?;
            earlier.copy(&mut copy, &slice)?;
            let mut other = filled(&ours, Space::Device, 0)?;
            env.expect_sim().allow_leaks();
            env.expect_sim().inject(Failure::next("cuEventRecord"));
            assert!(ours.copy(&mut other, &slice).is_err());
            anyhow::Ok(())
        });
        assert!(outcome.unwrap_err().to_string().contains("lost"));
        theirs.recycle(address)
    })?;
    Ok(())
}

fn a_graph_refuses_borrowed_memory_and_so_does_a_bad_address(env: &Env) -> Result<()> {
    let (queue, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    let address = theirs.alloc()?;
    theirs.stream.borrowing(|lender| {
        let mut slice = words_at(lender, address)?;
        refused(
            queue.capture(|q| q.fill(&mut slice, 0)),
            ErrorKind::Capturing,
            &["borrowed"],
        );
        for (start, len, phrase) in [
            (0, 1, "0x0"),
            (address + 2, 1, "aligned"),
            (address, usize::MAX, "overflow"),
        ] {
            // SAFETY: the call is documented to refuse each of these.
            invalid(
                unsafe { lender.slice::<u32>(Space::Device, start, len) },
                &[phrase],
            );
        }
        // SAFETY: there are no elements.
        let none = unsafe { lender.slice::<u32>(Space::Device, 0, 0) }?;
        assert!(queue.to_vec(none)?.is_empty());
        anyhow::Ok(())
    })?;
    theirs.recycle(address)
}

fn a_borrow_on_their_own_stream_adds_one_event(env: &Env) -> Result<()> {
    let (theirs, sim) = (Library::new(env)?, env.expect_sim());
    let (dst, src) = (theirs.alloc()?, theirs.alloc()?);
    let count =
        || ["cuEventRecord", "cuStreamWaitEvent", "cuEventQuery"].map(|it| sim.calls_to(it));
    let [records, waits, queries] = count();
    theirs.stream.borrowing(|lender| {
        anyhow::Ok(
            theirs
                .stream
                .copy(words_at(lender, dst)?, &words_at(lender, src)?)?,
        )
    })?;
    assert_eq!(count(), [records + 2, waits, queries]);
    [dst, src].into_iter().try_for_each(|it| theirs.recycle(it))
}

fn a_raw_status_becomes_our_error(env: &Env) -> Result<()> {
    let full = refused(
        check(Ok(CUresult::CUDA_ERROR_OUT_OF_MEMORY)),
        ErrorKind::OutOfMemory,
        &["CUDA_ERROR_OUT_OF_MEMORY", file!()],
    );
    assert_eq!((full.call(), full.code()), (None, Some(2)));
    refused(
        check(Ok(cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED)),
        ErrorKind::Unsupported,
        &[],
    );
    let (device, libraries) = (env.device(), env.libraries());
    let current = || {
        let mut context = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check(unsafe { libraries.driver()?.cuCtxGetCurrent(&mut context) }).map(|()| context)
    };
    on_another_thread(|| {
        assert_eq!(device.with_context(|_| current())?, device.as_raw());
        assert!(current()?.is_null());
        Ok(())
    })
}

register! {
    both: [
        where_their_stream_cannot_wait_the_host_does,
        a_graph_refuses_borrowed_memory_and_so_does_a_bad_address,
        a_raw_status_becomes_our_error,
    ],
    held: [our_work_follows_theirs, their_work_follows_ours_however_the_borrow_ends, a_large_transfer_does_not_wait_for_our_kernels],
    sim: [work_whose_end_was_not_recorded_is_waited_for, a_borrow_on_their_own_stream_adds_one_event],
}
