//! Products on machines that lack their usual route: cards with no panel kernel, and programs with no cuBLAS.

use anyhow::{Context, Result};
use cuda_copy::Queue;
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register, skip};
use cuda_sim::Profile;

use super::job::{Call, Job};
use super::published::Release;
use super::types::{ALL, F16, F16_F32, F32, F64};
use crate::queue::support::on;

fn older_cards_multiply_by_other_routes(_: &Env) -> Result<()> {
    // `Profile::Volta` has a cuBLAS that is too new for it.
    let volta = Release([12, 9, 1], (7, 0), false).profile();
    [Profile::Pascal, volta]
        .into_iter()
        .try_for_each(|profile| {
            on(profile, |env, _| {
                let routes = Routes::of(env).context("a simulator")?;
                let queue = Queue::new(&env.device())?;
                for types in [F16, F16_F32, F32, F64] {
                    let listed = |count, shape| Job::new(types, Call::Listed, count, shape);
                    let mixed = Job {
                        runs: (1..6)
                            .flat_map(|m| listed(2, [m, 9, 60 * m]).runs)
                            .collect(),
                        ..listed(1, [1; 3])
                    };
                    for job in [
                        Job::new(types, Call::Single, 1, [9_001, 3, 2]),
                        Job::new(types, Call::Single, 1, [2, 9_001, 3]),
                        Job::new(types, Call::Even, 2, [2, 3, 9_001]),
                        listed(7, [1, 130, 200]),
                        mixed,
                    ] {
                        Job { beta: 1.0, ..job }.check(&queue)?;
                    }
                }
                let others = [Route::Uniform, Route::Mixed, Route::Repack];
                assert!(routes.take().iter().all(|it| others.contains(it)));
                Ok(())
            })
        })
}

fn large_products_need_no_cublas(env: &Env) -> Result<()> {
    let (device, routes) = (env.without_cublas().device(), Routes::of(env));
    if device.abilities().compute_capability < (8, 0) {
        return skip("needs compute capability 8");
    }
    let (queue, side) = (Queue::new(&device)?, env.sim().map_or(1024, |_| 192));
    for &types in ALL.iter().filter(|it| it.plain.is_some()) {
        let of = |call, count, rows| Job::new(types, call, count, [rows, side, side]);
        let mixed = Job {
            runs: [of(Call::Listed, 1, 64).runs, of(Call::Listed, 1, 72).runs].concat(),
            ..of(Call::Listed, 1, 1)
        };
        of(Call::Single, 1, side).check(&queue)?;
        mixed.check(&queue)?;
    }
    if let Some(routes) = routes {
        let mut found = routes.take();
        found.retain(|&it| it != Route::Slices);
        assert_eq!(found, [Route::EvenPanels, Route::MixedPanels]);
    }
    Ok(())
}

register! {
    long: [large_products_need_no_cublas],
    sim: [older_cards_multiply_by_other_routes],
}
