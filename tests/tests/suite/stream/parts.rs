//! Parts of one buffer: fences of their own over one storage.

use anyhow::Result;
use cuda_copy::{Buffer, Error, ErrorKind, Space};
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;

use super::support::*;

fn halves(buffer: Buffer<u32>) -> Result<[Buffer<u32>; 2]> {
    let half = buffer.len() / 2;
    let parts = buffer.into_parts(&[half; 2]).map_err(Error::from)?;
    Ok(parts.try_into().unwrap())
}

fn parts_hold_the_elements_in_order(env: &Env) -> Result<()> {
    let ([stream], values) = (streams(env), words(1000, 1));
    for space in SPACES {
        let whole = upload(&stream, space, &values)?;
        let parts = whole.into_parts(&[1, 0, 699, 300]).map_err(Error::from)?;
        for (part, range) in parts.iter().zip([0..1, 1..1, 1..700, 700..1000]) {
            holds(&stream, part, &values[range])?;
        }
    }
    let empty = Buffer::<u32>::new(&stream, Space::Device, 0)?;
    assert!(empty.into_parts(&[]).map_err(Error::from)?.is_empty());
    Ok(())
}

fn wrong_lengths_hand_the_buffer_back(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut buffer = upload(&stream, Space::Device, &[1_u32, 2, 3])?;
    for lens in [&[][..], &[1, 1], &[2, 2], &[usize::MAX, 4]] {
        let rejected = buffer.into_parts(lens).unwrap_err();
        invalid(Err::<(), _>(rejected.error().clone()), &["buffer has 3"]);
        buffer = rejected.into_inner();
    }
    holds(&stream, &buffer, &[1, 2, 3])
}

fn work_on_one_part_does_not_wait_for_another(env: &Env) -> Result<()> {
    let [slow, quick] = streams(env);
    reserve_slabs(&quick)?;
    for space in SPACES {
        let [mut first, mut second] = halves(filled(&quick, space, 0)?)?;
        let hold = env.hold(&slow);
        let held = slow.fill(&mut first, 1)?;
        quick.fill(&mut second, 2)?;
        holds_only(&quick, &second, 2)?;
        pending(env, || held.is_ready());
        drop(hold);
        holds_only(&quick, &first, 1)?;
    }
    Ok(())
}

fn each_part_follows_the_work_on_the_whole(env: &Env) -> Result<()> {
    let [slow, quick] = streams(env);
    let (mut written, read) = (
        filled(&quick, Space::Device, 0)?,
        filled(&quick, Space::Device, 5)?,
    );
    let mut copy = filled(&quick, Space::Device, 0)?;
    let hold = env.hold(&slow);
    slow.fill(&mut written, 1)?;
    slow.copy(&mut copy, &read)?;
    let ([mut a, b], [mut c, d]) = (halves(written)?, halves(read)?);
    // A read need not follow a read.
    holds_only(&quick, &d, 5)?;
    quick.fill(&mut c, 6)?;
    quick.fill(&mut a, 2)?;
    drop(hold);
    holds_only(&quick, &a, 2)?;
    holds_only(&quick, &b, 1)?;
    holds_only(&quick, &copy, 5)
}

fn the_memory_outlives_the_work_of_a_part_that_was_dropped_first(env: &Env) -> Result<()> {
    let [home, reader] = streams(env);
    reserve_slabs(&home)?;
    for space in SPACES {
        let [first, second] = halves(filled(&home, space, 1)?)?;
        let mut copy = Buffer::new(&home, Space::Device, first.len())?;
        let hold = env.hold(&reader);
        reader.copy(&mut copy, &first)?;
        drop(first);
        drop(second);
        filled(&home, space, 2)?;
        drop(hold);
        holds_only(&home, &copy, 1)?;
    }
    Ok(())
}

fn a_part_keeps_its_address_only_as_the_last_holder(env: &Env) -> Result<()> {
    let ([stream], context) = (streams(env), Primary::retain(env.libraries())?);
    for keep_the_other in [true, false] {
        let [first, mut second] = halves(filled(&stream, Space::Device, 1)?)?;
        let before = address(&stream, &first)?;
        let filling = stream.fill(&mut second, 2)?;
        let second = keep_the_other.then_some(second);
        let raw = first.into_raw().map_err(Error::from)?;
        assert_eq!(raw != before, keep_the_other);
        assert!(keep_the_other || format!("{filling:?}").contains("true"));
        // SAFETY: the address was given away, to be freed like this.
        context.with(|driver| check(unsafe { driver.cuMemFree_v2(raw) }))?;
        second.map_or(Ok(()), |second| holds_only(&stream, &second, 2))?;
    }
    Ok(())
}

fn a_lost_part_leaks_the_whole_and_leaves_the_others_usable(env: &Env) -> Result<()> {
    let ([stream], sim) = (streams(env), env.expect_sim());
    let [mut lost, mut other] = halves(filled(&stream, Space::Device, 1)?)?;
    sim.inject(Failure::next("cuEventRecord"));
    assert!(stream.fill(&mut lost, 2).is_err());
    refused(
        halves(lost).map_err(|it| it.downcast::<Error>().unwrap()),
        ErrorKind::Driver,
        &["lost"],
    );
    stream.fill(&mut other, 3)?;
    holds_only(&stream, &other, 3)?;
    drop(other);
    env.device().pool(Space::Device).trim()?;
    assert_eq!(sim.calls_to("cuMemFreeAsync"), 0);
    Ok(())
}

register! {
    both: [
        parts_hold_the_elements_in_order,
        wrong_lengths_hand_the_buffer_back,
        a_part_keeps_its_address_only_as_the_last_holder,
    ],
    held: [
        work_on_one_part_does_not_wait_for_another,
        each_part_follows_the_work_on_the_whole,
        the_memory_outlives_the_work_of_a_part_that_was_dropped_first,
    ],
    sim: [a_lost_part_leaks_the_whole_and_leaves_the_others_usable],
}
