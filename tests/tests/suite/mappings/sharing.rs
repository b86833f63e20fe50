//! Read-only memory behind a file descriptor.

use std::fs::File;
use std::io::{Read as _, Write as _};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cuda_copy::Space;
use cuda_copy::{ErrorKind, Mapping, Queue};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register, this_test_again};
use cuda_rt::CuPhysicalMemory;
use cuda_sim::Profile;

use super::ordering::behind;
use super::*;
use crate::sharing::{Library, lend};

#[path = "../../../examples/decode/socket.rs"]
mod socket;

const READ_ONLY: &[&str] = &["shared", "read-only"];

fn attach(queue: &Queue, descriptor: impl std::os::fd::AsFd, len: usize) -> Result<Buffer<u32>> {
    Ok(Mapping::attach(queue, descriptor, 4 * len)?.cast()?)
}

fn both_sides_read_and_neither_writes(env: &Env) -> Result<()> {
    let (queue, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    load_kernels(&queue)?;
    let (mapping, [mut part]) = mapped(&queue, SQUARE)?;
    let (writer, _) = queue.capture(|q| q.fill(&mut part, 0))?;
    let (reader, copy) = queue.capture(|q| q.copy_to(Space::Device, &part))?;
    let attached = attach(&queue, mapping.share()?, SQUARE)?;
    let again = attach(&queue, mapping.share()?, SQUARE)?.into_parts(&[SQUARE])?;

    invalid(queue.replay(&writer), READ_ONLY);
    invalid(mapping.sleep(&queue), &["shared"]);
    invalid(mapping.discard(&queue), &["shared"]);
    mapping.wake(&queue)?;
    queue.replay(&reader)?;
    hold_their_noise(&queue, &[copy])?;
    for mut buffer in [part, attached].into_iter().chain(again) {
        WRITES
            .iter()
            .for_each(|write| invalid(ours(write(&queue, &mut buffer)), READ_ONLY));
        READS.iter().try_for_each(|read| read(&queue, &buffer))?;
        hold_their_noise(&queue, std::slice::from_ref(&buffer))?;
        drop(lend(&theirs, Arc::new(buffer.split_off(1)?))?);
        invalid(lend(&theirs, buffer), READ_ONLY);
    }
    Ok(())
}

fn sharing_waits_for_writes_and_not_for_reads(env: &Env) -> Result<()> {
    let (queue, writer, reader) = (warm_queue(env)?, warm_queue(env)?, warm_queue(env)?);
    let (mapping, [mut written, read, mut idle]) = mapped(&queue, LARGE)?;
    let (mut copy, reading) = (reader.alloc(LARGE)?, env.hold(reader.stream()));
    reader.copy(&mut copy, &read)?;
    let writing = env.hold(writer.stream());
    writer.fill(&mut written, 7)?;
    let probe = || {
        let mut operation = queue.stream().operation();
        operation.write(&mut idle)?;
        operation.submit(|_| Ok(())).map(drop)
    };
    let descriptor = behind(env, writing, probe, || mapping.share())?;
    let attached = attach(&reader, descriptor, 3 * LARGE)?;
    same(&queue.to_vec(attached.slice(..LARGE)?)?, &vec![7; LARGE]);
    drop(reading);
    same(&queue.to_vec(&copy)?, &noise(1, LARGE));
    Ok(())
}

fn a_refused_share_changes_nothing(env: &Env) -> Result<()> {
    let (queue, theirs) = (Queue::new(&env.device())?, Library::new(env)?);
    let (mapping, [read, written]) = mapped(&queue, LARGE)?;
    mapping.sleep(&queue)?;
    invalid(mapping.share(), ASLEEP);
    mapping.wake(&queue)?;
    let (_reader, writer) = (lend(&theirs, Arc::new(read))?, lend(&theirs, written)?);
    invalid(mapping.share(), &["lent"]);
    queue.fill(&mut writer.end().map_err(Error::from)?, 1)?;
    let attached = attach(&queue, mapping.share()?, 2 * LARGE)?;
    same(
        &queue.to_vec(&attached)?,
        &[noise(0, LARGE), vec![1; LARGE]].concat(),
    );
    Ok(())
}

fn a_wrong_descriptor_or_length_is_named(env: &Env) -> Result<()> {
    const LEN: usize = 5 * MIB;
    let queue = Queue::new(&env.device())?;
    let (socket, _) = UnixStream::pair()?;
    let context = crate::rt::context(env, 0)?;
    let foreign = CuPhysicalMemory::new(&context, 6 * MIB, true)?.export()?;
    for wrong in [
        tempfile::tempfile()?.into(),
        File::open("/dev/null")?.into(),
        socket.into(),
        foreign,
    ] {
        invalid(
            Mapping::attach(&queue, wrong, LEN),
            &["not from `Mapping::share`"],
        );
    }
    let descriptor = Mapping::new(&queue, LEN)?.0.share()?;
    for len in [0, MIB, LEN - 1, LEN + 1, 2 * LEN, 1 << 50, usize::MAX] {
        let cause = format!("does not have {len} bytes");
        invalid(Mapping::attach(&queue, &descriptor, len), &[&cause]);
    }
    same(
        &queue.to_vec(&Mapping::attach(&queue, descriptor, LEN)?)?,
        &vec![0; LEN],
    );
    Ok(())
}

fn the_descriptor_may_be_standard_input(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (descriptor, input) = (
        mapped::<1>(&queue, 100)?.0.share()?,
        socket::standard_input()?,
    );
    // SAFETY: both descriptors are open, and nothing reads standard input during a test.
    let become_input = |it: i32| assert_eq!(unsafe { libc::dup2(it, 0) }, 0);
    become_input(descriptor.as_raw_fd());
    let attached = attach(&queue, std::io::stdin(), 100);
    become_input(input.as_raw_fd());
    hold_their_noise(&queue, &[attached?])
}

fn a_wrong_device_is_named(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, _| {
        let [first, second] =
            [0, 1].map(|it| Queue::new(&env.platform().device(it).unwrap()).unwrap());
        let descriptor = mapped::<1>(&second, 100)?.0.share()?;
        invalid(
            Mapping::attach(&first, &descriptor, 400),
            &["on device 1", "not on device 0"],
        );
        hold_their_noise(&second, &[attach(&second, descriptor, 100)?])
    })
}

fn a_machine_without_descriptors_still_sleeps(_: &Env) -> Result<()> {
    on(Profile::NoConcurrentManagedAccess, |env, _| {
        let queue = Queue::new(&env.device())?;
        let (mapping, [mut part]) = mapped(&queue, 100)?;
        refused(
            mapping.share(),
            ErrorKind::Unsupported,
            &["file descriptor"],
        );
        let outcome = Mapping::attach(&queue, File::open("/dev/null")?, 400);
        refused(outcome, ErrorKind::Unsupported, &["file descriptor"]);
        queue.fill(&mut part, 1)?;
        Ok(mapping.sleep(&queue)?)
    })
}

fn the_memory_lasts_until_the_last_holder_lets_go(env: &Env) -> Result<()> {
    let sim = env.expect_sim();
    let live = || sim.usage().live_bytes(Space::Device);
    // Each device closes with its queue.
    let open = || Queue::new(&env.platform().device(0)?);
    let descriptor = mapped::<1>(&open()?, LARGE)?.0.share()?;
    assert_eq!(live(), 2 * MIB);
    let queue = open()?;
    let attached = attach(&queue, descriptor, LARGE)?;
    hold_their_noise(&queue, &[attached])?;
    assert_eq!(live(), 0);
    Ok(())
}

fn another_process_reads_it_after_its_maker_is_killed(env: &Env) -> Result<()> {
    const ROLE: &str = "CUDA_TEST_MAKER";
    const LEN: usize = 8 * LARGE;
    let queue = Queue::new(&env.device())?;
    if std::env::var_os(ROLE).is_some() {
        let (mapping, [_part]) = mapped(&queue, LEN)?;
        let mut socket = socket::standard_input()?;
        socket::send(&socket, &mapping.share()?)?;
        return Ok(socket.read_exact(&mut [0])?);
    }
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut maker = this_test_again()?
        .env(ROLE, "1")
        .stdin(Stdio::from(std::os::fd::OwnedFd::from(theirs)))
        .spawn()?;
    let descriptor = socket::receive(&ours)?;
    let mut early = attach(&queue, &descriptor, LEN)?;
    invalid(queue.fill(&mut early, 0), READ_ONLY);
    maker.kill()?;
    ensure!(maker.wait()?.code().is_none() && ours.write_all(&[0]).is_err());
    let late = attach(&queue, descriptor, LEN)?;
    hold_their_noise(&queue, &[early])?;
    hold_their_noise(&queue, &[late])
}

register! {
    both: [
        both_sides_read_and_neither_writes,
        a_refused_share_changes_nothing,
        a_wrong_descriptor_or_length_is_named,
        the_descriptor_may_be_standard_input,
    ],
    held: [sharing_waits_for_writes_and_not_for_reads],
    sim: [
        a_wrong_device_is_named,
        a_machine_without_descriptors_still_sleeps,
        the_memory_lasts_until_the_last_holder_lets_go,
    ],
    gpu: [another_process_reads_it_after_its_maker_is_killed],
}
