//! Batches of products to try, each checked against an `f64` reference.
//!
//! The values are small integers, so that every element type gives the exact result.

use std::fmt::Debug;

use anyhow::Result;
use cuda_copy::{Buffer, Fence, MatMut, MatRef, Output, Queue, Space};
use cuda_copy_tests::real::Real;

use super::support::{place, same};

/// Calls a function that is generic over input and output with every pair that a GEMM takes.
macro_rules! for_every_type {
    ($function:ident $arguments:tt) => {{
        use cuda_copy::{bf16, f16};
        $function::<f16, f16> $arguments?;
        $function::<f16, f32> $arguments?;
        $function::<bf16, bf16> $arguments?;
        $function::<bf16, f32> $arguments?;
        $function::<f32, f32> $arguments?;
        $function::<f64, f64> $arguments?;
    }};
}
pub(crate) use for_every_type;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Even,
    Scattered,
    /// Each matrix in an allocation of its own.
    Separate,
}

pub const PLACEMENTS: [Placement; 3] = [Placement::Even, Placement::Scattered, Placement::Separate];

/// A batch. Arrays are in the order A, B, C.
#[derive(Clone, Debug)]
pub struct Case {
    /// Each product's m, n and k.
    pub shapes: Vec<[usize; 3]>,
    pub placement: Placement,
    pub space: Space,
    pub column_major: [bool; 3],
    pub shared: [bool; 3],
    /// The elements between one line and the next.
    pub padding: usize,
    /// The elements from a 16-byte boundary to each matrix.
    pub skew: [usize; 3],
    pub alpha: f64,
    pub beta: f64,
    pub seed: u64,
}

/// Scattered products of these shapes.
pub fn of_shapes(shapes: impl IntoIterator<Item = [usize; 3]>) -> Case {
    let shapes = shapes.into_iter().collect();
    Case {
        shapes,
        ..Case::new(0, [0; 3], Placement::Scattered)
    }
}

/// A matrix amid guard elements.
struct Matrix {
    rows: usize,
    cols: usize,
    strides: [usize; 2],
    skew: usize,
    values: Vec<f64>,
}

impl Matrix {
    fn index(&self, row: usize, col: usize) -> usize {
        self.skew + row * self.strides[0] + col * self.strides[1]
    }

    fn indices(&self) -> Vec<(usize, usize, usize)> {
        let row = |row| (0..self.cols).map(move |col| (row, col, self.index(row, col)));
        (0..self.rows).flat_map(row).collect()
    }

    fn elements<T: Real>(&self) -> Vec<T> {
        self.values.iter().map(|&value| T::of(value)).collect()
    }

    fn view<'a, T: Real>(&self, buffer: &'a Buffer<T>) -> MatRef<'a, T> {
        let (slice, [down, across]) = (buffer.slice(self.skew..).unwrap(), self.strides);
        MatRef::with_strides(slice, self.rows, self.cols, down, across).unwrap()
    }

    fn view_mut<'a, T: Real>(&self, buffer: &'a mut Buffer<T>) -> MatMut<'a, T> {
        let (slice, [down, across]) = (buffer.slice_mut(self.skew..).unwrap(), self.strides);
        MatMut::with_strides(slice, self.rows, self.cols, down, across).unwrap()
    }
}

/// A case whose operands are on the device.
pub struct Batch<I, O> {
    pub a: Vec<Buffer<I>>,
    pub b: Vec<Buffer<I>>,
    pub c: Vec<Buffer<O>>,
    host: [Vec<Matrix>; 3],
    alpha: f64,
    beta: f64,
}

impl Case {
    pub fn new(count: usize, shape: [usize; 3], placement: Placement) -> Self {
        Self {
            shapes: vec![shape; count],
            placement,
            space: Space::Device,
            column_major: [false; 3],
            shared: [false; 3],
            padding: 0,
            skew: [0; 3],
            alpha: 2.0,
            beta: -1.0,
            seed: 0,
        }
    }

    fn matrices(&self, operand: usize) -> Vec<Matrix> {
        let mut random = fastrand::Rng::with_seed(3 * self.seed + operand as u64);
        let count = if self.shared[operand] {
            1
        } else {
            self.shapes.len()
        };
        let matrix = |(index, &[m, n, k]): (usize, &[usize; 3])| {
            let [rows, cols] = [[m, k], [k, n], [m, n]][operand];
            let by_column = self.column_major[operand];
            let [lines, length] = if by_column {
                [cols, rows]
            } else {
                [rows, cols]
            };
            let (leading, skew) = (length.max(1) + self.padding, self.skew[operand]);
            let gap = if self.placement == Placement::Even {
                0
            } else {
                index % 3 * 8
            };
            let len = (skew + lines * leading + 1).next_multiple_of(8) + gap;
            let values = (0..len).map(|_| f64::from(random.i8(-2..=2))).collect();
            let strides = if by_column {
                [1, leading]
            } else {
                [leading, 1]
            };
            let mut matrix = Matrix {
                rows,
                cols,
                strides,
                skew,
                values,
            };
            if operand == 2 && self.beta == 0.0 {
                for (.., at) in matrix.indices() {
                    matrix.values[at] = f64::NAN;
                }
            }
            matrix
        };
        self.shapes
            .iter()
            .take(count)
            .enumerate()
            .map(matrix)
            .collect()
    }

    fn buffers<T: Real>(&self, queue: &Queue, matrices: &[Matrix]) -> Result<Vec<Buffer<T>>> {
        let parts: Vec<Vec<T>> = matrices.iter().map(Matrix::elements).collect();
        if self.placement == Placement::Separate {
            return parts
                .iter()
                .map(|part| place(queue, self.space, part))
                .collect();
        }
        let mut rest = place(queue, self.space, &parts.concat())?;
        let next = |part: &Vec<T>| {
            let tail = rest.split_off(part.len())?;
            Ok(std::mem::replace(&mut rest, tail))
        };
        parts.iter().map(next).collect()
    }

    pub fn upload<I: Real, O: Real>(&self, queue: &Queue) -> Result<Batch<I, O>> {
        let host = [0, 1, 2].map(|operand| self.matrices(operand));
        Ok(Batch {
            a: self.buffers(queue, &host[0])?,
            b: self.buffers(queue, &host[1])?,
            c: self.buffers(queue, &host[2])?,
            host,
            alpha: self.alpha,
            beta: self.beta,
        })
    }
}

impl<I: Real<Scalar: Real>, O: Real + Output<I>> Batch<I, O> {
    pub fn multiply(&mut self, queue: &Queue) -> Result<Fence> {
        let [a, b, c] = &self.host;
        Ok(queue.gemm_batched::<I, O>(
            Real::of(self.alpha),
            a.iter()
                .zip(&self.a)
                .map(|(matrix, buffer)| matrix.view(buffer)),
            b.iter()
                .zip(&self.b)
                .map(|(matrix, buffer)| matrix.view(buffer)),
            Real::of(self.beta),
            c.iter()
                .zip(&mut self.c)
                .map(|(matrix, buffer)| matrix.view_mut(buffer)),
        )?)
    }

    /// Checks all of C, guard elements included, after one [`multiply`](Self::multiply).
    pub fn verify(&self, queue: &Queue) -> Result<()> {
        let [a, b, c] = &self.host;
        let mut expected = Vec::new();
        for ((c, a), b) in c.iter().zip(a.iter().cycle()).zip(b.iter().cycle()) {
            let mut result = c.elements::<O>();
            for (row, col, at) in c.indices() {
                let terms =
                    (0..a.cols).map(|k| a.values[a.index(row, k)] * b.values[b.index(k, col)]);
                let old = if self.beta == 0.0 {
                    0.0
                } else {
                    self.beta * c.values[at]
                };
                let sum = terms.reduce(|x, y| x + y);
                result[at] = O::of(sum.map_or(0.0, |sum| self.alpha * sum) + old);
            }
            expected.extend(result);
        }
        // Zero has two signs, and which one a sum gets depends on its order.
        let negative_zero = O::of(-0.0);
        let unsigned = |x: &O| {
            if bytemuck::bytes_of(x) == bytemuck::bytes_of(&negative_zero) {
                O::of(0.0)
            } else {
                *x
            }
        };
        let found = queue.download_many(&self.c)?.wait()?;
        let [found, expected] =
            [&found[..], &expected].map(|all| all.iter().map(unsigned).collect::<Vec<_>>());
        same(&found, &expected);
        Ok(())
    }
}

/// Runs a case and checks its result.
pub fn check<I: Real<Scalar: Real>, O: Real + Output<I>>(queue: &Queue, case: &Case) -> Result<()> {
    let shapes = case.shapes.iter().copied().take(3).collect();
    println!(
        "{}: {:?}",
        std::any::type_name::<(I, O)>(),
        Case {
            shapes,
            ..case.clone()
        }
    );
    let mut batch = case.upload::<I, O>(queue)?;
    batch.multiply(queue)?;
    batch.verify(queue)
}
