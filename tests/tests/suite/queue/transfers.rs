//! Single transfers between ordinary memory and buffers.

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, QueueOptions, Space};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Profile, Sim};

use super::support::*;

/// Sends `len` bytes to `offset` of a buffer and fetches them, with guard bytes on both sides.
fn round_trip(queue: &Queue, space: Space, offset: usize, len: usize) -> Result<()> {
    let source = noise::<u8>(len, offset + len);
    let mut expected = vec![0xA5; offset + len + 64];
    let mut buffer = place(queue, space, &expected)?;
    let range = offset..offset + len;
    queue.write(buffer.slice_mut(range.clone())?, &source[offset..])?;
    expected[range.clone()].copy_from_slice(&source[offset..]);
    same(&queue.to_vec(&buffer)?, &expected);

    let mut host = vec![0xA5; expected.len()];
    queue.read(&mut host[range.clone()], buffer.slice(range)?)?;
    same(&host, &expected);
    Ok(())
}

fn any_number_of_workers_moves_the_same_bytes(env: &Env) -> Result<()> {
    for workers in [0, 1, 2, 7, 24] {
        let queue = QueueOptions::new().workers(workers).open(&env.device())?;
        round_trip(&queue, Space::Device, 3, 2 * MIB + 12_345)?;
    }
    Ok(())
}

fn sizes_around_a_chunk_arrive_whole_in_every_space(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    for space in SPACES {
        for len in [
            1, 63, 511, 512, 513, 999, 1000, 1001, 4095, 4096, 4097, 20_011,
        ] {
            round_trip(&queue, space, len % 17, len)?;
        }
    }
    Ok(())
}

fn sizes_around_the_default_thresholds_arrive_whole(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let thresholds = [16 << 10, 32 << 10, 64 << 10, 256 << 10, MIB];
    let around = thresholds.into_iter().flat_map(|it| it - 1..=it + 1);
    for len in around.chain([9 * MIB + 31]) {
        round_trip(&queue, Space::Device, len % 13, len)?;
    }
    Ok(())
}

fn elements_need_not_fit_a_chunk(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    let (odd, wide) = (noise::<[u8; 3]>(1, 5000), noise::<[u64; 1024]>(2, 3));
    same(&queue.to_vec(&queue.upload(&odd)?)?, &odd);
    same(&queue.to_vec(&queue.upload(&wide)?)?, &wide);
    Ok(())
}

fn settings_of_zero_still_move_the_bytes(env: &Env) -> Result<()> {
    let options = QueueOptions::new()
        .staging_cap(0)
        .chunk_size(0)
        .large_from(0);
    round_trip(&options.open(&env.device())?, Space::Device, 1, 40)
}

fn every_profile_moves_the_same_bytes_without_ordinary_memory(_: &Env) -> Result<()> {
    Profile::ALL.iter().try_for_each(|&profile| {
        on(profile, |env, sim| {
            let queue = miniature().open(&env.device())?;
            for space in SPACES {
                round_trip(&queue, space, 5, 100)?;
                round_trip(&queue, space, 5, 10_000)?;
            }
            assert_eq!(sim.usage().pageable_async_copies(), 0);
            Ok(())
        })
    })
}

fn copy_and_download_work_between_all_spaces(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for len in [1000, LARGE + 1] {
        let values = noise::<u32>(len, len);
        for from in SPACES {
            let src = place(&queue, from, &values)?;
            same(&queue.download(&src)?.wait()?, &values);
            for to in SPACES {
                let mut dst = Buffer::zeros(queue.stream(), to, len)?;
                queue.copy(&mut dst, &src)?;
                same(&queue.to_vec(&dst)?, &values);
            }
        }
    }
    Ok(())
}

fn zeros_clears_reused_memory(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    queue.fill(&mut queue.alloc(1000)?, u32::MAX)?;
    same(&queue.to_vec(&queue.zeros::<u32>(1000)?)?, &[0; 1000]);
    Ok(())
}

fn a_write_survives_the_change_of_its_source(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    for len in [100, 3 * LARGE] {
        let (mut source, mut buffer) = (noise::<u32>(1, len), queue.alloc(len)?);
        let hold = hold_buffer(env, &mut buffer)?;
        let written = queue.write(&mut buffer, &source)?;
        source.fill(0);
        pending(env, &written);
        drop(hold);
        same(&queue.to_vec(&buffer)?, &noise(1, len));
    }
    Ok(())
}

fn unequal_lengths_are_refused(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut three, four) = (queue.upload(&[7_u32; 3])?, queue.zeros::<u32>(4)?);
    invalid(
        queue.write(&mut three, &[0; 4]),
        &["3 elements but the host slice has 4"],
    );
    invalid(
        queue.read(&mut [0; 2], &three),
        &["3 elements but the host slice has 2"],
    );
    invalid(queue.copy(&mut three, &four), &["4"]);
    invalid(queue.zeros::<u64>(usize::MAX / 4), &[""]);
    same(&queue.to_vec(&three)?, &[7; 3]);
    Ok(())
}

fn the_batch_call_is_used_where_the_driver_has_it_unless_forbidden(_: &Env) -> Result<()> {
    for profile in [Profile::Cuda13, Profile::Cuda12_8, Profile::Cuda12_0] {
        for allowed in [true, false] {
            on(profile, |env, sim| {
                env.device().allow_batch_copy(allowed);
                let queue = Queue::new(&env.device())?;
                round_trip(&queue, Space::Device, 0, 100)?;
                round_trip(&queue, Space::Device, 0, 2 * MIB)?;
                let expected = allowed && profile != Profile::Cuda12_0;
                assert_eq!(batch_calls(sim) > 0, expected);
                assert_eq!(sim.calls_to("cuMemcpyAsync") > 0, !expected);
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn a_transfer_of_ten_times_the_cap_stays_near_it(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .staging_cap(2 * MIB)
        .open(&env.device())?;
    let values = noise::<u8>(1, 20 * MIB + 1);
    let mut host = vec![0; values.len()];
    queue.read(&mut host, &queue.upload(&values)?)?;
    same(&host, &values);
    if let Some(sim) = env.sim() {
        let peak = sim.usage().peak_bytes(Space::Pinned);
        assert!(peak <= 4 * MIB, "{peak} bytes were pinned");
    }
    Ok(())
}

fn a_gibibyte_goes_through_where_only_64_mib_can_be_pinned(_: &Env) -> Result<()> {
    simulate(Sim::builder().pinned_limit(64 * MIB).build(), |env| {
        let queue = Queue::new(&env.device())?;
        // Untouched pages cost the host nothing, so only a byte here and there is set.
        let mut host = vec![0_u8; 1024 * MIB];
        let marks = || (0..1024 * MIB).step_by(MIB - 7).zip((1..=255).cycle());
        marks().for_each(|(at, mark)| host[at] = mark);
        let buffer = queue.upload(&host)?;
        for start in [0, 470 * MIB, 944 * MIB] {
            let range = start..start + 80 * MIB;
            same(&queue.to_vec(buffer.slice(range.clone())?)?, &host[range]);
        }
        assert!(env.expect_sim().usage().peak_bytes(Space::Pinned) <= 64 * MIB);

        let error = Buffer::<u8>::new(queue.stream(), Space::Pinned, 128 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().starts_with("out of pinned"), "{error}");
        Ok(())
    })
}

fn transfers_shrink_their_chunks_where_less_than_one_can_be_pinned(_: &Env) -> Result<()> {
    simulate(Sim::builder().pinned_limit(MIB / 4).build(), |env| {
        let queue = Queue::new(&env.device())?;
        round_trip(&queue, Space::Device, 1, 3 * MIB)?;
        let values = noise::<u8>(1, 3 * MIB);
        let mut buffer = queue.zeros(values.len())?;
        queue.write_many(&mut buffer, [(0, &values[..MIB]), (MIB, &values[MIB..])])?;
        same(&queue.to_vec(&buffer)?, &values);
        Ok(())
    })
}

register! {
    both: [
        any_number_of_workers_moves_the_same_bytes,
        sizes_around_a_chunk_arrive_whole_in_every_space,
        sizes_around_the_default_thresholds_arrive_whole,
        elements_need_not_fit_a_chunk,
        settings_of_zero_still_move_the_bytes,
        copy_and_download_work_between_all_spaces,
        zeros_clears_reused_memory,
        unequal_lengths_are_refused,
        a_transfer_of_ten_times_the_cap_stays_near_it,
    ],
    held: [a_write_survives_the_change_of_its_source],
    sim: [
        every_profile_moves_the_same_bytes_without_ordinary_memory,
        the_batch_call_is_used_where_the_driver_has_it_unless_forbidden,
        a_gibibyte_goes_through_where_only_64_mib_can_be_pinned,
        transfers_shrink_their_chunks_where_less_than_one_can_be_pinned,
    ],
}
