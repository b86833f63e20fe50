//! `read_with`, and chunks that are whole rows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail};
use cuda_copy::{Queue, QueueOptions, Space};
use cuda_copy_tests::{Env, register};

use super::support::*;

fn rows_are_never_cut(queue: &Queue, space: Space, row: usize, rows: usize) -> Result<()> {
    let (values, mut buffer) = (
        noise::<u16>(row, row * rows),
        place(queue, space, &vec![0; row * rows])?,
    );
    let is_whole =
        |offset: usize, len: usize| offset.is_multiple_of(row) && len.is_multiple_of(row);
    let fill = |offset, chunk: &mut [u16]| {
        assert!(is_whole(offset, chunk.len()));
        chunk.copy_from_slice(&values[offset..][..chunk.len()]);
        anyhow::Ok(())
    };
    queue.write_rows_with(&mut buffer, row, fill)?;
    same(
        &queue.to_vec(&queue.upload_rows_with(values.len(), row, fill)?)?,
        &values,
    );
    let seen = Mutex::new(Vec::new());
    queue.read_rows_with(&buffer, row, |offset, chunk| {
        assert!(is_whole(offset, chunk.len()));
        seen.lock().unwrap().push((offset, chunk.to_vec()));
        anyhow::Ok(())
    })?;
    let (mut seen, mut found) = (seen.into_inner()?, Vec::new());
    seen.sort();
    for (offset, chunk) in seen {
        assert_eq!(offset, found.len());
        found.extend(chunk);
    }
    same(&found, &values);
    Ok(())
}

fn chunks_are_whole_rows_and_cover_the_buffer_once(env: &Env) -> Result<()> {
    let (small, usual) = (miniature().open(&env.device())?, Queue::new(&env.device())?);
    for space in SPACES {
        // The last is longer than the staging cap.
        for (row, rows) in [(1, 0), (1, 3001), (7, 500), (499, 9), (501, 9), (3000, 3)] {
            rows_are_never_cut(&small, space, row, rows)?;
        }
        rows_are_never_cut(&usual, space, 50_257, 60)?;
    }
    Ok(())
}

fn where_pinned_memory_is_short_chunks_shrink_by_whole_rows(env: &Env) -> Result<()> {
    env.device().pool(Space::Pinned).set_cap(Some(64 << 10))?;
    rows_are_never_cut(&Queue::new(&env.device())?, Space::Device, 3001, 700)
}

fn a_length_that_is_not_whole_rows_is_refused(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mut buffer = queue.zeros::<u8>(10)?;
    for row in [0, 3, 11, usize::MAX] {
        let phrases = ["10 elements", &format!("rows of {row}")];
        let never = || -> cuda_copy::Result<()> { panic!("the closure ran") };
        invalid(
            queue.write_rows_with(&mut buffer, row, |_, _| never()),
            &phrases,
        );
        invalid(queue.read_rows_with(&buffer, row, |_, _| never()), &phrases);
    }
    Ok(())
}

fn a_look_may_fail_panic_or_use_the_queue(env: &Env) -> Result<()> {
    let (queue, values) = (miniature().open(&env.device())?, noise::<u32>(1, 5000));
    let buffer = queue.upload(&values)?;
    let failed = queue.read_with(&buffer, |offset, _| match offset {
        ..2000 => Ok(()),
        _ => bail!("on purpose"),
    });
    assert_eq!(failed.unwrap_err().to_string(), "on purpose");
    let panics = || queue.read_with(&buffer, |_, _| -> Result<()> { panic!("on purpose") });
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    queue.read_with(&buffer, |offset, chunk| {
        same(
            &queue.to_vec(&queue.upload(chunk)?)?,
            &values[offset..][..chunk.len()],
        );
        Ok(())
    })
}

fn reading_ahead_leaves_room_for_the_closures_own_transfers(env: &Env) -> Result<()> {
    let queue = QueueOptions::new().chunk_size(MIB).open(&env.device())?;
    let (zeros, seen) = (queue.zeros::<u8>(8 * MIB)?, AtomicUsize::new(0));
    env.device().pool(Space::Pinned).set_cap(Some(4 * MIB))?;
    queue.read_with(&zeros, |_, chunk| {
        seen.fetch_add(chunk.len(), Ordering::Relaxed);
        queue.upload(&[0_u8; 64 << 10]).map(drop)
    })?;
    assert_eq!(seen.into_inner(), 8 * MIB);
    Ok(())
}

fn threads_take_turns_with_rows_that_fill_pinned_memory(env: &Env) -> Result<()> {
    env.device().pool(Space::Pinned).set_cap(Some(MIB))?;
    in_parallel(0..2, |thread| {
        let queue = QueueOptions::new()
            .chunk_size(MIB / 2)
            .open(&env.device())?;
        let (mut buffer, ones) = (queue.alloc::<u8>(4 * MIB)?, vec![1; 4 * MIB]);
        for _ in 0..20 {
            match thread {
                0 => queue.write_rows_with(&mut buffer, MIB / 2, |_, chunk| {
                    chunk.fill(1);
                    cuda_copy::Result::<()>::Ok(())
                })?,
                _ => queue.write(&mut buffer, &ones)?,
            };
        }
        same(&queue.to_vec(&buffer)?, &ones);
        Ok(())
    })
}

register! {
    alone: [reading_ahead_leaves_room_for_the_closures_own_transfers, threads_take_turns_with_rows_that_fill_pinned_memory],
    both: [
        chunks_are_whole_rows_and_cover_the_buffer_once,
        a_length_that_is_not_whole_rows_is_refused,
        a_look_may_fail_panic_or_use_the_queue,
    ],
    alone: [where_pinned_memory_is_short_chunks_shrink_by_whole_rows],
}
