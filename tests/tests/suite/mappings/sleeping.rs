//! What sleeps comes back, at the same addresses.

use anyhow::Result;
use cuda_copy::{Mapping, Queue, Space};
use cuda_copy_tests::data::log_uniform;
use cuda_copy_tests::heap::bytes_kept;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use fastrand::Rng;

use super::*;

fn contents_of_any_length_start_as_zeros_and_survive_sleep(env: &Env) -> Result<()> {
    let (queue, mut rng) = (Queue::new(&env.device())?, Rng::with_seed(0));
    // The last 16 bytes of a granule are not the user's.
    let edges = [
        0,
        1,
        2 * MIB - 17,
        2 * MIB - 16,
        2 * MIB - 15,
        2 * MIB,
        9 * MIB + 1,
    ];
    let drawn = [(); 4].map(|()| log_uniform(&mut rng, 1, 8 * MIB));
    for len in edges.into_iter().chain(drawn) {
        let (mapping, mut bytes) = Mapping::new(&queue, len)?;
        same(&queue.to_vec(&bytes)?, &vec![0; len]);
        queue.write(&mut bytes, &noise(len, len))?;
        mapping.sleep(&queue)?;
        mapping.wake(&queue)?;
        same(&queue.to_vec(&bytes)?, &noise(len, len));
        mapping.discard(&queue)?;
        mapping.wake(&queue)?;
        same(&queue.to_vec(&bytes)?, &vec![0; len]);
    }
    Ok(())
}

fn a_repeated_call_does_nothing_and_a_discard_always_wins(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mapping, parts) = mapped::<2>(&queue, 1000)?;
    let calls = [
        Mapping::wake,
        Mapping::sleep,
        Mapping::sleep,
        Mapping::wake,
        Mapping::wake,
    ];
    calls.iter().try_for_each(|call| call(&mapping, &queue))?;
    hold_their_noise(&queue, &parts)?;
    let calls = [
        Mapping::sleep,
        Mapping::discard,
        Mapping::sleep,
        Mapping::wake,
    ];
    calls.iter().try_for_each(|call| call(&mapping, &queue))?;
    same(&queue.to_vec(&parts[1])?, &[0; 1000]);
    Ok(())
}

fn a_graph_gives_the_same_bits_after_waking(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        let (mapping, bytes) = Mapping::new(&queue, 4 * 3 * SQUARE)?;
        let parts = bytes.cast::<f32>()?.into_parts(&[SQUARE; 3])?;
        let [mut weights, mut copied, mut product] = parts.try_into().unwrap();
        let values = noise::<u16>(0, SQUARE)
            .into_iter()
            .map(|it| f32::from(it) / 7e4);
        queue.write(&mut weights, &Vec::from_iter(values))?;
        let (graph, _) = queue.capture(|q| {
            q.fill(&mut product, 1.0)?;
            q.copy(&mut copied, &weights)?;
            let (a, b) = (weights.matrix(SIDE, SIDE)?, copied.matrix(SIDE, SIDE)?);
            q.gemm(1.0, a, b, 1.0, product.matrix_mut(SIDE, SIDE)?)
        })?;
        drop((weights, copied));
        queue.replay(&graph)?;
        let expected = queue.to_vec(&product)?;
        assert!(expected.iter().all(|&it| it > 2.0));

        for _ in 0..2 {
            queue.fill(&mut product, 0.0)?;
            mapping.sleep(&queue)?;
            invalid(queue.replay(&graph), ASLEEP);
            // This may take the memory that the mapping had.
            let _other = Mapping::new(&queue, 4 * 3 * SQUARE)?;
            mapping.wake(&queue)?;
            queue.replay(&graph)?;
            same(&queue.to_vec(&product)?, &expected);
        }
        Ok(())
    })
}

fn sleeping_frees_the_device_and_waking_the_host(env: &Env) -> Result<()> {
    const LEN: usize = 64 * MIB;
    let (device, queue) = (env.device(), Queue::new(&env.device())?);
    let (mapping, _bytes) = Mapping::new(&queue, LEN)?;
    mapping.sleep(&queue).and_then(|()| mapping.wake(&queue))?;
    let awake = device.free_memory()?;
    let (kept, slept) = bytes_kept(|| mapping.sleep(&queue));
    slept?;
    // Other processes may be using a GPU.
    assert!(env.sim().is_none() || device.free_memory()? >= awake + LEN);
    let (freed, woken) = bytes_kept(|| mapping.wake(&queue));
    woken?;
    assert!(
        kept >= LEN as isize * 9 / 10 && freed <= -(LEN as isize) * 9 / 10,
        "{kept}, {freed}"
    );
    Ok(())
}

fn the_last_holder_unmaps_in_any_order(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), Queue::new(&env.device())?);
    let live = || sim.usage().live_bytes(Space::Device);
    let before = live();
    for seed in 0..16 {
        let (mapping, [mut first, second]) = mapped(&queue, 100)?;
        let (graph, _) = queue.capture(|q| q.copy(&mut first, &second))?;
        queue.replay(&graph)?;
        let is_asleep = seed % 4 == 0;
        if is_asleep {
            mapping.sleep(&queue)?;
        }
        let mut holders: [Box<dyn Send>; 4] = [
            Box::new(mapping),
            Box::new(first),
            Box::new(second),
            Box::new(graph),
        ];
        Rng::with_seed(seed).shuffle(&mut holders);
        for holder in holders {
            assert_eq!(live() > before, !is_asleep);
            drop(holder);
        }
        queue.synchronize()?;
        queue.device().pool(Space::Device).trim()?;
        assert_eq!(live(), before);
    }
    Ok(())
}

fn it_works_on_every_machine_that_maps_memory(_: &Env) -> Result<()> {
    let able = Profile::ALL
        .iter()
        .filter(|&&it| it != Profile::NoMemoryPools);
    able.copied().try_for_each(|it| {
        on(it, |env, _| {
            a_repeated_call_does_nothing_and_a_discard_always_wins(env)
        })
    })
}

fn another_device_reaches_it_by_copies_only(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, _| {
        let [near, far] = [0, 1].map(|it| Queue::new(&env.platform().device(it).unwrap()).unwrap());
        far.device().enable_peer_access(near.device())?;
        let (mapping, [part]) = mapped(&near, LARGE)?;
        invalid(
            far.stream().operation().read(&part),
            &["copy it over, since"],
        );
        let copy = far.copy_to(Space::Device, &part)?;
        for call in [Mapping::sleep, Mapping::discard, Mapping::wake] {
            invalid(call(&mapping, &far), &["device 0", "device 1"]);
        }
        mapping.discard(&near)?;
        hold_their_noise(&far, &[copy])
    })
}

register! {
    both: [
        contents_of_any_length_start_as_zeros_and_survive_sleep,
        a_repeated_call_does_nothing_and_a_discard_always_wins,
        a_graph_gives_the_same_bits_after_waking,
        sleeping_frees_the_device_and_waking_the_host,
    ],
    sim: [
        the_last_holder_unmaps_in_any_order,
        it_works_on_every_machine_that_maps_memory,
        another_device_reaches_it_by_copies_only,
    ],
}
