//! Buffers in each space, and the slices that borrow them.

use std::sync::Arc;

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::support::*;

fn every_space_holds_its_elements_at_256_byte_boundaries(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        let mut kept = Vec::new();
        for len in [1, 3, 255, 257, 4097, MIB + 1] {
            let values: Vec<u8> = (0..len)
                .map(|index| (index % 251 + kept.len()) as u8)
                .collect();
            let buffer = upload(&stream, space, &values)?;
            assert_eq!(
                (buffer.len(), buffer.space(), buffer.device()),
                (len, space, stream.device())
            );
            assert_eq!(address(&stream, &buffer)? % 256, 0);
            kept.push((buffer, values));
        }
        kept.iter()
            .try_for_each(|(buffer, values)| holds(&stream, buffer, values))?;
    }
    Ok(())
}

fn zeros_are_zero_in_reused_memory(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        for len in [1, 1001, MIB + 3] {
            drop(upload(&stream, space, &vec![0xff_u8; len])?);
            holds_only(&stream, &Buffer::<u8>::zeros(&stream, space, len)?, 0)?;
        }
    }
    Ok(())
}

fn allocation_works_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(every_space_holds_its_elements_at_256_byte_boundaries)?;
    on_every_profile(zeros_are_zero_in_reused_memory)
}

fn slices_split_and_chunk_like_the_hosts(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        let mut buffer = Buffer::<u32>::zeros(&stream, space, 10)?;
        let (head, tail) = buffer.as_slice_mut().split_at(3)?;
        stream.fill(head.slice(1..=1)?, 9)?;
        for (chunk, value) in tail.chunks(3)?.rev().zip(1..) {
            stream.fill(chunk, value)?;
        }
        holds(&stream, &buffer, &[0, 9, 0, 3, 3, 3, 2, 2, 2, 1])?;

        let (head, tail) = buffer.slice(1..)?.split_at(4)?;
        holds(&stream, head, &[9, 0, 3, 3])?;
        let chunks = tail.chunks(2)?.map(|chunk| download(&stream, chunk));
        assert_eq!(
            chunks.collect::<Result<Vec<_>>>()?,
            [vec![3, 2], vec![2, 2], vec![1]]
        );

        assert!(buffer.slice(10..)?.is_empty());
    }
    Ok(())
}

fn casts_keep_the_bytes(env: &Env) -> Result<()> {
    let ([stream], bytes) = (streams(env), [1_u8, 2, 3, 4, 5, 6, 7, 8]);
    for space in SPACES {
        let mut buffer = upload(&stream, space, &bytes)?;
        holds(
            &stream,
            buffer.slice(4..)?.cast::<u16>()?,
            &[0x0605, 0x0807],
        )?;
        stream.fill(buffer.slice_mut(2..4)?.cast::<u16>()?, 0xbbaa)?;
        let wide = buffer.cast::<u32>()?;
        holds(&stream, &wide, &[0xbbaa_0201, 0x0807_0605])?;

        let rejected = wide.cast::<[u8; 3]>().unwrap_err();
        assert_eq!(rejected.error().kind(), ErrorKind::InvalidInput);
        holds(&stream, &rejected.into_inner(), &[0xbbaa_0201, 0x0807_0605])?;
    }
    Ok(())
}

fn a_part_split_off_outlives_the_rest(env: &Env) -> Result<()> {
    let ([stream], values) = (streams(env), words(WORDS, 1));
    for space in SPACES {
        let mut head = upload(&stream, space, &values)?;
        invalid(head.split_off(WORDS + 1), &[&WORDS.to_string()]);
        let mut tail = head.split_off(1001)?;
        holds(&stream, &head, &values[..1001])?;
        stream.fill(&mut head, 0)?;
        drop(head);
        let _newcomer = filled(&stream, space, 7)?;
        holds(&stream, &tail, &values[1001..])?;
        tail.truncate(5);
        tail.truncate(6);
        holds(&stream, &tail, &values[1001..1006])?;
    }
    Ok(())
}

fn shared_storage_is_written_in_program_order(env: &Env) -> Result<()> {
    let [first, second] = streams(env);
    let storage = Arc::new(filled(&first, Space::Device, 0)?);
    let (tensor, alias) = (storage.clone(), storage.clone());
    let hold = env.hold(&first);
    // SAFETY: the calls are made one after another, and there is no host view.
    let overwritten = unsafe {
        first.fill(tensor.as_slice_mut_unchecked(), 1)?;
        second.fill(alias.as_slice_mut_unchecked(), 2)?
    };
    pending(env, || overwritten.is_ready());
    drop(hold);
    holds_only(&first, &*storage, 2)
}

fn the_host_views_pinned_and_managed_memory_only(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        let mut buffer = Buffer::<u32>::new(&stream, space, WORDS)?;
        stream.fill(&mut buffer, 4)?;
        if space == Space::Device {
            invalid(buffer.view(), &["device memory", "pinned"]);
            invalid(buffer.view_mut(), &["device memory"]);
        } else if space == Space::Managed && !env.device().abilities().concurrent_managed_access {
            refused(
                buffer.view(),
                ErrorKind::Unsupported,
                &["concurrent managed access", "use pinned memory"],
            );
            refused(
                buffer.view_mut(),
                ErrorKind::Unsupported,
                &["use pinned memory"],
            );
            holds_only(&stream, &buffer, 4)?;
        } else {
            assert!(buffer.view()? == vec![4; WORDS]);
            let mut before = Buffer::new(&stream, Space::Device, WORDS)?;
            stream.copy(&mut before, &buffer)?;
            buffer.view_mut()?.fill(5);
            holds_only(&stream, &before, 4)?;
            holds_only(&stream, &buffer, 5)?;
        }
    }
    Ok(())
}

fn managed_views_are_refused_without_concurrent_access(_: &Env) -> Result<()> {
    on_profile(
        Profile::NoConcurrentManagedAccess,
        the_host_views_pinned_and_managed_memory_only,
    )
}

fn prefetching_keeps_the_contents(env: &Env) -> Result<()> {
    let ([stream, other], values) = (streams(env), words(WORDS, 2));
    let managed = upload(&stream, Space::Managed, &values)?;
    for to in [Space::Pinned, Space::Device] {
        other.prefetch(&managed, to)?;
        other.prefetch(managed.slice(3..77)?, to)?;
        other.prefetch(managed.slice(..0)?, to)?.wait()?;
        holds(&stream, &managed, &values)?;
    }
    invalid(
        stream.prefetch(&managed, Space::Managed),
        &["only managed memory moves"],
    );
    invalid(
        stream.prefetch(&filled(&stream, Space::Pinned, 0)?, Space::Device),
        &["pinned host memory"],
    );
    Ok(())
}

fn prefetching_reaches_every_driver_that_allows_it(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        prefetching_keeps_the_contents(env)?;
        let expected = match env.expect_sim().profile() {
            Profile::NoConcurrentManagedAccess => [0, 0],
            Profile::Cuda12_0 => [4, 0],
            _ => [0, 4],
        };
        assert_eq!(
            ["cuMemPrefetchAsync", "cuMemPrefetchAsync_v2"]
                .map(|call| env.expect_sim().calls_to(call)),
            expected
        );
        Ok(())
    })
}

register! {
    both: [
        every_space_holds_its_elements_at_256_byte_boundaries,
        zeros_are_zero_in_reused_memory,
        slices_split_and_chunk_like_the_hosts,
        casts_keep_the_bytes,
        a_part_split_off_outlives_the_rest,
        the_host_views_pinned_and_managed_memory_only,
        prefetching_keeps_the_contents,
    ],
    held: [shared_storage_is_written_in_program_order],
    sim: [
        allocation_works_on_every_profile,
        managed_views_are_refused_without_concurrent_access,
        prefetching_reaches_every_driver_that_allows_it,
    ],
}
