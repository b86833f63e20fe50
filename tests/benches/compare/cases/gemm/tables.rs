//! Batches of small products, where the cost is in getting the pointers to the GPU.

use std::ptr::{null_mut, without_provenance};

use anyhow::Result;
use cuda_copy::{Buffer, Space};
use cuda_copy_tests::data::shuffled;
use cuda_copy_tests::raw::check;
use cuda_sys::cublas::{Cublas, cublasHandle_t, cublasOperation_t};

use crate::bench::{Bench, Ours};
use crate::peers::check_blas;
use crate::rig::{Rig, Target};

const N: usize = 32;
const LEN: usize = N * N;
const BYTES: usize = LEN * size_of::<f32>();
/// How many sets of pointers the calls go round.
const LAYOUTS: usize = 16;
pub const PLAIN: cublasOperation_t = cublasOperation_t::CUBLAS_OP_N;

/// Small whole numbers, whose products sum exactly in any order.
pub fn integers(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| f32::from(random.i8(-4..=4))).collect()
}

/// Row-major matrices for A and B, on the host.
struct Inputs([Vec<f32>; 2]);

impl Inputs {
    fn new(count: usize) -> Self {
        Self([1, 2].map(|seed| integers(count * LEN, seed)))
    }

    fn place(&self, b: &Bench) -> Result<[(Buffer<f32>, u64); 2]> {
        Ok([
            b.place(Space::Device, &self.0[0])?,
            b.place(Space::Device, &self.0[1])?,
        ])
    }

    /// Whether `found` starts with matrix `a` of A times matrix `b` of B.
    fn gave(&self, found: &[f32], a: usize, b: usize) -> bool {
        let (a, b) = (&self.0[0][a * LEN..], &self.0[1][b * LEN..]);
        (0..LEN).all(|at| {
            found[at]
                == (0..N)
                    .map(|k| a[at / N * N + k] * b[k * N + at % N])
                    .sum::<f32>()
        })
    }
}

/// Matrices at random places in three buffers, and at other places in each call.
pub fn scattered(b: &Bench, batch: usize) -> Result<()> {
    let batch = b.scale(batch, 64);
    let layout = |seed: usize| {
        let mut slots =
            [0, 1, 2].map(|operand| shuffled(3 * seed + operand, 2 * batch)[..batch].to_vec());
        // In rising order, safe code can borrow them all from one buffer.
        slots[2].sort_unstable();
        slots
    };
    let layouts: Vec<_> = (0..LAYOUTS).map(layout).collect();
    let inputs = Inputs::new(2 * batch);
    let [(left, left_at), (right, right_at)] = inputs.place(b)?;
    let mut out = Target::new(b, Space::Device, 2 * batch * LEN, |found, turn| {
        let [a, b, c] = &layouts[turn % LAYOUTS];
        (0..batch).all(|index| inputs.gave(&found[c[index] * LEN..], a[index], b[index]))
    })?;

    let (lefts, rights): (Vec<_>, Vec<_>) = (
        left.matrices(N, N)?.collect(),
        right.matrices(N, N)?.collect(),
    );
    let ours = b.ours(|queue| {
        b.time(&mut out, |out, turn| {
            let [a, b, c] = &layouts[turn % LAYOUTS];
            let (mut all, mut next) = (out.buffer.matrices_mut(N, N)?, 0);
            let c = c.iter().map(|&slot| {
                all.nth(slot - std::mem::replace(&mut next, slot + 1))
                    .expect("within the buffer")
            });
            let (a, b) = (
                a.iter().map(|&slot| lefts[slot]),
                b.iter().map(|&slot| rights[slot]),
            );
            Ok(queue.gemm_batched(1.0, a, b, 0.0, c)?.wait()?)
        })
    })?;

    let bases = [left_at, right_at, out.address];
    let tables = layouts.iter().flat_map(|layout| layout.iter().zip(bases));
    let tables =
        tables.flat_map(|(slots, base)| slots.iter().map(move |slot| base + (slot * BYTES) as u64));
    // SAFETY: the tables name matrices of the three buffers, and no output twice.
    unsafe { compare_with_tables(b, &ours, &mut out, &tables.collect::<Vec<_>>(), batch) }
}

/// Every matrix in a buffer of its own, paired differently in each call.
pub fn separate(b: &Bench, batch: usize) -> Result<()> {
    let inputs = &Inputs::new(batch);
    let layouts: Vec<_> = (0..LAYOUTS)
        .map(|seed| [0, 1].map(|operand| shuffled(2 * seed + operand, batch)))
        .collect();
    let layouts = &layouts;
    let place = |values: &[f32]| {
        values
            .chunks(LEN)
            .map(|matrix| b.place(Space::Device, matrix))
            .collect::<Result<Vec<_>>>()
    };
    let placed = [place(&inputs.0[0])?, place(&inputs.0[1])?];
    let target = |index: usize| {
        Target::new(b, Space::Device, LEN, move |found, turn| {
            let [a, b] = &layouts[turn % LAYOUTS];
            inputs.gave(found, a[index], b[index])
        })
    };
    let mut outs = (0..batch).map(target).collect::<Result<Vec<_>>>()?;
    let ours = b.ours(|queue| {
        b.time(&mut outs, |outs, turn| {
            let [a, b] = [0, 1].map(|operand| {
                let (buffers, slots) = (&placed[operand], &layouts[turn % LAYOUTS][operand]);
                slots
                    .iter()
                    .map(|&slot| buffers[slot].0.matrix(N, N).expect("one matrix"))
            });
            let c = outs
                .iter_mut()
                .map(|out| out.buffer.matrix_mut(N, N).expect("one matrix"));
            Ok(queue.gemm_batched(1.0, a, b, 0.0, c)?.wait()?)
        })
    })?;

    let mut tables = Vec::new();
    for layout in layouts {
        for (slots, buffers) in layout.iter().zip(&placed) {
            tables.extend(slots.iter().map(|&slot| buffers[slot].1));
        }
        tables.extend(outs.iter().map(|out| out.address));
    }
    // SAFETY: the tables name buffers of one matrix each, and no output twice.
    unsafe { compare_with_tables(b, &ours, &mut outs, &tables, batch) }
}

/// Times the usual hand-written code, and the floor: a table that is on the device already.
///
/// # Safety
///
/// For each layout, `tables` must hold `batch` addresses of A, of B and of C, fit for a batched product.
unsafe fn compare_with_tables(
    b: &Bench,
    ours: &Ours,
    rig: &mut impl Rig,
    tables: &[u64],
    batch: usize,
) -> Result<()> {
    let table_bytes = batch * size_of::<u64>();
    let multiply = |(cublas, handle): (&Cublas, cublasHandle_t), tables: u64| {
        let [a, b, c] = [0, 1, 2].map(|operand| tables as usize + operand * table_bytes);
        let (a, b, c, n) = (
            without_provenance(a),
            without_provenance(b),
            without_provenance(c),
            N as i32,
        );
        // SAFETY: the caller's terms. cuBLAS is column-major, so B comes first.
        check_blas(unsafe {
            cublas.cublasSgemmBatched(
                handle,
                PLAIN,
                PLAIN,
                n,
                n,
                n,
                &1.0,
                b,
                n,
                a,
                n,
                &0.0,
                c,
                n,
                batch as i32,
            )
        })
    };

    let (_scratch, scratch) = b.place(Space::Device, &tables[..3 * batch])?;
    let copies = b.raw("3 table copies", |raw| {
        // Synchronous copies are ordered only with the legacy stream.
        let blas = raw.blas(true)?;
        b.time(rig, |_, turn| {
            let tables = tables.chunks(batch).skip(turn % LAYOUTS * 3).take(3);
            for (table, dst) in tables.zip((scratch..).step_by(table_bytes)) {
                // SAFETY: the scratch holds three tables, and the last product has finished.
                check(unsafe {
                    raw.driver
                        .cuMemcpyHtoD_v2(dst, table.as_ptr().cast(), table_bytes)
                })?;
            }
            multiply(blas, scratch)?;
            // SAFETY: null is the legacy stream.
            check(unsafe { raw.driver.cuStreamSynchronize(null_mut()) })
        })
    });
    b.compare(ours, copies);

    let (_resident, resident) = b.place(Space::Device, tables)?;
    let floor = b.raw("resident table", |raw| {
        let blas = raw.blas(false)?;
        b.time(rig, |_, turn| {
            multiply(blas, resident + (turn % LAYOUTS * 3 * table_bytes) as u64)?;
            raw.synchronize()
        })
    });
    b.compare(ours, floor);
    Ok(())
}
