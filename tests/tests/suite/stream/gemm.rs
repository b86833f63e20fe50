//! Matrix products of every type and layout, one by one, evenly spaced and listed.

use anyhow::Result;
use cuda_copy::{
    Buffer, MatMut, MatRef, Matrices, MatricesMut, Output, Queue, QueueOptions, Space, Stream,
    bf16, f16,
};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Sim};

use super::support::*;

const BATCH: usize = 3;
const ALPHA: f64 = 0.5;
const BETA: f64 = -2.0;
/// Fills what lies between the matrices.
const PADDING: f64 = 768.0;

/// How a batch of matrices lies in its buffer.
#[derive(Clone, Copy, Debug)]
struct Storage {
    rows: usize,
    cols: usize,
    row_major: bool,
    padding: usize,
}

impl Storage {
    /// The number of lines and their length, without the padding and with it.
    fn lines(self) -> [(usize, usize); 2] {
        let (lines, length) = if self.row_major {
            (self.rows, self.cols)
        } else {
            (self.cols, self.rows)
        };
        [
            (lines, length),
            (lines + self.padding, length + self.padding),
        ]
    }

    /// Lays out a dense row-major batch.
    fn store<T: Real>(self, values: &[f64]) -> Vec<T> {
        let [_, (lines, length)] = self.lines();
        let mut stored = vec![T::of(PADDING); BATCH * lines * length];
        for (index, &value) in values.iter().enumerate() {
            let (matrix, i, j) = (
                index / self.cols / self.rows,
                index / self.cols % self.rows,
                index % self.cols,
            );
            let (line, place) = if self.row_major { (i, j) } else { (j, i) };
            stored[(matrix * lines + line) * length + place] = T::of(value);
        }
        stored
    }

    fn read<T: Real>(self, buffer: &Buffer<T>) -> Result<Matrices<'_, T>> {
        let [used, whole] = self.lines();
        let lines = buffer
            .matrices(whole.0, whole.1)?
            .submatrices(..used.0, ..used.1)?;
        Ok(if self.row_major {
            lines
        } else {
            lines.transpose()
        })
    }

    fn write<T: Real>(self, buffer: &mut Buffer<T>) -> Result<MatricesMut<'_, T>> {
        let [used, whole] = self.lines();
        let lines = buffer
            .matrices_mut(whole.0, whole.1)?
            .submatrices(..used.0, ..used.1)?;
        Ok(if self.row_major {
            lines
        } else {
            lines.transpose()
        })
    }
}

/// Quarters between -2 and 2, which every type holds and sums exactly.
fn quarters(len: usize, seed: u64) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len)
        .map(|_| f64::from(random.i8(-8..=8)) / 4.0)
        .collect()
}

#[derive(Clone, Copy, Debug)]
enum Call {
    OneByOne,
    Even,
    Listed,
}

fn multiply<I: Real<Scalar: Real>, O: Real + Output<I>>(
    queue: &Queue,
    call: Call,
    a: Matrices<I>,
    b: Matrices<I>,
    c: MatricesMut<O>,
) -> Result<()> {
    let (alpha, beta) = (Real::of(ALPHA), Real::of(BETA));
    match call {
        Call::OneByOne => {
            for ((a, b), c) in a.zip(b).zip(c) {
                queue.gemm(alpha, a, b, beta, c)?;
            }
        }
        Call::Even => drop(queue.gemm_batched(alpha, a, b, beta, c)?),
        Call::Listed => {
            // Backwards, which no stride could express.
            queue.gemm_batched(alpha, a.rev(), b.rev(), beta, c.rev())?;
        }
    }
    Ok(())
}

fn every_layout_matches_the_reference<I: Real<Scalar: Real>, O: Real + Output<I>>(
    env: &Env,
) -> Result<()> {
    let [stream] = streams(env);
    let queue = Queue::from_stream(&stream);
    // The last is aligned for tensor cores.
    for ([m, n, k], paddings) in [
        ([5, 6, 7], [0; 3]),
        ([5, 6, 7], [1, 2, 3]),
        ([1, 4, 1], [0, 4, 4]),
        ([16, 8, 24], [8, 0, 8]),
    ] {
        let (a, b, c) = (
            quarters(BATCH * m * k, 1),
            quarters(BATCH * k * n, 2),
            quarters(BATCH * m * n, 3),
        );
        let reference: Vec<f64> = (0..c.len())
            .map(|index| {
                let (row, matrix, j) = (index / n, index / n / m, index % n);
                let sum: f64 = (0..k)
                    .map(|l| a[row * k + l] * b[(matrix * k + l) * n + j])
                    .sum();
                ALPHA * sum + BETA * c[index]
            })
            .collect();

        for majors in 0..8 {
            let storage @ [of_a, of_b, of_c] = [0, 1, 2].map(|operand| {
                let (rows, cols) = [(m, k), (k, n), (m, n)][operand];
                Storage {
                    rows,
                    cols,
                    row_major: majors >> operand & 1 == 0,
                    padding: paddings[operand],
                }
            });
            let a = upload(&stream, Space::Device, &of_a.store::<I>(&a))?;
            let b = upload(&stream, Space::Device, &of_b.store::<I>(&b))?;
            for call in [Call::OneByOne, Call::Even, Call::Listed] {
                let mut c = upload(&stream, Space::Device, &of_c.store::<O>(&c))?;
                multiply(
                    &queue,
                    call,
                    of_a.read(&a)?,
                    of_b.read(&b)?,
                    of_c.write(&mut c)?,
                )?;
                for (found, expected) in download(&stream, &c)?
                    .into_iter()
                    .zip(of_c.store::<f64>(&reference))
                {
                    let close = (found.wide() - expected).abs() <= O::EPSILON * expected.abs();
                    assert!(
                        close,
                        "{found:?} is not {expected}: {call:?} over {storage:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

macro_rules! type_pairs {
    ($($test:ident: $input:ty => $output:ty,)*) => {
        $(fn $test(env: &Env) -> Result<()> {
            also_without_our_kernels(env, every_layout_matches_the_reference::<$input, $output>)
        })*
        register! { both: [$($test),*] }
    };
}
type_pairs! {
    f16_matches_the_reference: f16 => f16,
    bf16_matches_the_reference: bf16 => bf16,
    f32_matches_the_reference: f32 => f32,
    f64_matches_the_reference: f64 => f64,
    f16_to_f32_matches_the_reference: f16 => f32,
    bf16_to_f32_matches_the_reference: bf16 => f32,
}

/// As [`Env::also_through_cublas`]. On the simulator, this runs `body` once more where no kernel of ours loads, so
/// that nothing is repacked either.
pub fn also_without_our_kernels(env: &Env, body: impl Fn(&Env) -> Result<()>) -> Result<()> {
    env.also_through_cublas(&body)?;
    if env.sim().is_some() {
        let sim = Sim::new();
        sim.inject(Failure::every("cuModuleLoadDataEx").code(221));
        simulate(sim, body)?;
    }
    Ok(())
}

pub fn constant<T: Real>(stream: &Stream, len: usize, value: f64) -> Result<Buffer<T>> {
    let mut buffer = Buffer::new(stream, Space::Device, len)?;
    stream.fill(&mut buffer, T::of(value))?;
    Ok(buffer)
}

/// Multiplies a matrix full of `value` by the identity, at a size that tensor cores would take.
fn times_identity<T: Real<Scalar: Real> + Output<T>>(queue: &Queue, value: f64) -> Result<Vec<T>> {
    const N: usize = 128;
    let stream = queue.stream();
    let identity: Vec<T> = (0..N * N)
        .map(|index| T::of(f64::from(index % (N + 1) == 0)))
        .collect();
    let (a, b) = (
        constant::<T>(stream, N * N, value)?,
        upload(stream, Space::Device, &identity)?,
    );
    let mut c = Buffer::<T>::new(stream, Space::Device, N * N)?;
    queue.gemm(
        Real::of(1.0),
        a.matrix(N, N)?,
        b.matrix(N, N)?,
        Real::of(0.0),
        c.matrix_mut(N, N)?,
    )?;
    download(stream, &c)
}

fn tf32_rounds_only_on_request(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let [stream] = streams(env);
    let (exact, fast) = (
        Queue::from_stream(&stream),
        QueueOptions::new().tf32(true).over(&stream),
    );
    let (single, double) = (1.0 + 2_f64.powi(-20), 1.0 + 2_f64.powi(-50));
    let rounded = if env.device().abilities().compute_capability >= (8, 0) {
        1.0
    } else {
        single
    };
    for (queue, expected) in [(&exact, single), (&fast, rounded), (&exact, single)] {
        assert!(
            times_identity::<f32>(queue, single)?
                .iter()
                .all(|found| found.wide() == expected),
            "{queue:?}"
        );
    }
    assert!(
        times_identity::<f64>(&fast, double)?
            .iter()
            .all(|&found| found == double)
    );
    Ok(())
}

fn the_heads_of_one_buffer_are_separate_outputs(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let [first, second] = streams(env);
        // Three heads of two columns, each multiplied by its own multiple of the identity.
        let input: Vec<f32> = (1..=12_u8).map(f32::from).collect();
        let input = upload(&first, Space::Device, &input)?;
        let weights = upload(
            &first,
            Space::Device,
            &[1.0_f32, 10.0, 100.0].map(|scale| [scale, 0.0, 0.0, scale]),
        )?
        .cast::<f32>()?;
        let expected = [
            1.0, 2.0, 30.0, 40.0, 500.0, 600.0, 7.0, 8.0, 90.0, 100.0, 1100.0, 1200.0,
        ];
        let (heads, weights) = (input.matrix(2, 6)?.col_chunks(2)?, weights.matrices(2, 2)?);

        let mut output = constant::<f32>(&first, 12, 0.0)?;
        Queue::from_stream(&first).gemm_batched(
            1.0,
            heads.clone(),
            weights.clone(),
            0.0,
            output.matrix_mut(2, 6)?.col_chunks(2)?,
        )?;
        holds(&first, &output, &expected)?;

        let mut output = constant::<f32>(&first, 12, 0.0)?;
        let outputs: Vec<MatMut<f32>> = output.matrix_mut(2, 6)?.col_chunks(2)?.collect();
        for (((a, b), c), stream) in heads
            .zip(weights)
            .zip(outputs)
            .zip([&first, &second, &first])
        {
            Queue::from_stream(stream).gemm(1.0, a, b, 0.0, c)?;
        }
        holds(&second, &output, &expected)
    })
}

fn parts_of_matrices_multiply_in_any_space(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let [stream] = streams(env);
        let queue = Queue::from_stream(&stream);
        for space in SPACES {
            let input = upload(
                &stream,
                space,
                &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0],
            )?;
            let mut output = Buffer::<f32>::zeros(&stream, space, 12)?;
            // [1 2; 3 4] and [5 6; 7 8], then the first of them again, column by column.
            let (rows, shared) = (
                input.matrix(4, 2)?,
                MatRef::with_strides(&input, 2, 2, 1, 2)?,
            );
            let (left, right) = output.matrix_mut(4, 3)?.split_cols(2)?;
            queue.gemm_batched(1.0, rows.row_chunks(2)?, [shared], 0.0, left.row_chunks(2)?)?;
            queue.gemm(
                1.0,
                rows.split_rows(2)?.1,
                shared.submatrix(.., 1..)?,
                0.0,
                right.split_rows(2)?.1,
            )?;
            holds(
                &stream,
                &output,
                &[
                    5.0, 11.0, 0.0, 11.0, 25.0, 0.0, 17.0, 39.0, 39.0, 23.0, 53.0, 53.0,
                ],
            )?;
        }
        Ok(())
    })
}

fn each_product_runs_on_its_own_stream(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let [slow, quick] = streams(env);
    let ones = constant::<f32>(&quick, 64, 1.0)?;
    let (mut late, mut early) = (
        constant::<f32>(&quick, 64, 0.0)?,
        constant::<f32>(&quick, 64, 0.0)?,
    );
    let add_square = |stream, c: &mut Buffer<f32>| {
        let ones = ones.matrix(8, 8)?;
        Queue::from_stream(stream).gemm(1.0, ones, ones, 1.0, c.matrix_mut(8, 8)?)
    };
    add_square(&slow, &mut late)?.wait()?;
    add_square(&quick, &mut early)?.wait()?;
    let hold = env.hold(&slow);
    let held = add_square(&slow, &mut late)?;
    add_square(&quick, &mut early)?;
    holds_only(&quick, &early, 16.0)?;
    pending(env, || held.is_ready());
    drop(hold);
    assert!(env.sim().is_none_or(|sim| sim.usage().blas_handles() == 1));
    holds_only(&quick, &late, 16.0)
}

register! {
    held: [each_product_runs_on_its_own_stream],
    both: [
        tf32_rounds_only_on_request,
        the_heads_of_one_buffer_are_separate_outputs,
        parts_of_matrices_multiply_in_any_space,
    ],
}
