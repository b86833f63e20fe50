//! One call with small integers, and the check that each element of its result is exact.

use anyhow::{Context, Result, ensure};
use cuda_copy::{Activation, Queue};
use fastrand::Rng;

use super::store::{POISON, Store};
use super::types::{Format, Memory, Types};

/// Each row of A, and each column of B, is one of so many sequences. So few sums give all of C.
const SEQUENCES: usize = 3;
/// No term so near an end of a sum is zero, since those are the ones that get lost.
const ENDS: usize = 48;
/// Those of A and of B, in turn. The product of any two is ±1.
const SCALES: [[f32; 5]; 2] = [
    [4.0, 4.0, -4.0, 4.0, -4.0],
    [-0.25, 0.25, 0.25, -0.25, -0.25],
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// `gemm` for each product.
    Single,
    /// As `Even`, with strides that cuBLAS takes. On a simulated release, no kernel of ours loads for them.
    Strided,
    /// `gemm_batched` of evenly spaced matrices.
    Even,
    /// `gemm_batched` of the products of all runs, shuffled.
    Listed,
    Fused,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub seed: u64,
    pub types: Types,
    pub call: Call,
    /// A, B and C for each shape.
    pub runs: Vec<[Store; 3]>,
    pub alpha: f64,
    pub beta: f64,
    /// The elements in front of the bias.
    pub bias: Option<usize>,
    pub activation: Option<Activation>,
    pub is_scaled: bool,
    /// How many scales A and B have.
    pub scales: [usize; 2],
    /// Whether A and B are stored as their conjugates.
    pub conjugated: [bool; 2],
    pub is_replayed: bool,
    pub tf32: bool,
}

/// The terms of one input.
struct Input {
    sequences: [Vec<i8>; SEQUENCES],
    /// The sequence of each row of A, or column of B, for each matrix.
    choices: Vec<Vec<usize>>,
}

impl Input {
    /// Of the terms between the ends, about `weight` are not zero.
    fn draw(rng: &mut Rng, count: usize, [vectors, k]: [usize; 2], weight: usize) -> Self {
        let mut term = |at: usize| match at < ENDS || k - at <= ENDS || rng.usize(..k) < weight {
            true => 2 * i8::from(rng.bool()) - 1,
            false => 0,
        };
        let sequences = [(); SEQUENCES].map(|()| (0..k).map(&mut term).collect());
        let choose = |_| (0..vectors).map(|_| rng.usize(..SEQUENCES)).collect();
        Self {
            sequences,
            choices: (0..count).map(choose).collect(),
        }
    }

    /// `axis` is the one that sums run along.
    fn image(&self, store: &Store, axis: usize, format: Format, is_conjugated: bool) -> Vec<u8> {
        let (mut image, size) = (store.blank(format.size), format.size);
        let mut codes = [[0; 16]; 3];
        for (code, value) in codes.iter_mut().zip([-1.0, 0.0, 1.0]) {
            (format.encode)(value, &mut code[..size]);
            code[size - 1] ^= u8::from(is_conjugated) << 7;
        }
        for (matrix, choices) in self.choices.iter().enumerate() {
            let (start, strides) = store.place(matrix);
            for (vector, &choice) in choices.iter().enumerate() {
                let mut at = (start + vector * strides[1 - axis]) * size;
                for &term in &self.sequences[choice] {
                    image[at..at + size].copy_from_slice(&codes[(term + 1) as usize][..size]);
                    at += strides[axis] * size;
                }
            }
        }
        image
    }
}

impl Job {
    /// `count` dense products. A is row-major, and so is B where its type allows that.
    pub fn new(types: Types, call: Call, count: usize, [m, n, k]: [usize; 3]) -> Self {
        let stores = [([m, k], true), ([k, n], !types.is_narrow()), ([m, n], true)];
        Self {
            seed: 0,
            types,
            call,
            runs: vec![stores.map(|(shape, row_major)| Store::dense(count, shape, row_major))],
            alpha: 1.0,
            beta: 0.0,
            bias: None,
            activation: None,
            is_scaled: false,
            scales: [1; 2],
            conjugated: [false; 2],
            is_replayed: false,
            tf32: false,
        }
    }

    /// Runs it on `queue`, whose `tf32` option must be the job's.
    pub fn check(&self, queue: &Queue) -> Result<()> {
        self.run(queue).with_context(|| format!("{self:?}"))
    }

    fn run(&self, queue: &Queue) -> Result<()> {
        let (rng, formats) = (&mut Rng::with_seed(self.seed), self.types.formats);
        let columns = self.runs[0][2].shape[1];
        let bias = self.bias.map_or(0, |offset| offset + columns);
        let bias = Vec::from_iter((0..bias).map(|_| f64::from(rng.i8(-3..=3))));
        let mut bytes = vec![0; bias.len() * formats[3].size];
        for (&value, bytes) in bias.iter().zip(bytes.chunks_mut(formats[3].size)) {
            (formats[3].encode)(value, bytes);
        }
        let mut memory = Memory {
            operands: Vec::new(),
            bias: queue.upload(&bytes)?,
            scales: queue.upload(&Vec::from_iter(
                (0..2).flat_map(|it| (0..self.scales[it]).map(move |at| SCALES[it][at % 5])),
            ))?,
        };
        let mut expected = Vec::new();
        for stores in &self.runs {
            let (images, result) = self.draw_values(rng, stores, &bias[self.bias.unwrap_or(0)..]);
            let upload = |it: usize| stores[it].upload(queue, &images[it], formats[it].size);
            memory.operands.push([upload(0)?, upload(1)?, upload(2)?]);
            expected.push(result);
        }

        let multiply = match self.call {
            Call::Fused => self.types.fused,
            _ => self
                .types
                .plain
                .context("only a fused product takes these")?,
        };
        match self.is_replayed {
            true => drop(queue.replay(&queue.capture(|q| multiply(q, self, &mut memory))?.0)?),
            false => multiply(queue, self, &mut memory)?,
        }
        for (([.., store], [.., c]), expected) in
            self.runs.iter().zip(&memory.operands).zip(expected)
        {
            let (Format { size, decode, .. }, found) =
                (formats[2], store.download(queue, c, formats[2].size)?);
            for (at, (found, expected)) in found.chunks(size).zip(expected).enumerate() {
                // A zero's sign depends on the order of its sum.
                let is_right = match expected {
                    Some(value) => decode(found) == value,
                    None => found.iter().all(|&it| it == POISON),
                };
                ensure!(
                    is_right,
                    "element {at} of {store:?} is {}, not {expected:?}",
                    decode(found)
                );
            }
        }
        Ok(())
    }

    /// The images of A, B and C, and what each element of C's is afterwards, unless it is left alone.
    fn draw_values(
        &self,
        rng: &mut Rng,
        [a, b, c]: &[Store; 3],
        bias: &[f64],
    ) -> ([Vec<u8>; 3], Vec<Option<f64>>) {
        let ([m, k], n, [of_a, of_b, of_c, _]) = (a.shape, c.shape[1], self.types.formats);
        // C's type then holds twice a sum exactly, for up to six standard deviations.
        let weight = ((6.0 * of_c.epsilon).powi(-2) as usize).saturating_sub(2 * ENDS);
        let (left, right) = (
            Input::draw(rng, a.count, [m, k], k),
            Input::draw(rng, b.count, [n, k], weight),
        );
        let sums = left.sequences.each_ref().map(|row| {
            let sum = |column: &Vec<i8>| {
                row.iter()
                    .zip(column)
                    .map(|(x, y)| i32::from(x * y))
                    .sum::<i32>()
            };
            right.sequences.each_ref().map(sum)
        });
        let scale = |input: usize, at: usize| match self.is_scaled {
            true => f64::from(SCALES[input][at % self.scales[input] % 5]),
            false => 1.0,
        };
        let mut before = c.blank(of_c.size);
        let mut after = vec![None; before.len() / of_c.size];
        for matrix in 0..c.count {
            let (start, [down, across]) = c.place(matrix);
            for (row, &x) in left.choices[matrix % a.count].iter().enumerate() {
                for (col, &y) in right.choices[matrix % b.count].iter().enumerate() {
                    let at = start + row * down + col * across;
                    let factor =
                        self.alpha * scale(0, matrix * m + row) * scale(1, matrix * n + col);
                    let mut value = factor * f64::from(sums[x][y]) + bias.get(col).unwrap_or(&0.0);
                    if self.beta != 0.0 {
                        let old = f64::from(rng.i8(-3..=3));
                        (of_c.encode)(old, &mut before[at * of_c.size..][..of_c.size]);
                        value += self.beta * old;
                    }
                    after[at] = Some(self.activation.map_or(value, |_| value.max(0.0)));
                }
            }
        }
        // An alpha of zero must read no input.
        let [a, b] = match self.alpha {
            0.0 => [a.blank(of_a.size), b.blank(of_b.size)],
            _ => [
                left.image(a, 1, of_a, self.conjugated[0]),
                right.image(b, 0, of_b, self.conjugated[1]),
            ],
        };
        ([a, b, before], after)
    }
}
