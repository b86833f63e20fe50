//! Nothing to do, any order of drops, and any thread.

use std::any::Any;
use std::thread;

use anyhow::Result;
use cuda_copy::{Buffer, Pod, Queue, Slice, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Sim;

use super::products::{Case, Placement};
use super::support::*;

/// Makes every call with `host`, which has no bytes.
fn do_nothing<T: Pod + Send + Sync>(queue: &Queue, host: &[T]) -> Result<()> {
    let len = host.len();
    let (mut dst, src) = (queue.zeros::<T>(len)?, queue.upload(host)?);
    let blocks = || (0..len).map(|i| (i, len - 1 - i));
    for fence in [
        queue.write(&mut dst, host)?,
        queue.write_with(&mut dst, |_, _| {
            Err(anyhow::anyhow!("there is nothing to fill"))
        })?,
        queue.write_many(&mut dst, [(0, host), (len, &[])])?,
        queue.fill(&mut dst, T::zeroed())?,
        queue.copy(&mut dst, &src)?,
        queue.copy_many([(&mut dst, &src)])?,
        queue.copy_blocks(&mut dst, &src, 1, blocks())?,
        queue.copy_blocks(&mut dst, &src, 0, blocks())?,
        queue.copy_blocks_within(&mut dst, 1, blocks())?,
    ] {
        assert!(fence.is_ready()?);
    }
    queue.read(&mut host.to_vec(), &src)?;
    for space in SPACES {
        queue.move_to(space, &mut dst)?;
        assert_eq!(queue.edit(&mut dst, |elements| elements.len())?, len);
        assert_eq!(queue.to_vec(&dst)?.len(), len);
    }
    assert_eq!(queue.download(&src)?.wait()?.len(), len);
    assert_eq!(queue.download_many([&src, &src])?.wait()?.len(), 2 * len);
    assert_eq!(queue.upload_many([host, host])?[1].len(), len);
    assert!(queue.upload_many::<T, [T]>([])?.is_empty());
    assert!(queue.pointer_array([] as [Slice<T>; 0])?.is_empty());
    Ok(())
}

fn zero_lengths_and_zero_sized_elements_reach_no_driver_call(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (ones, mut empty) = (queue.upload(&[1.0_f32; 12])?, queue.alloc::<f32>(0)?);
    let none = queue.alloc::<f32>(0)?;
    let calls = env.sim().map(Sim::calls);
    do_nothing::<u32>(&queue, &[])?;
    do_nothing(&queue, &[(); 5])?;
    do_nothing(&queue, &[[0_u64; 0]; 5])?;
    // m, n and the batch's size are zero in turn.
    queue.gemm_batched(
        1.0,
        none.matrices(0, 2)?,
        ones.matrices(2, 2)?,
        0.0,
        empty.matrices_mut(0, 2)?,
    )?;
    queue.gemm_batched(
        1.0,
        ones.matrices(2, 2)?,
        none.matrices(2, 0)?,
        0.0,
        empty.matrices_mut(2, 0)?,
    )?;
    queue.gemm_batched(
        1.0,
        none.matrices(2, 6)?,
        ones.matrices(6, 2)?,
        0.0,
        empty.matrices_mut(2, 2)?,
    )?;
    assert_eq!(env.sim().map(Sim::calls), calls);
    Ok(())
}

/// Leaves work in flight, drops everything in the order that `seed` picks, and checks a result.
fn drop_in_some_order(device: cuda_copy::Device, seed: usize) -> Result<()> {
    let (queue, values) = (miniature().open(&device)?, noise::<u32>(seed, 1000));
    let mut batch = Case::new(4, [4; 3], Placement::Scattered).upload::<f32, f32>(&queue)?;
    let product = batch.multiply(&queue)?;
    let buffer = queue.upload(&values)?;
    let managed = queue.copy_to(Space::Managed, &buffer)?;
    let download = queue.download(&managed)?;
    let mut things: Vec<Box<dyn Any>> = vec![
        Box::new(queue.stream().clone()),
        Box::new(queue.blas().clone()),
        Box::new(queue.download(&buffer)?),
        Box::new((&queue).into_future()),
        Box::new(device),
        Box::new(queue),
        Box::new(batch),
        Box::new(product),
        Box::new(buffer),
        Box::new(managed),
    ];
    fastrand::Rng::with_seed(seed as u64).shuffle(&mut things);
    let later = things.split_off(seed % 11);
    drop(things);
    same(&download.wait()?, &values);
    drop(later);
    Ok(())
}

fn everything_may_be_dropped_in_any_order(env: &Env) -> Result<()> {
    (0..33).try_for_each(|seed| match env.sim() {
        // The device is the last handle to its machine, which judges leaks as it goes.
        Some(_) => {
            let device = Sim::builder().seed(seed as u64).build().device(0)?;
            drop_in_some_order(device, seed)
        }
        None => drop_in_some_order(env.device(), seed),
    })
}

fn dropping_a_busy_queue_does_not_wait_and_its_work_completes(env: &Env) -> Result<()> {
    let (queue, values) = (warm_queue(env)?, noise::<u32>(1, LARGE));
    queue.blas().warm_up()?;
    let hold = env.hold(queue.stream());
    let mut buffer = queue.zeros(LARGE)?;
    queue.write(&mut buffer, &values)?;
    let download = queue.download(&buffer)?;
    drop((queue, buffer));
    pending(env, download.fence());
    drop(hold);
    same(&download.wait()?, &values);
    Ok(())
}

fn four_threads_create_copy_multiply_and_drop_in_turn(env: &Env) -> Result<()> {
    fn elsewhere<T: Send>(work: impl FnOnce() -> cuda_copy::Result<T> + Send) -> Result<T> {
        Ok(on_another_thread(work)?)
    }

    let (queue, mut a, mut c): (_, Buffer<f32>, Buffer<f32>) = elsewhere(|| {
        let queue = Queue::new(&env.device())?;
        Ok((queue.clone(), queue.alloc(128)?, queue.alloc(128)?))
    })?;
    elsewhere(|| queue.write(&mut a, &[3.0; 128]))?;
    let download = elsewhere(|| {
        queue.gemm_batched(
            1.0,
            a.matrices(8, 8)?.rev(),
            a.matrices(8, 8)?,
            0.0,
            c.matrices_mut(8, 8)?,
        )?;
        queue.download(&c)
    })?;
    thread::spawn(|| drop((queue, a, c))).join().unwrap();
    same(&download.wait()?, &[72.0; 128]);
    Ok(())
}

register! {
    both: [
        zero_lengths_and_zero_sized_elements_reach_no_driver_call,
        everything_may_be_dropped_in_any_order,
        four_threads_create_copy_multiply_and_drop_in_turn,
    ],
    held: [dropping_a_busy_queue_does_not_wait_and_its_work_completes],
}
