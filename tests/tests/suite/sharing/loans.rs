//! Another library's work on our memory, which we reuse at once.

use std::sync::Arc;

use anyhow::Result;
use cuda_copy::{Error, ErrorKind, Lendable, Loan, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;

use super::Library;
use crate::stream::support::*;

pub fn lend<B: Lendable>(theirs: &Library, buffer: B) -> Result<Loan<B>, Error> {
    // SAFETY: the tests use the address on that stream, during the loan, and keep the stream longer.
    Ok(unsafe { theirs.stream.lend(buffer) }?)
}

fn their_work_follows_ours(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    for theirs in Library::of_each_kind(env)? {
        let (mut buffer, copy) = (filled(&ours, Space::Device, 0)?, theirs.alloc()?);
        let hold = env.hold(&ours);
        ours.fill(&mut buffer, 1)?;
        let loan = lend(&theirs, buffer)?;
        theirs.copy(copy, loan.address())?;
        drop(loan);
        pending(env, || theirs.stream.is_ready());
        drop(hold);
        assert!(theirs.read(copy)? == vec![1; WORDS]);
        theirs.recycle(copy)?;
    }
    Ok(())
}

fn our_work_and_our_reuse_follow_theirs(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    for theirs in Library::of_each_kind(env)? {
        let [written, dropped, shared] = [0, 1, 2].map(|it| filled(&ours, Space::Device, it));
        let (shared, copies) = (Arc::new(shared?), [theirs.alloc()?, theirs.alloc()?]);
        let hold = theirs.hold(env);
        let (written, dropped) = (lend(&theirs, written?)?, lend(&theirs, dropped?)?);
        let reader = lend(&theirs, shared.clone())?;
        theirs.fill(written.address(), 7)?;
        theirs.copy(copies[0], dropped.address())?;
        theirs.copy(copies[1], reader.address())?;
        drop((dropped, reader));
        let written = written.end().map_err(Error::from)?;

        // Neither a new buffer nor a read of the shared one waits for them.
        let _newcomer = filled(&ours, Space::Device, 8)?;
        holds_only(&ours, &*shared, 2)?;
        let overwritten = ours.copy(&mut Arc::into_inner(shared).unwrap(), &written)?;
        pending(env, || overwritten.is_ready());
        drop(hold);
        holds_only(&ours, &written, 7)?;
        for (copy, value) in copies.into_iter().zip([1, 2]) {
            assert!(theirs.read(copy)? == vec![value; WORDS]);
            theirs.recycle(copy)?;
        }
    }
    Ok(())
}

fn a_loan_dropped_during_a_capture_ends_after_it(env: &Env) -> Result<()> {
    let ([ours], theirs) = (streams(env), Library::new(env)?);
    let (buffer, copy) = (Arc::new(filled(&ours, Space::Device, 3)?), theirs.alloc()?);
    let (hold, loan) = (theirs.hold(env), lend(&theirs, buffer.clone())?);
    theirs.copy(copy, loan.address())?;
    theirs.capture(|| {
        refused(lend(&theirs, buffer.clone()), ErrorKind::Capturing, &[]);
        let rejected = loan.end().unwrap_err();
        assert_eq!(rejected.error().kind(), ErrorKind::Capturing);
        on_another_thread(|| drop(rejected));
        ours.synchronize()?;
        assert_eq!(Arc::strong_count(&buffer), 2);
        Ok(())
    })?;
    ours.synchronize()?;
    let overwritten = ours.fill(&mut Arc::into_inner(buffer).unwrap(), 4)?;
    pending(env, || overwritten.is_ready());
    drop(hold);
    assert!(theirs.read(copy)? == vec![3; WORDS]);
    theirs.recycle(copy)
}

fn a_replay_that_conflicts_with_a_loan_is_refused(env: &Env) -> Result<()> {
    let ([ours], theirs) = (streams(env), Library::new(env)?);
    let (mut dst, src) = (
        filled(&ours, Space::Device, 0)?,
        filled(&ours, Space::Device, 1)?,
    );
    let (graph, _) = ours.capture(|it| it.copy(&mut dst, &src))?;
    let (dst, loan) = (Arc::new(dst), lend(&theirs, src)?);
    theirs.fill(loan.address(), 2)?;
    invalid(ours.replay(&graph), &["lent"]);
    let _reader = lend(&theirs, Arc::new(loan.end().map_err(Error::from)?))?;
    ours.replay(&graph)?;
    let loan = lend(&theirs, dst)?;
    invalid(ours.replay(&graph), &["lent"]);
    assert!(theirs.read(loan.address())? == vec![2; WORDS]);
    Ok(())
}

fn a_loan_whose_end_cannot_be_marked_loses_its_buffer(env: &Env) -> Result<()> {
    let ([ours], theirs, sim) = (streams(env), Library::new(env)?, env.expect_sim());
    let buffer = Arc::new(filled(&ours, Space::Device, 3)?);
    let loan = lend(&theirs, buffer.clone())?;
    sim.inject(Failure::every("cuStreamIsCapturing"));
    drop(loan);
    sim.clear_failures();
    sim.allow_leaks();
    refused(buffer.fence(), ErrorKind::Driver, &["lost"]);
    Ok(())
}

register! {
    both: [a_replay_that_conflicts_with_a_loan_is_refused],
    held: [their_work_follows_ours, our_work_and_our_reuse_follow_theirs, a_loan_dropped_during_a_capture_ends_after_it],
    sim: [a_loan_whose_end_cannot_be_marked_loses_its_buffer],
}
