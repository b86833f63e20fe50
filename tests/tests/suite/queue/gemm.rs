//! `gemm_batched` over every type, layout and placement.

use anyhow::Result;
use cuda_copy::{Buffer, Queue, QueueOptions, Space};
use cuda_copy_tests::raw::{self, Primary};
use cuda_copy_tests::{Env, register};

use super::products::{Case, PLACEMENTS, Placement, check, for_every_type};
use super::support::*;

fn the_front_page_example_runs_as_written(env: &Env) -> Result<()> {
    let (batch, m, n, k) = (6, 17, 9, 33);
    let reals = |seed, len| {
        noise::<i16>(seed, len)
            .into_iter()
            .map(|x| f32::from(x) / 32_749.0)
    };
    let host_a: Vec<f32> = reals(1, batch * m * k).collect();
    let host_b: Vec<f32> = reals(2, batch * k * n).collect();
    let device = env.device();

    let queue = Queue::new(&device)?;

    let a = queue.upload(&host_a)?;
    let b = queue.upload(&host_b)?;
    let mut c = queue.zeros::<f32>(batch * m * n)?;

    queue.gemm_batched(
        1.0,
        a.matrices(m, k)?,
        b.matrices(k, n)?,
        0.0,
        c.matrices_mut(m, n)?,
    )?;
    drop((a, b));

    let product: Vec<f32> = queue.to_vec(&c)?;

    assert_eq!(product.len(), batch * m * n);
    for (at, &found) in product.iter().enumerate() {
        let (index, row, col) = (at / (m * n), at / n % m, at % n);
        let a = host_a[(index * m + row) * k..][..k].iter();
        let b = host_b[index * k * n + col..].iter().step_by(n);
        let expected: f64 = a.zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
        // Too tight for TF32, which must be off.
        assert!(
            (f64::from(found) - expected).abs() < 2e-5,
            "element {at} is {found}, not {expected}"
        );
    }
    Ok(())
}

fn every_type_is_right_in_every_layout_and_placement(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        for placement in PLACEMENTS {
            for layout in 0..8 {
                for (shape, padding) in [
                    ([5, 3, 7], layout % 3),
                    ([8, 16, 8], 0),
                    ([3, 4, LONG_SUM], layout % 2),
                ] {
                    let column_major = [1, 2, 4].map(|bit| layout & bit != 0);
                    let case = Case {
                        column_major,
                        padding,
                        ..Case::new(4, shape, placement)
                    };
                    for_every_type!(check(&queue, &case));
                }
            }
        }
        Ok(())
    })
}

fn one_matrix_is_shared_by_the_whole_batch(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for placement in PLACEMENTS {
        for shared in [
            [true, false, false],
            [false, true, false],
            [true, true, false],
        ] {
            let case = Case {
                shared,
                ..Case::new(5, [4, 6, 8], placement)
            };
            for_every_type!(check(&queue, &case));
        }
    }
    Ok(())
}

fn operands_may_be_in_any_space(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        for space in SPACES {
            for placement in PLACEMENTS {
                let [small, long] = [[4, 6, 8], [4, 6, LONG_SUM]];
                for shapes in [vec![small; 5], vec![long; 5], vec![small, long, [5, 3, 2]]] {
                    check::<f32, f32>(
                        &queue,
                        &Case {
                            space,
                            shapes,
                            ..Case::new(0, small, placement)
                        },
                    )?;
                }
            }
        }
        Ok(())
    })
}

fn shapes_may_be_mixed_and_empty(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let shapes = [
        [4, 6, 8],
        [1, 1, 1],
        [0, 3, 2],
        [3, 0, 2],
        [3, 2, 0],
        [1, 9, 4],
        [9, 1, 4],
    ]
    .repeat(4);
    for placement in PLACEMENTS {
        let case = Case {
            shapes: shapes.clone(),
            ..Case::new(0, [0; 3], placement)
        };
        for_every_type!(check(&queue, &case));
    }
    Ok(())
}

fn matrices_off_a_16_byte_boundary_are_right_with_tf32_too(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = QueueOptions::new().tf32(true).open(&env.device())?;
        let exact = Queue::new(&env.device())?;
        for placement in [Placement::Even, Placement::Scattered] {
            for skew in [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1], [2, 2, 2]] {
                let case = Case {
                    skew,
                    ..Case::new(4, [16; 3], placement)
                };
                for_every_type!(check(&exact, &case));
                check::<f32, f32>(&queue, &case)?;
            }
            // Large enough for the tensor cores. With the second, only k suggests an alignment.
            for (shape, padding) in [([64, 64, LONG_SUM], 0), ([65, 63, 132], 2)] {
                let skew = [1; 3];
                check::<f32, f32>(
                    &queue,
                    &Case {
                        skew,
                        padding,
                        ..Case::new(3, shape, placement)
                    },
                )?;
            }
        }
        Ok(())
    })
}

fn matrices_may_be_in_foreign_memory(env: &Env) -> Result<()> {
    struct Owner(Primary, u64);

    impl Drop for Owner {
        fn drop(&mut self) {
            // SAFETY: the address is from `cuMemAlloc`, and its buffer is done with it.
            _ = self
                .0
                .with(|driver| raw::check(unsafe { driver.cuMemFree_v2(self.1) }));
        }
    }

    let queue = Queue::new(&env.device())?;
    let mut batch = Case::new(5, [4, 6, 8], Placement::Separate).upload::<f32, f32>(&queue)?;
    for buffer in batch.a.iter_mut().chain(&mut batch.c).step_by(2) {
        let (context, len, mut address) = (Primary::retain(env.libraries())?, buffer.len(), 0);
        context.with(|driver| {
            // SAFETY: the pointer is to a local.
            raw::check(unsafe { driver.cuMemAlloc_v2(&mut address, 4 * len) })
        })?;
        let owner = Owner(context, address);
        // SAFETY: the allocation is new, holds `len` elements, and lives as long as its owner.
        let mut foreign =
            unsafe { Buffer::from_raw(queue.stream(), Space::Device, address, len, owner) }?;
        queue.copy(&mut foreign, &*buffer)?;
        *buffer = foreign;
    }
    batch.multiply(&queue)?;
    batch.verify(&queue)
}

fn a_lone_empty_result_stands_for_any_number_of_products(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (input, mut none) = (queue.zeros::<f32>(18)?, queue.alloc::<f32>(0)?);
    for count in 0..=3 {
        let (a, b) = (
            input.slice(..6 * count)?.matrices(2, 3)?,
            input.slice(..0)?.matrix(3, 0)?,
        );
        queue.gemm_batched(1.0, a.clone(), [b], 0.0, none.matrices_mut(2, 0)?)?;
        queue.gemm_batched(
            1.0,
            Vec::from_iter(a.clone()),
            [b],
            0.0,
            none.matrices_mut(2, 0)?,
        )?;
        let fence = queue.gemm_batched(
            1.0,
            [b.transpose()],
            a.transpose(),
            0.0,
            none.matrices_mut(0, 2)?,
        )?;
        assert!(fence.is_ready()?);
    }
    Ok(())
}

fn a_bad_batch_is_refused_by_index_and_shapes_before_anything_runs(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (input, mut c) = (
        queue.upload(&[1.0_f32; 64 * 32])?,
        queue.zeros::<f32>(18 * 32 * 32)?,
    );
    let matrix = |rows: usize, cols| {
        input
            .slice(..rows * cols)
            .unwrap()
            .matrix(rows, cols)
            .unwrap()
    };
    let mut multiply = |a: &[_], b: &[_]| {
        queue.gemm_batched::<f32, f32>(1.0, a.to_vec(), b.to_vec(), 0.0, c.matrices_mut(32, 32)?)
    };
    let (a, mut b) = ([matrix(32, 48)], [matrix(48, 32); 18]);
    invalid(
        multiply(&a, &b[..5]),
        &["the batch has 18 products, but B has 5 matrices"],
    );
    invalid(
        multiply(&[], &b),
        &["the batch has 18 products, but A has 0 matrices"],
    );
    b[17] = matrix(64, 32);
    invalid(
        multiply(&a, &b),
        &["matrix 17 of B is 64×32, but A's is 32×48: B needs 48 rows"],
    );
    b[17] = matrix(48, 31);
    invalid(
        multiply(&a, &b),
        &["matrix 17 of C is 32×32, but A's is 32×48 and B's is 48×31"],
    );
    same(&queue.to_vec(&c)?, &[0.0; 18 * 32 * 32]);
    Ok(())
}

register! {
    both: [
        the_front_page_example_runs_as_written,
        every_type_is_right_in_every_layout_and_placement,
        one_matrix_is_shared_by_the_whole_batch,
        operands_may_be_in_any_space,
        shapes_may_be_mixed_and_empty,
        matrices_off_a_16_byte_boundary_are_right_with_tf32_too,
        matrices_may_be_in_foreign_memory,
        a_lone_empty_result_stands_for_any_number_of_products,
        a_bad_batch_is_refused_by_index_and_shapes_before_anything_runs,
    ],
}
