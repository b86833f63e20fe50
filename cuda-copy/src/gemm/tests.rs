//! Plans for batches too large for the simulator to run.

use cuda_copy_kernels::gemm::{Gpu, Kind, Product, Scaling, Shape};

use super::group::{Description, Group, Places};
use super::plan::{Means, Plan, Planner};
use super::{element_bytes, fold, input_of};
use crate::{Element, Output, Result, bf16};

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

fn plan_on<T: Element + Output<T>>(cublas: Option<bool>, description: Description) -> Plan {
    let planner = Planner {
        input: input_of::<T>(),
        scaling: Scaling::new(1.0, 0.0, size_of::<T>() as u32),
        tf32: false,
        card: H200,
    };
    planner
        .plan::<T, T>(description, &mut Machine(cublas))
        .unwrap()
}

fn plan<T: Element + Output<T>>(description: Description) -> Plan {
    plan_on::<T>(Some(true), description)
}

fn dense(mnk @ [_, n, k]: [u32; 3]) -> Shape {
    let strides = [[k, 1], [n, 1], [n, 1]];
    Shape { mnk, strides }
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
    spaced(dense([side; 3]), [side * side; 3], count)
}

#[test]
fn cublas_gets_the_sides_where_it_is_faster() {
    let is_ours = |plan: Plan| (plan.uniform.len(), plan.alone.len()) == (1, 0);
    let large = |sides: [u32; 4]| sides.map(|side| cubes(side, 1 << 20));
    assert_eq!(
        large([1, 32, 43, 48]).map(plan::<f32>).map(is_ours),
        [true, true, true, false]
    );
    assert_eq!(
        large([25, 32, 33, 40]).map(plan::<f64>).map(is_ours),
        [true, false, true, false]
    );
    assert_eq!(
        large([32, 40, 47, 64]).map(plan::<bf16>).map(is_ours),
        [true, false, true, false]
    );
    assert!(is_ours(plan::<f64>(cubes(32, 64))), "a short batch");
    assert!(
        is_ours(plan_on::<f64>(None, cubes(32, 1 << 20))),
        "no cuBLAS"
    );
}

#[test]
fn a_shared_operand_folds_only_where_that_is_faster_and_within_31_bits() {
    let rows = |[m, n, k]: [u32; 3], count| {
        plan::<bf16>(spaced(dense([m, n, k]), [m * k, 0, m * n], count))
    };
    assert_eq!(rows([4, 4, 4], 1 << 20).uniform.len(), 1);
    assert_eq!(
        rows([1, 64, 64], 1 << 20).alone[0].shape,
        dense([1 << 20, 64, 64])
    );
    assert_eq!(
        rows([2, 15_360, 5120], 384).alone[0].shape,
        dense([768, 15_360, 5120])
    );
    assert_eq!(
        rows([2, 15_360, 5120], 100_000).alone[0].places.count(),
        100_000
    );
}

#[test]
fn runs_of_unequal_length_fold_only_into_the_grouped_call() {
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
    let rows = Vec::from_iter(
        plan::<bf16>(tokens())
            .together
            .iter()
            .map(|it| it.shape.mnk[0]),
    );
    assert_eq!(rows, [3, 2, 4]);
    let without = plan_on::<bf16>(Some(false), tokens());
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
    let repacking = plan::<f32>(Description::Uniform(Group { shape, places })).repacking;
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
    let shape = Shape {
        mnk: [2, 2, i32::MAX as u32],
        strides: [[0, 0], [0, 0], [2, 1]],
    };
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
        let shape = Shape {
            mnk: [(); 3].map(|()| 1 + small(1)),
            strides: [(); 3].map(|()| [[2, 1], [1, 1], [1, 8], [0, 1]][small(3) as usize]),
        };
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
        let neighbours = fold::neighbours(&products, sizes);
        assert_eq!(terms(&neighbours), terms(&products));
        folds = [folds[0] + 4 - runs.len(), folds[1] + 4 - neighbours.len()];
    }
    assert!(
        folds[0] > 100 && folds[1] > 100,
        "only {folds:?} were folded"
    );
}
