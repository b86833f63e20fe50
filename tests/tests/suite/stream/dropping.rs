//! Dropping memory that the GPU still uses.

use anyhow::Result;
use cuda_copy::{Buffer, Space};
use cuda_copy_tests::{Env, kernels, register};

use super::support::*;

fn dropping_never_waits(env: &Env) -> Result<()> {
    let ([home, other], foreign) = (streams(env), ForeignStream::new(env)?);
    // SAFETY: `foreign` outlives the adopted stream.
    let adopted = unsafe { foreign.adopt(env) }?;
    let (kernel, blas) = (
        suite_kernel(&env.device(), kernels::ADD_U32)?,
        cuda_copy::Queue::from_stream(&other).blas().clone(),
    );
    blas.warm_up()?;
    reserve_slabs(&home)?;
    let (mut result, src) = (
        filled(&home, Space::Device, 0)?,
        filled(&home, Space::Device, 1)?,
    );
    let mut doomed = Vec::new();
    for space in SPACES {
        // More small blocks than are kept as spares.
        for len in [WORDS; 4].into_iter().chain([64; 100]) {
            let allocator = if doomed.len() % 4 == 3 {
                &adopted
            } else {
                &home
            };
            doomed.push(Buffer::<u32>::new(allocator, space, len)?);
        }
    }
    let idle = SPACES.map(|space| filled(&home, space, 0));

    let holds = [&home, &other, &adopted].map(|stream| env.hold(stream));
    for (buffer, user) in doomed
        .iter_mut()
        .zip([&home, &other, &home, &adopted].into_iter().cycle())
    {
        user.fill(buffer, 1)?;
    }
    let (added, timestamp) = (
        add(&other, &kernel, &mut result, &src, 1)?,
        other.timestamp()?,
    );
    drop((doomed, idle, src, kernel, blas, timestamp, other, adopted));
    pending(env, || added.is_ready());
    drop(holds);
    holds_only(&home, &result, 2)
}

fn readers_of_a_dropped_buffer_see_the_old_data(env: &Env) -> Result<()> {
    let [a, b, c] = streams(env);
    reserve_slabs(&a)?;
    for (space, len) in SPACES
        .into_iter()
        .flat_map(|space| [(space, 64), (space, WORDS)])
    {
        let old = upload(&a, space, &vec![1_u32; len])?;
        let [mut of_b, mut of_c] =
            [(); 2].map(|()| Buffer::<u32>::new(&a, Space::Device, len).unwrap());
        let (hold_b, hold_c) = (env.hold(&b), env.hold(&c));
        b.copy(&mut of_b, &old)?;
        c.copy(&mut of_c, &old)?;
        drop(old);
        let refill = || a.fill(&mut Buffer::new(&a, space, len)?, 2_u32)?.wait();
        refill()?;
        // One reader's end is not enough either.
        drop(hold_b);
        b.synchronize()?;
        refill()?;
        drop(hold_c);
        holds_only(&a, &of_b, 1)?;
        holds_only(&a, &of_c, 1)?;
    }
    Ok(())
}

fn dropping_is_safe_and_never_waits_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(dropping_never_waits)?;
    on_every_profile(readers_of_a_dropped_buffer_see_the_old_data)
}

fn a_steady_loop_reuses_its_memory(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let [home, user] = streams(env);
        let step = || {
            for space in SPACES {
                user.fill(Buffer::<u32>::new(&home, space, WORDS)?.slice_mut(..9)?, 1)?
                    .wait()?;
            }
            anyhow::Ok(())
        };
        let reserved =
            || SPACES.map(|space| env.device().pool(space).usage().unwrap().peak_reserved);
        (0..4).try_for_each(|_| step())?;
        let warm = reserved();
        (0..100).try_for_each(|_| step())?;
        assert_eq!(reserved(), warm);
        assert_eq!(
            ["cuMemFreeHost", "cuMemFree_v2"].map(|call| env.expect_sim().calls_to(call)),
            [0, 0]
        );
        Ok(())
    })
}

register! {
    held: [dropping_never_waits, readers_of_a_dropped_buffer_see_the_old_data],
    sim: [dropping_is_safe_and_never_waits_on_every_profile, a_steady_loop_reuses_its_memory],
}
