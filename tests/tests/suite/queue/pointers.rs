//! Tables of addresses for users' own kernels.

use anyhow::Result;
use cuda_copy::{Queue, Space};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::Profile;

use super::support::*;

fn a_table_points_at_slices_of_any_space_in_the_order_given(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let values = noise::<u32>(1, 3000);
    let buffers = SPACES.map(|space| place(&queue, space, &values).unwrap());
    for count in [1, 3, 1000] {
        let targets = (0..count).map(|i| buffers[i % 3].slice(2 * i..2 * i + 5).unwrap());
        let table = queue.pointer_array(targets)?;
        assert_eq!((table.len(), table.is_empty()), (count, false));
        let (mut stacked, dims) = (
            queue.alloc::<u32>(5 * count)?,
            queue.upload(&[count as u64, 5])?,
        );
        // SAFETY: the dims describe the table, its targets and the destination.
        unsafe { launch(&queue, kernels::STACK_U32, (&mut stacked, &table, &dims)) }?;
        let expected: Vec<_> = (0..count).map(|i| &values[2 * i..][..5]).collect();
        same(&queue.to_vec(&stacked)?, &expected.concat());
    }
    Ok(())
}

fn a_launch_fences_every_target_of_its_table(env: &Env) -> Result<()> {
    let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
    load_kernels(&queue)?;
    let values: Vec<_> = (0..6).map(|seed| noise::<u32>(seed, LARGE)).collect();
    let mut targets: Vec<_> = values
        .iter()
        .map(|values| other.upload(values).unwrap())
        .collect();

    // Written targets: the launches wait for the last, and readers of each wait for the launches.
    let hold = hold_buffer(env, &mut targets[5])?;
    let table = queue.pointer_array_mut(&mut targets)?;
    for addend in [1_u32, 10] {
        // SAFETY: the table has six distinct targets of that length.
        unsafe {
            launch(
                &queue,
                kernels::BUMP_EACH,
                (&table, 6_u64, LARGE as u64, addend),
            )
        }?;
    }
    drop(table);
    let downloads: Vec<_> = targets
        .iter()
        .map(|target| other.download(target).unwrap())
        .collect();
    pending(env, downloads[0].fence());
    drop(hold);
    for (download, values) in downloads.into_iter().zip(&values) {
        same(&download.wait()?, &plus(values, 11));
    }

    // Read targets: other readers go on, and writers wait.
    let hold = env.hold(queue.stream());
    let stacked = stack(&queue, &targets.iter().collect::<Vec<_>>(), LARGE)?;
    same(&other.to_vec(&targets[3])?, &plus(&values[3], 11));
    for target in &mut targets {
        pending(env, &other.fill(target, 0)?);
    }
    drop((targets, hold));
    same(&queue.to_vec(&stacked)?, &plus(&values.concat(), 11));
    Ok(())
}

fn a_table_is_only_for_memory_and_launches_of_its_device(_: &Env) -> Result<()> {
    on(Profile::TwoGpusNoPeerAccess, |env, sim| {
        let (here, there) = (Queue::new(&env.device())?, Queue::new(&sim.device(1)?)?);
        let (mut near, far) = (
            place(&here, Space::Pinned, &[0_u32])?,
            there.zeros::<u32>(1)?,
        );
        invalid(here.pointer_array([&near, &far]), &["device 1"]);
        let table = here.pointer_array_mut([&mut near])?;
        // SAFETY: the table has one target of one element.
        let outcome = unsafe { launch(&there, kernels::BUMP_EACH, (&table, 1_u64, 1_u64, 1_u32)) };
        invalid(
            outcome.map_err(|error| error.downcast::<cuda_copy::Error>().unwrap()),
            &["device 0"],
        );
        Ok(())
    })
}

register! {
    both: [a_table_points_at_slices_of_any_space_in_the_order_given],
    held: [a_launch_fences_every_target_of_its_table],
    sim: [a_table_is_only_for_memory_and_launches_of_its_device],
}
