//! Random calls against a reference on the host.

use anyhow::{Context, Result};
use cuda_copy::{Output, Queue};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;
use fastrand::Rng;

use super::case::Case;
use super::draw;
use crate::model::setting;
use crate::queue::products::for_every_type;
use crate::queue::support::on;

fn sweep<I: Real, O: Real + Output<I>>(env: &Env, draw: fn(&mut Rng, usize) -> Case) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (cases, budget) = match env.sim() {
        Some(_) => (40, 20_000),
        None => (200, 20_000_000),
    };
    for case in 0..setting("CUDA_TEST_PRODUCTS", cases)? {
        let seed = u64::from(case) << 8 | (16 * size_of::<I>() + size_of::<O>()) as u64;
        draw(&mut Rng::with_seed(seed), budget)
            .check::<I, O>(&queue)
            .with_context(|| format!("case {case}"))?;
    }
    Ok(())
}

fn routed_rows_match_the_reference_whatever_the_ids(env: &Env) -> Result<()> {
    let env = env.without_cublas();
    for_every_type!(sweep(env, draw::routed));
    Ok(())
}

fn indexed_sums_match_the_reference_whatever_the_indices(env: &Env) -> Result<()> {
    let env = env.without_cublas();
    for_every_type!(sweep(env, draw::indexed));
    Ok(())
}

fn both_calls_work_on_cards_before_and_after_hopper(_: &Env) -> Result<()> {
    for profile in [Profile::Pascal, Profile::Blackwell] {
        on(profile, |env, _| {
            for_every_type!(sweep(env, draw::routed));
            for_every_type!(sweep(env, draw::indexed));
            Ok(())
        })?;
    }
    Ok(())
}

register! {
    both: [
        routed_rows_match_the_reference_whatever_the_ids,
        indexed_sums_match_the_reference_whatever_the_indices,
    ],
    sim: [both_calls_work_on_cards_before_and_after_hopper],
}
