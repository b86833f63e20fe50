//! Initialising and changing buffers from the host: `write_with`, `edit`, `move_to` and `copy_to`.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::thread;

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, QueueOptions, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::support::*;

fn write_with_covers_any_space_exactly_once(env: &Env) -> Result<()> {
    let device = env.device();
    for (queue, len) in [
        (miniature().open(&device)?, 5003),
        (miniature().workers(0).open(&device)?, 5003),
        (Queue::new(&device)?, 7),
        (Queue::new(&device)?, 2 * LARGE + 7),
    ] {
        for space in SPACES {
            let (mut values, chunks) = (noise::<u32>(len, len + 2), Mutex::new(Vec::new()));
            let mut buffer = Buffer::zeros(queue.stream(), space, len + 2)?;
            queue.write_with(buffer.slice_mut(1..=len)?, |offset, chunk| {
                chunk.copy_from_slice(&values[1 + offset..][..chunk.len()]);
                chunks.lock().unwrap().push(chunk.len());
                anyhow::Ok(())
            })?;
            assert_eq!(chunks.into_inner()?.iter().sum::<usize>(), len);
            (values[0], values[len + 1]) = (0, 0);
            same(&queue.to_vec(&buffer)?, &values);
        }
    }
    Ok(())
}

fn only_a_large_fill_with_workers_leaves_the_calling_thread(env: &Env) -> Result<()> {
    let caller = thread::current().id();
    for (workers, len, helped) in [(0, 4 * MIB, false), (3, MIB / 2, false), (3, 4 * MIB, true)] {
        let queue = QueueOptions::new().workers(workers).open(&env.device())?;
        let seen = Mutex::new(false);
        queue.write_with(&mut queue.alloc::<u8>(len)?, |_, _| {
            *seen.lock().unwrap() |= thread::current().id() != caller;
            until(|| !helped || *seen.lock().unwrap());
            anyhow::Ok(())
        })?;
        assert_eq!(seen.into_inner()?, helped);
    }
    Ok(())
}

fn a_fill_that_fails_or_panics_leaves_buffer_and_queue_usable(env: &Env) -> Result<()> {
    let (queue, values) = (miniature().open(&env.device())?, noise::<u8>(1, 10_000));
    for space in SPACES {
        let mut buffer = Buffer::<u8>::new(queue.stream(), space, values.len())?;
        // More failures than the cap has slots, so that a lost slot would show.
        for bad in [0, 1, 999, 1000, 5555, 9999] {
            let hits = |offset, chunk: &[u8]| (offset..offset + chunk.len()).contains(&bad);
            let failed = queue.write_with(&mut buffer, |offset, chunk| match hits(offset, chunk) {
                true => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                false => Ok(()),
            });
            assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);

            let panicked = catch_unwind(AssertUnwindSafe(|| {
                queue.write_with(&mut buffer, |offset, chunk| match hits(offset, chunk) {
                    true => resume_unwind(Box::new(bad)),
                    false => anyhow::Ok(()),
                })
            }));
            assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&bad));
            assert_eq!(queue.to_vec(&buffer)?.len(), values.len());
        }
        queue.write(&mut buffer, &values)?;
        same(&queue.to_vec(&buffer)?, &values);
    }
    Ok(())
}

fn edit_sees_earlier_work_and_later_work_sees_the_edit(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for (space, len) in SPACES
        .into_iter()
        .flat_map(|space| [(space, 100), (space, LARGE + 9)])
    {
        let values = noise::<u32>(len, len);
        let (mut buffer, mut after) = (Buffer::new(queue.stream(), space, len)?, queue.alloc(len)?);
        add(&queue, &mut buffer, &queue.upload(&values)?, 1)?;
        let edited = queue.edit(buffer.slice_mut(3..)?, |elements| {
            elements.reverse();
            elements.len()
        })?;
        assert_eq!(edited, len - 3);
        add(&queue, &mut after, &buffer, 10)?;
        let mut expected = plus(&values, 11);
        expected[3..].reverse();
        same(&queue.to_vec(&after)?, &expected);

        let panicked = catch_unwind(AssertUnwindSafe(|| {
            queue.edit(&mut after, |_| resume_unwind(Box::new(())))
        }));
        assert!(panicked.is_err());
        same(&queue.to_vec(&after)?, &expected);
    }
    Ok(())
}

fn buffers_move_and_copy_between_all_spaces_without_a_wait(env: &Env) -> Result<()> {
    let (queue, values) = (warm_queue(env)?, noise::<u32>(1, LARGE));
    // The first managed allocation comes from the driver, which may wait.
    drop(Buffer::<u32>::new(
        queue.stream(),
        Space::Managed,
        4 * LARGE,
    )?);
    for (to, from) in SPACES
        .into_iter()
        .flat_map(|to| SPACES.map(|from| (to, from)))
    {
        let mut buffer = place(&queue, from, &values)?;
        let address = queue.stream().operation().read(&buffer)?;
        let hold = hold_buffer(env, &mut buffer)?;
        let copy = queue.copy_to(to, buffer.slice(1..)?)?;
        queue.move_to(to, &mut buffer)?;
        assert_eq!([buffer.space(), copy.space()], [to; 2]);
        assert_eq!(
            queue.stream().operation().read(&buffer)? == address,
            to == from
        );
        pending(env, &buffer.fence()?);
        drop(hold);
        same(&queue.to_vec(&buffer)?, &values);
        same(&queue.to_vec(&copy)?, &values[1..]);
    }
    Ok(())
}

fn a_move_that_fails_leaves_the_buffer_where_it_was(env: &Env) -> Result<()> {
    let (queue, values) = (Queue::new(&env.device())?, noise::<u32>(1, LARGE));
    let mut buffer = queue.upload(&values)?;
    env.device().pool(Space::Managed).set_cap(Some(4096))?;
    let error = queue.move_to(Space::Managed, &mut buffer).unwrap_err();
    assert_eq!(
        (error.kind(), buffer.space()),
        (ErrorKind::OutOfMemory, Space::Device)
    );
    same(&queue.to_vec(&buffer)?, &values);
    Ok(())
}

fn managed_memory_is_filled_edited_and_moved_under_a_running_kernel(_: &Env) -> Result<()> {
    on(Profile::NoConcurrentManagedAccess, |env, _| {
        let (queue, busy) = (warm_queue(env)?, warm_queue(env)?);
        let mut buffer = Buffer::<u32>::new(queue.stream(), Space::Managed, LARGE)?;
        load_kernels(&busy)?;
        let _hold = env.hold(busy.stream());
        add(&busy, &mut busy.alloc(1)?, &busy.zeros(1)?, 1)?;

        assert_eq!(buffer.view().unwrap_err().kind(), ErrorKind::Unsupported);
        queue.write_with(&mut buffer, |_, chunk| {
            chunk.fill(5);
            anyhow::Ok(())
        })?;
        queue.edit(&mut buffer, |elements| elements[0] += 1)?;
        for space in [Space::Pinned, Space::Managed, Space::Device, Space::Managed] {
            queue.move_to(space, &mut buffer)?;
        }
        let mut expected = vec![5; LARGE];
        expected[0] = 6;
        same(&queue.to_vec(&buffer)?, &expected);
        Ok(())
    })
}

register! {
    both: [
        write_with_covers_any_space_exactly_once,
        only_a_large_fill_with_workers_leaves_the_calling_thread,
        a_fill_that_fails_or_panics_leaves_buffer_and_queue_usable,
        edit_sees_earlier_work_and_later_work_sees_the_edit,
    ],
    held: [buffers_move_and_copy_between_all_spaces_without_a_wait],
    sim: [
        a_move_that_fails_leaves_the_buffer_where_it_was,
        managed_memory_is_filled_edited_and_moved_under_a_running_kernel,
    ],
}
