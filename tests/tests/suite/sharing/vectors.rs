//! Pinning a user's vector.

use anyhow::Result;
use cuda_copy::{Buffer, Error, ErrorKind, Space, Stream};
use cuda_copy_tests::heap::peak_bytes;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use crate::stream::support::*;

fn pin(stream: &Stream, vector: Vec<u32>) -> Result<Buffer<u32>, Error> {
    Ok(Buffer::from_vec(stream, vector)?)
}

fn a_vector_comes_back_with_the_work_on_it_done(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for len in [0, 5, WORDS + 1] {
        let mut pinned = pin(&stream, words(len, 1))?;
        let mut device = upload(&stream, Space::Device, &words(len, 2))?;
        holds(&stream, &pinned, &words(len, 1))?;
        stream.copy(&mut pinned, &device)?;
        stream.fill(&mut device, 0)?;
        assert!(pinned.into_vec().map_err(Error::from)? == words(len, 2));
        invalid(device.into_vec(), &["device memory"]);
    }
    assert_eq!(env.device().pool(Space::Pinned).usage()?.live, 0);
    Ok(())
}

fn vectors_work_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(a_vector_comes_back_with_the_work_on_it_done)
}

fn only_a_sole_holder_gets_the_same_vector(_: &Env) -> Result<()> {
    on_profile(Profile::RegisteredMemory, |env| {
        let ([stream], pool) = (streams(env), env.device().pool(Space::Pinned));
        for keeps_the_tail in [false, true] {
            let vector = words(WORDS, 1);
            let (start, mut head) = (vector.as_ptr(), pin(&stream, vector)?);
            assert_eq!(
                (head.view()?.as_ptr(), pool.usage()?.reserved),
                (start, MIB)
            );
            let mut tail = head.split_off(WORDS / 2)?;
            stream.fill(&mut tail, 0)?;
            let tail = keeps_the_tail.then_some(tail);
            let vector = head.into_vec().map_err(Error::from)?;
            assert!(vector == words(WORDS / 2, 1));
            assert_eq!(vector.as_ptr() != start, keeps_the_tail);
            assert_eq!(pool.usage()?.reserved, if tail.is_some() { MIB } else { 0 });
        }
        Ok(())
    })
}

fn dropping_a_vector_never_stalls(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let [busy, idle] = [1, 2].map(|seed| pin(&stream, words(WORDS, seed)));
    let mut copy = filled(&stream, Space::Device, 0)?;
    let hold = env.hold(&stream);
    stream.copy(&mut copy, &busy?)?;
    drop(idle?);
    let _newcomers = [3, 4].map(|seed| words(WORDS, seed));
    drop(hold);
    holds(&stream, &copy, &words(WORDS, 1))
}

fn dropped_vectors_are_unpinned_at_the_cap_or_past_the_budget(_: &Env) -> Result<()> {
    on_profile(Profile::RegisteredMemory, dropping_a_vector_never_stalls)?;
    on_profile(Profile::RegisteredMemory, |env| {
        let ([stream], pool) = (streams(env), env.device().pool(Space::Pinned));
        let churn = || {
            (0..20).try_for_each(|_| stream.fill(&mut pin(&stream, vec![0; WORDS])?, 1).map(drop))
        };
        pool.set_cap(Some(2 * MIB))?;
        churn()?;
        assert_eq!(pool.usage()?.peak_reserved, 2 * MIB);
        let rejected = Buffer::from_vec(&stream, words(3 * WORDS, 1)).unwrap_err();
        refused(
            Err::<(), _>(rejected.error().clone()),
            ErrorKind::OutOfMemory,
            &["cap"],
        );
        assert!(rejected.into_inner() == words(3 * WORDS, 1));

        pool.set_cap(None)?;
        pool.set_retire_budget(2 * MIB);
        churn()?;
        assert!(pool.usage()?.peak_reserved <= 6 * MIB);
        stream.synchronize()?;
        pool.trim()?;
        assert_eq!(pool.usage()?.reserved, 0);
        Ok(())
    })
}

/// One MiB of words, in a vector with room for `mib`.
fn roomy(mib: usize) -> Vec<u32> {
    let mut vector = Vec::with_capacity(mib * WORDS);
    vector.extend(words(WORDS, 1));
    vector
}

fn a_vector_counts_with_its_capacity_and_keeps_it(_: &Env) -> Result<()> {
    on_profile(Profile::RegisteredMemory, |env| {
        let ([stream], pool) = (streams(env), env.device().pool(Space::Pinned));
        let counted = || pool.usage().map(|it| [it.live, it.reserved]);
        let vector = roomy(32);
        let (start, pinned) = (vector.as_ptr(), pin(&stream, vector)?);
        assert_eq!((pinned.len(), counted()?), (WORDS, [32 * MIB; 2]));
        assert_eq!(env.expect_sim().usage().live_bytes(Space::Pinned), MIB);
        let vector = pinned.into_vec().map_err(Error::from)?;
        assert_eq!((vector.as_ptr(), vector.capacity()), (start, 32 * WORDS));
        assert_eq!(counted()?, [0; 2]);
        drop(pin(&stream, vector)?);
        assert_eq!(counted()?, [0, 32 * MIB]);
        pool.trim()?;
        assert_eq!(counted()?, [0; 2]);
        Ok(())
    })
}

fn spare_capacity_stays_within_the_budget_and_the_cap(_: &Env) -> Result<()> {
    // The most MiB that may be held, which includes the vector that is on its way in.
    for (cap, most) in [(None, 128 + 2 * 32), (Some(64), 64 + 32), (Some(8), 8 + 32)] {
        on_profile(Profile::RegisteredMemory, |env| {
            let ([stream], pool) = (streams(env), env.device().pool(Space::Pinned));
            pool.set_cap(cap.map(|mib| mib * MIB))?;
            let (held, outcome) = peak_bytes(|| {
                (0..30)
                    .try_for_each(|_| holds(&stream, &pin(&stream, roomy(32))?, &words(WORDS, 1)))
            });
            assert!(held <= (most + 8) * MIB, "{held} bytes under {cap:?}");
            outcome
        })?;
    }
    Ok(())
}

fn a_vector_is_copied_where_registering_would_not_lock_it(_: &Env) -> Result<()> {
    on_profile(Profile::HostPageTables, |env| {
        let ([stream], sim) = (streams(env), env.expect_sim());
        holds(&stream, &pin(&stream, words(WORDS, 1))?, &words(WORDS, 1))?;
        assert_eq!(sim.calls_to("cuMemHostRegister_v2"), 0);
        assert!(sim.calls_to("cuMemHostAlloc") > 0);
        Ok(())
    })
}

register! {
    alone: [a_vector_comes_back_with_the_work_on_it_done],
    held: [dropping_a_vector_never_stalls],
    sim: [
        vectors_work_on_every_profile,
        only_a_sole_holder_gets_the_same_vector,
        dropped_vectors_are_unpinned_at_the_cap_or_past_the_budget,
        a_vector_counts_with_its_capacity_and_keeps_it,
        spare_capacity_stays_within_the_budget_and_the_cap,
        a_vector_is_copied_where_registering_would_not_lock_it,
    ],
}
