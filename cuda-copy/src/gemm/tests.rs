//! Plans for batches too large for the simulator to run.

use cuda_copy_kernels::gemm::{Division, Gpu, Kind, Levels, Product, Scaling, Shape, Uniform};

use super::estimate::Card;
use super::group::{Description, Group, Places};
use super::plan::{Entries, Means, Ours, Plan, Planner};
use super::{element_bytes, fold, input_of};
use crate::device::Speeds;
use crate::{GemmElement, Output, Result, bf16, f16};

const FIRST: [u64; 3] = [1 << 40, 2 << 40, 3 << 40];
const SCRATCH: u64 = 4 << 40;
const H200: Card = Card {
    gpu: Gpu {
        major: 9,
        multiprocessors: 132,
        shared_bytes: 227 << 10,
    },
    speeds: Speeds {
        megahertz: 1980,
        megabytes_a_second: 4_814_000,
        f64_slowdown: 2,
    },
};

/// Everything loads, and cuBLAS is as given.
struct Machine(Option<bool>);

impl Means for Machine {
    fn load(&mut self, _: Kind) -> Result<()> {
        Ok(())
    }

    fn grouped_call(&mut self) -> Option<bool> {
        self.0
    }

    fn scratch(&mut self, _: u64) -> Result<u64> {
        Ok(SCRATCH)
    }
}

/// A card without the panel kernel.
const VOLTA: Card = Card {
    gpu: Gpu {
        major: 7,
        multiprocessors: 80,
        shared_bytes: 96 << 10,
    },
    ..H200
};

fn planner<T: GemmElement>(card: Card) -> Planner {
    Planner {
        input: input_of::<T>(),
        scaling: Scaling::real(1.0, 0.0, size_of::<T>() as u32),
        tf32: false,
        card,
    }
}

fn plan_on<T: GemmElement + Output<T>>(
    card: Card,
    cublas: Option<bool>,
    description: Description,
) -> Plan {
    planner::<T>(card)
        .plan::<T, T>(description, &mut Machine(cublas))
        .unwrap()
}

fn plan<T: GemmElement + Output<T>>(description: Description) -> Plan {
    plan_on::<T>(H200, Some(true), description)
}

fn dense(mnk @ [_, n, k]: [u32; 3]) -> Shape {
    let strides = [[k, 1], [n, 1], [n, 1]];
    Shape::new(mnk, strides)
}

fn spaced(shape: Shape, steps: [u32; 3], count: usize) -> Description {
    let places = Places::Even {
        first: FIRST,
        steps,
        count,
    };
    Description::Uniform(Group { shape, places })
}

fn cubes(side: u32, count: usize) -> Description {
    even([side; 3], count)
}

fn one(mnk: [u32; 3]) -> Description {
    spaced(dense(mnk), [0; 3], 1)
}

fn even(mnk @ [m, n, k]: [u32; 3], count: usize) -> Description {
    spaced(dense(mnk), [m * k, k * n, m * n], count)
}

/// `gemm` skips the plan for a plain call, so the two must agree.
#[test]
fn a_plain_call_is_what_the_plan_would_be() {
    fn check<T: GemmElement + Output<T>>(random: &mut fastrand::Rng) -> bool {
        let card = [H200, VOLTA][random.usize(..2)];
        let mnk @ [m, n, k] = [(); 3].map(|()| 2_f32.powf(13.0 * random.f32()) as u32);
        let strides = [[m, k], [k, n], [m, n]].map(|[rows, cols]| match random.u8(..8) {
            0 => [2 * cols, 2],
            1..4 => [1, rows],
            _ => [cols + random.u32(..2), 1],
        });
        let group = Group {
            shape: Shape::new(mnk, strides),
            places: Places::one(FIRST.map(|it| it + random.u64(..2) * size_of::<T>() as u64)),
        };
        let is_plain = planner::<T>(card)
            .plain_call::<T, T>(&group)
            .unwrap()
            .is_some();
        let plan = plan_on::<T>(card, Some(true), Description::Uniform(group.clone()));
        let is_alone = plan.ours.is_none() && plan.alone[..] == [group.clone()];
        assert_eq!(is_plain, is_alone, "{group:?}");
        is_plain
    }
    let random = &mut fastrand::Rng::with_seed(1);
    let draws = (0..1000).flat_map(|_| {
        [
            check::<f16>(random),
            check::<f32>(random),
            check::<f64>(random),
        ]
    });
    assert!((300..2700).contains(&draws.filter(|&is_plain| is_plain).count()));
}

#[derive(Debug, PartialEq)]
enum Route {
    Uniform,
    Panels,
    Slices,
    Cublas,
}

fn route(plan: Plan) -> Route {
    assert_eq!(
        plan.ours.is_none(),
        plan.alone.len() + plan.together.len() > 0
    );
    match plan.ours {
        Some(Ours::Uniform(_)) => Route::Uniform,
        Some(Ours::Panels(it)) if it.partial_sums() > 0 => Route::Slices,
        Some(Ours::Panels(_)) => Route::Panels,
        None => Route::Cublas,
    }
}

/// In each of these, the route is several times faster than the next on an H200.
#[test]
fn each_kind_of_batch_takes_its_route() {
    let routes = |batch: &dyn Fn() -> Description| {
        [plan::<f16>, plan::<bf16>, plan::<f32>, plan::<f64>].map(|plan| route(plan(batch())))
    };
    assert_eq!(routes(&|| cubes(3, 1 << 20)), [const { Route::Uniform }; 4]);
    assert_eq!(
        routes(&|| even([5, 3, 3001], 4000)),
        [const { Route::Panels }; 4]
    );
    assert_eq!(
        routes(&|| one([1 << 25, 2, 1])),
        [const { Route::Panels }; 4]
    );
    assert_eq!(
        routes(&|| one([2, 1 << 25, 1])),
        [const { Route::Panels }; 4]
    );
    assert_eq!(
        routes(&|| even([5, 7, 100_001], 3)),
        [const { Route::Slices }; 4]
    );
    for side in [2048, 4097, 16_384] {
        assert_eq!(routes(&|| one([side; 3])), [const { Route::Cublas }; 4]);
    }
}

#[test]
fn a_route_that_cannot_be_had_leaves_the_next() {
    let tall = || one([1 << 25, 2, 1]);
    assert_eq!(
        route(plan_on::<f16>(VOLTA, Some(true), tall())),
        Route::Cublas
    );
    assert_eq!(
        route(plan_on::<f16>(H200, None, one([4096; 3]))),
        Route::Panels
    );
    assert_eq!(
        route(plan_on::<f64>(VOLTA, None, cubes(48, 1 << 20))),
        Route::Uniform
    );
}

#[test]
fn a_shared_operand_folds_only_where_that_is_faster_and_within_31_bits() {
    let rows = |[m, n, k]: [u32; 3], count| {
        plan::<bf16>(spaced(dense([m, n, k]), [m * k, 0, m * n], count))
    };
    let Some(Ours::Panels(geometry)) = rows([1, 45, 301], 1 << 18).ours else {
        panic!("the panel kernel does not take the rows");
    };
    assert_eq!(geometry.parameter.first.shape, dense([1 << 18, 45, 301]));
    assert_eq!(
        rows([2, 15_360, 5120], 384).alone[0].shape,
        dense([768, 15_360, 5120])
    );
    assert_eq!(
        rows([16, 15_360, 5120], 100_000).alone[0].places.count(),
        100_000
    );
}

/// The last unit of a block is where the kernel's division would go wrong first.
fn assert_divisions_are_exact(batch: &Uniform) {
    for operand in batch.operands.iter().filter(|it| it.unit_bytes > 0) {
        for Division { extents, units, .. } in operand.divisions {
            extents
                .into_iter()
                .fold(units.saturating_sub(1), |rest, extent| {
                    assert!(
                        units == 0 || extent.split(rest) == (rest / extent.value, extent.value - 1)
                    );
                    extent.split(rest).0
                });
        }
    }
}

#[test]
fn the_uniform_kernel_divides_exactly_up_to_its_largest_matrix() {
    let taken = (150..260).filter_map(|k| {
        let mut shape = dense([1, 243, k]);
        shape.strides[1] = [486, 2];
        match plan_on::<bf16>(H200, None, spaced(shape, [k, 486 * k, 243], 200)).ours? {
            Ours::Uniform(it) => Some(it.parameter),
            Ours::Panels(_) => panic!("B has no lines"),
        }
    });
    let count = taken.inspect(assert_divisions_are_exact).count();
    assert!((1..110).contains(&count), "it took {count}");
}

#[test]
fn the_largest_sides_of_many_shapes_may_be_of_different_products() {
    let most = i32::MAX as u32;
    let products = [[1, 1, most - 1], [most, 2, 1]].map(|mnk| Product::new(dense(mnk), FIRST));
    if let Some(Ours::Panels(it)) =
        plan_on::<f64>(H200, None, Description::Mixed(products.into())).ours
    {
        assert!(it.partial_sums() <= 1 << 24);
    }
}

#[test]
fn sides_of_up_to_32_never_go_to_cublas() {
    for (card, count) in [H200, VOLTA]
        .into_iter()
        .flat_map(|it| [(it, 1), (it, 1 << 20)])
    {
        for steps in [[1024; 3], [1024, 0, 1024]] {
            let batch = spaced(dense([32; 3]), steps, count);
            assert_ne!(
                route(plan_on::<f64>(card, Some(true), batch)),
                Route::Cublas
            );
        }
    }
}

#[test]
fn small_shapes_stay_in_one_launch_beside_a_fold_and_a_large_product() {
    let at = |index: u32| FIRST.map(|at| at + (u64::from(index) << 20));
    let small = |it| Product::new(dense([2 + it % 10, 2 + it / 10 % 10, 2 + it / 100]), at(it));
    let mut products = Vec::from_iter((0..1000).map(small));
    let [a, b, c] = at(1000);
    products.extend([0, 32].map(|it| Product::new(dense([4; 3]), [a + it, b, c + it])));
    products.push(Product::new(dense([256; 3]), at(1001)));
    products[1002].shape.strides[0] = [1, 256];
    let plan = plan::<bf16>(Description::Mixed(products));
    assert_eq!((plan.mixed.len(), plan.alone.len()), (1001, 1));
}

/// Sides, strides and counts go up to what a call accepts, and the arithmetic is checked.
#[test]
fn any_batch_gets_a_plan_that_fits_the_card() {
    let (mut rng, mut panels) = (fastrand::Rng::with_seed(2), 0);
    for _ in 0..20_000 {
        let mut size = |bits: u32| {
            let (bits, is_odd) = (rng.u32(..=bits), rng.bool());
            (rng.u32(..1 << 31) >> (31 - bits)).max(1) | u32::from(is_odd)
        };
        let bits = [8, 14, 31][size(4) as usize % 3];
        let mut product = || {
            let mut shape = dense([size(bits), size(bits), size(bits) - size(1)]);
            for operand in 0..3 {
                let [rows, columns] = shape.extents()[operand].map(|it| it.max(1));
                let padded =
                    |length: u32, padding: u32| (length + padding - 1).min(i32::MAX as u32);
                shape.strides[operand] = match size(2) % 2 {
                    0 => [padded(columns, size(4)), 1],
                    _ => [1, padded(rows, size(bits))],
                };
            }
            Product::new(shape, FIRST.map(|at| at + 8 * u64::from(size(3))))
        };
        let (first, second) = (product(), product());
        let description = match size(3) % 4 {
            0 => Description::Mixed(vec![first, second]),
            _ => spaced(
                first.shape,
                [size(31), size(31), size(31)],
                (size(bits) as usize) << size(1),
            ),
        };
        let mut card = H200;
        card.gpu.multiprocessors = size(8);
        card.gpu.shared_bytes = [99 << 10, 227 << 10][size(2) as usize % 2];
        let plan = [plan_on::<f16>, plan_on::<f32>, plan_on::<f64>][size(4) as usize % 3];
        let (threads, shared_bytes) = match plan(card, None, description).ours {
            Some(Ours::Uniform(it)) => {
                assert_divisions_are_exact(&it.parameter);
                (it.threads, it.shared_bytes)
            }
            Some(Ours::Panels(it)) => {
                panels += 1;
                assert!(
                    it.grid[0] <= i32::MAX as u32 && it.grid[1] <= 65_535,
                    "{it:?}"
                );
                (it.threads, it.shared_bytes)
            }
            None => continue,
        };
        assert!(threads <= 256 && shared_bytes <= card.gpu.shared_bytes);
    }
    assert!(panels > 5000, "only {panels} went to the panel kernel");
}

#[test]
fn a_remembered_route_is_the_one_that_a_new_thread_finds() {
    let launch = |mnk @ [m, n, k]: [u32; 3], first| {
        let places = Places::Even {
            first,
            steps: [m * k, k * n, m * n],
            count: 500,
        };
        let shape = dense(mnk);
        format!(
            "{:?}",
            plan::<f16>(Description::Uniform(Group { shape, places })).ours
        )
    };
    for mnk in [[4, 8, 8], [8, 4, 8], [3, 200, 900], [200, 3, 900]] {
        for offset in [0, 2, 16, 18, 4096] {
            let first = FIRST.map(|at| at + offset);
            let fresh = std::thread::spawn(move || launch(mnk, first));
            assert_eq!(launch(mnk, first), fresh.join().unwrap());
        }
    }
}

#[test]
fn runs_of_unequal_length_fold_only_into_one_launch_or_call() {
    let tokens = || {
        let experts = [0, 0, 0, 1, 1, 2, 2, 2, 2].into_iter().zip(0..);
        let at = |(expert, row): (u64, u64)| {
            [
                FIRST[0] + row * 1024,
                FIRST[1] + (expert << 20),
                FIRST[2] + row * 1024,
            ]
        };
        let (shape, places) = (
            dense([1, 512, 512]),
            Places::Listed(experts.map(at).collect()),
        );
        Description::Uniform(Group { shape, places })
    };
    let Entries::Products(products) = plan_on::<bf16>(H200, None, tokens()).entries else {
        panic!("the runs are not folded");
    };
    let rows = products.iter().map(|it| it.shape.mnk[1]);
    assert_eq!(Vec::from_iter(rows), [3, 2, 4]);
    let rows = Vec::from_iter(
        plan_on::<bf16>(VOLTA, Some(true), tokens())
            .together
            .iter()
            .map(|it| it.shape.mnk[0]),
    );
    assert_eq!(rows, [3, 2, 4]);
    let without = plan_on::<bf16>(VOLTA, Some(false), tokens());
    assert_eq!(
        (without.alone.len(), without.alone[0].places.count()),
        (1, 9)
    );
}

#[test]
fn a_shape_with_much_work_keeps_a_call_of_its_own() {
    let product = |m: u32| {
        Product::new(
            dense([m, 4096, 1024]),
            FIRST.map(|at| at + (u64::from(m) << 26)),
        )
    };
    let plan = plan::<bf16>(Description::Mixed([1, 4096, 2, 3].map(product).to_vec()));
    assert_eq!((plan.alone[0].shape.mnk[0], plan.together.len()), (4096, 3));
}

#[test]
fn a_matrix_that_is_listed_often_is_repacked_once() {
    let at = |index: u64| {
        [
            FIRST[0] + index % 2 * (1 << 20) + 4,
            FIRST[1] + (index << 20),
            FIRST[2] + (index << 20),
        ]
    };
    let (shape, places) = (dense([256; 3]), Places::Listed((0..50).map(at).collect()));
    let listed = Description::Uniform(Group { shape, places });
    let repacking = plan_on::<f32>(VOLTA, Some(true), listed).repacking;
    assert_eq!((repacking.before.len(), repacking.after.len()), (2, 0));
    assert_eq!(repacking.end - SCRATCH, 2 * 256 * 256 * 4);
}

#[test]
fn matrices_too_large_to_step_between_are_all_repacked_for_a_table() {
    let mut shape = dense([1 << 16, 3, 1 << 16]);
    shape.strides[0] = [0, 1];
    let plan = plan::<f32>(spaced(shape, [1 << 16, 3 << 16, 3 << 16], 2));
    let Places::Listed(list) = &plan.alone[0].places else {
        panic!("the batch is still evenly spaced");
    };
    assert!(
        list.as_flattened()
            .iter()
            .all(|&at| at >= SCRATCH && at % 16 == 0)
    );
}

#[test]
fn a_long_batch_of_huge_matrices_is_not_listed_only_to_be_refused() {
    let shape = Shape::new([2, 2, i32::MAX as u32], [[0, 0], [0, 0], [2, 1]]);
    for steps in [[0, 0, 4], [1, 0, 4]] {
        assert_eq!(
            plan::<f32>(spaced(shape, steps, 1 << 20))
                .repacking
                .before
                .len(),
            2
        );
    }
}

#[test]
fn an_input_that_both_levels_share_is_copied_once() {
    let shape = Shape::new([2, 4096, 4096], [[4096, 1], [8192, 2], [4096, 1]]);
    let levels = Levels {
        counts: [40, 50],
        steps: [[1 << 20, 0, 1 << 20], [8200, 0, 8200]],
    };
    let plan = plan::<f32>(Description::Uniform(Group {
        shape,
        places: Places::Nested {
            first: FIRST,
            levels,
        },
    }));
    assert_eq!((plan.alone.len(), plan.repacking.before.len()), (40, 1));
}

/// Every multiplication, as the addresses of its three elements.
fn terms(products: &[Product]) -> Vec<[u64; 3]> {
    let mut terms = Vec::new();
    for product in products {
        let [m, n, k] = product.shape.mnk;
        let at = |operand: usize, row, column| {
            let [down, across] = product.shape.strides[operand];
            product.addresses[operand] + 4 * u64::from(row * down + column * across)
        };
        for (i, j, l) in (0..m * n * k).map(|at| (at / (n * k), at / k % n, at % k)) {
            terms.push([at(0, i, l), at(1, l, j), at(2, i, j)]);
        }
    }
    terms.sort_unstable();
    terms
}

#[test]
fn folding_keeps_every_multiplication() {
    let (mut rng, sizes, mut folds) = (
        fastrand::Rng::with_seed(1),
        element_bytes::<f32, f32>(),
        [0; 2],
    );
    for _ in 0..30_000 {
        let mut small = |most: u32| rng.u32(..=most);
        let shape = Shape::new(
            [(); 3].map(|()| 1 + small(1)),
            [(); 3].map(|()| [[2, 1], [1, 1], [1, 8], [0, 1]][small(3) as usize]),
        );
        let mut at = FIRST;
        let list = Vec::from_iter((0..4).map(|_| {
            at = at.map(|address| address + 4 * [0, 0, 1, 2, 2, 4][small(5) as usize]);
            at
        }));
        let mut products = Vec::from_iter(list.iter().map(|&at| Product::new(shape, at)));
        let runs = fold::runs(&shape, &list, sizes).unwrap_or(products.clone());
        assert_eq!(terms(&runs), terms(&products));
        products[1].shape.mnk[small(1) as usize] = 1 + small(1);
        products[2].shape.strides[small(2) as usize] = [2, 1];
        let neighbours = fold::neighbours(&products, sizes).unwrap_or(products.clone());
        assert_eq!(terms(&neighbours), terms(&products));
        folds = [folds[0] + 4 - runs.len(), folds[1] + 4 - neighbours.len()];
    }
    assert!(
        folds[0] > 100 && folds[1] > 100,
        "only {folds:?} were folded"
    );
}
