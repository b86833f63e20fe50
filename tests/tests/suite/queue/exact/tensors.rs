//! Products of tensors with any strides: batches of one level or two, in every type, with conjugates and complex scalars.

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, Complex, Matrices, MatricesMut, Output, Queue, bf16, f16};
use cuda_copy_tests::data::{log_uniform, pick};
use cuda_copy_tests::draws::{Type, terms_of};
use cuda_copy_tests::real::Value;
use fastrand::Rng;

type Wide = Complex<f64>;

/// Lies between the elements of C, and around them. No result is so large.
const GUARD: f64 = -49_152.0;

/// The axes are the two levels, the rows and the columns.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub offset: usize,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub is_conjugated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// `gemm_batched` of the three batches, less so many products at the front and at the back.
    Batched([usize; 2]),
    /// The same as lists, in which some matrices of A are conjugated once more, and with `true` lack a few rows.
    Listed(bool),
    /// `gemm_indexed`, with these two lists, and perhaps their ends.
    Indexed(Vec<Vec<u32>>),
}

#[derive(Clone, Debug)]
pub struct TensorJob {
    pub seed: u64,
    pub element: Type,
    /// Whether 16-bit inputs have an `f32` result.
    pub widens: bool,
    pub tensors: [Tensor; 3],
    pub scalars: [Wide; 2],
    pub call: Call,
    pub is_replayed: bool,
}

impl Tensor {
    fn count(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn place(&self, matrix: usize, [row, column]: [usize; 2]) -> usize {
        let (inner, [outer, next, down, across]) = (self.shape[1], self.strides);
        self.offset + matrix / inner * outer + matrix % inner * next + row * down + column * across
    }

    /// `value` in each element, and `around` elsewhere.
    fn image<T: Value>(&self, around: f64, mut value: impl FnMut() -> Wide) -> Vec<T> {
        let [.., rows, columns] = self.shape;
        let last = self.place(self.count() - 1, [rows.max(1) - 1, columns.max(1) - 1]);
        let mut image = vec![T::nearest(around); last + 1 + self.offset % 3];
        for at in 0..self.count() * rows * columns {
            image[self.place(at / columns / rows, [at / columns % rows, at % columns])] =
                T::nearest(value());
        }
        image
    }

    fn view<'a, T: Value>(&self, buffer: &'a Buffer<T>) -> Result<Matrices<'a, T>> {
        let all = Matrices::with_strides(buffer.slice(self.offset..)?, self.shape, self.strides)?;
        Ok(if self.is_conjugated {
            all.transpose().adjoint()
        } else {
            all
        })
    }

    /// A slice of a dense tensor whose axes are in any order. An input may also share or overlap along an axis.
    fn draw(rng: &mut Rng, shape: [usize; 4], is_input: bool, unit: usize) -> Self {
        let (lines, mut any) = (pick(rng, [[3, 2], [2, 3]]), [0, 1, 2, 3]);
        rng.shuffle(&mut any);
        let [x, y] = lines;
        let order = pick(
            rng,
            [
                [x, y, 1, 0],
                [x, y, 1, 0],
                [x, y, 1, 0],
                [x, 1, y, 0],
                [1, 0, x, y],
                [1, x, y, 0],
                any,
            ],
        );
        let shared = pick(rng, [0, 0, 1, 1, 2, 3, 4, 4, 4, 4, 4, 4]) + if is_input { 0 } else { 4 };
        let (mut strides, mut next) = ([0; 4], pick(rng, [1, 1, 1, 1, 1, 1, 2, 3]));
        for axis in order {
            strides[axis] = if axis == shared {
                pick(rng, [0, 0, 0, 1])
            } else {
                next
            };
            if axis != shared {
                next = (next * shape[axis].max(1) + pick(rng, [0, 0, 0, 0, 1, 5]))
                    .next_multiple_of(unit);
            }
        }
        Self {
            offset: unit * pick(rng, [0, 0, 1, 3, 8]),
            shape,
            strides,
            is_conjugated: is_input && rng.bool(),
        }
    }
}

impl TensorJob {
    /// A job of up to about so many `elements` and multiplications.
    pub fn draw(seed: u64, elements: usize, work: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let element = if rng.bool() {
            pick(rng, Type::ALL)
        } else {
            pick(rng, [Type::C64, Type::C128])
        };
        let most = pick(
            rng,
            [
                [4; 3],
                [8; 3],
                [32; 3],
                [32; 3],
                [200; 3],
                [8, 8, 20_000],
                [20_000, 8, 8],
                [8, 20_000, 8],
            ],
        );
        let [m, n, k] = most.map(|most| log_uniform(rng, 1, most));
        let (grain, is_indexed) = (pick(rng, [1, 1, 1, 8]), rng.u8(..6) == 0);
        let is_flat = is_indexed || rng.u8(..3) == 0;
        let outer = if is_flat {
            1
        } else {
            log_uniform(rng, 2, 1000)
        };
        let mut sizes = [
            m,
            n,
            k * usize::from(rng.u8(..40) > 0),
            outer,
            log_uniform(rng, 1, 3000),
        ];
        loop {
            let [m, n, k, outer, inner] = sizes;
            if outer * inner * ((m + n) * k + m * n) <= elements
                && outer * inner * m * n * k <= work
            {
                break;
            }
            let axis = if outer * inner > 6 {
                rng.usize(3..5)
            } else {
                rng.usize(..3)
            };
            sizes[axis] = sizes[axis].div_ceil(2);
        }
        let [m, n, k] = [0, 1, 2].map(|it| {
            if sizes[it] > 4 {
                sizes[it].next_multiple_of(grain)
            } else {
                sizes[it]
            }
        });
        let ([.., outer, inner], unit) = (sizes, pick(rng, [1, 1, 16 / element.size()]));
        let mut tensor = |[rows, columns]: [usize; 2], is_input: bool| {
            // An input may be cut into other batches than C is.
            let [outer, inner] = if is_input && !is_flat && rng.u8(..12) == 0 {
                [inner, outer]
            } else {
                [outer, inner]
            };
            Tensor::draw(rng, [outer, inner, rows, columns], is_input, unit)
        };
        let (tensors, count) = (
            [
                tensor([m, k], true),
                tensor([k, n], true),
                tensor([m, n], false),
            ],
            outer * inner,
        );
        let call = match rng.u8(..12) {
            _ if is_indexed => {
                let (has_ends, bound) = (rng.bool(), count as u32);
                let terms = if has_ends {
                    rng.usize(..=2 * count)
                } else {
                    count
                };
                let mut lists = Vec::from(
                    [(); 2].map(|()| Vec::from_iter((0..terms).map(|_| rng.u32(..=bound)))),
                );
                let mut ends = Vec::from_iter((0..count).map(|_| rng.u32(..=terms as u32)));
                ends.sort_unstable();
                lists.extend(has_ends.then_some(ends));
                Call::Indexed(lists)
            }
            0..3 => Call::Listed(rng.bool()),
            3 => Call::Batched([
                inner * rng.usize(..outer.div_ceil(2)),
                inner * rng.usize(..outer.div_ceil(2)),
            ]),
            4 => Call::Batched([
                rng.usize(..count.div_ceil(2)),
                rng.usize(..count.div_ceil(2)),
            ]),
            _ => Call::Batched([0; 2]),
        };
        let turned = f64::from(u8::from(element.is_complex()));
        let alpha = pick(
            rng,
            [
                [1.0, 0.0],
                [1.0, 0.0],
                [-1.0, 2.0],
                [2.0, -1.0],
                [0.0, 1.0],
                [-1.0, 1.0],
                [1.0, 1.0],
                [0.0; 2],
            ],
        );
        let beta = pick(
            rng,
            [[0.0; 2], [-0.0; 2], [1.0, 0.0], [-2.0, 1.0], [0.0, -1.0]],
        );
        Self {
            seed,
            element,
            widens: rng.bool(),
            tensors,
            scalars: [alpha, beta].map(|[re, im]| Wide::new(re, im * turned)),
            call,
            is_replayed: rng.u8(..8) == 0,
        }
    }

    /// Runs it, and compares all of C's buffer.
    pub fn check(&self, queue: &Queue) -> Result<()> {
        let run = match (self.element, self.widens) {
            (Type::F16, false) => Self::run::<f16, f16>,
            (Type::F16, true) => Self::run::<f16, f32>,
            (Type::Bf16, false) => Self::run::<bf16, bf16>,
            (Type::Bf16, true) => Self::run::<bf16, f32>,
            (Type::F32, _) => Self::run::<f32, f32>,
            (Type::F64, _) => Self::run::<f64, f64>,
            (Type::C64, _) => Self::run::<Complex<f32>, Complex<f32>>,
            (Type::C128, _) => Self::run::<Complex<f64>, Complex<f64>>,
        };
        run(self, queue).with_context(|| format!("{:.900}", format!("{self:?}")))
    }

    /// For a product of a list: whether its A is conjugated once more, and its rows.
    fn twist(&self, product: usize) -> (bool, usize) {
        let rows = self.tensors[2].shape[2];
        match self.call {
            Call::Listed(false) => (self.seed.is_multiple_of(2) && product % 5 > 2, rows),
            Call::Listed(true) => (product % 5 > 2, rows - (product % 3).min(rows - 1)),
            _ => (false, rows),
        }
    }

    /// The matrices of A and B whose products go into one of C, or `None` if the call leaves it alone.
    fn terms(&self, product: usize) -> Option<Vec<[usize; 2]>> {
        let count = self.tensors[2].count();
        match &self.call {
            Call::Batched([front, back]) => (*front..count - back)
                .contains(&product)
                .then(|| vec![[product; 2]]),
            Call::Listed(_) => Some(vec![[product; 2]]),
            Call::Indexed(lists) => {
                let terms =
                    terms_of(lists, product).map(|it| [0, 1].map(|list| lists[list][it] as usize));
                Some(terms.filter(|it| it[0].max(it[1]) < count).collect())
            }
        }
    }

    fn multiply<I: Value<Scalar: Value>, O: Value + Output<I>>(
        &self,
        queue: &Queue,
        inputs: &[Buffer<I>; 2],
        lists: &[Buffer<u32>],
        output: &mut Buffer<O>,
    ) -> Result<()> {
        fn trimmed<M: DoubleEndedIterator>(mut all: M, [front, back]: [usize; 2]) -> M {
            all.by_ref().take(front).for_each(drop);
            all.by_ref().rev().take(back).for_each(drop);
            all
        }
        let ([left, right, result], [alpha, beta]) =
            (self.tensors, self.scalars.map(Value::nearest));
        let (a, b) = (left.view(&inputs[0])?, right.view(&inputs[1])?);
        let c = MatricesMut::with_strides(
            output.slice_mut(result.offset..)?,
            result.shape,
            result.strides,
        )?;
        match self.call {
            Call::Batched(ends) => queue.gemm_batched(
                alpha,
                trimmed(a, ends),
                trimmed(b, ends),
                beta,
                trimmed(c, ends),
            ),
            Call::Listed(_) => {
                let a = a.enumerate().map(|(product, matrix)| {
                    let (flips, rows) = self.twist(product);
                    (if flips { matrix.conjugate() } else { matrix })
                        .submatrix(..rows, ..)
                        .unwrap()
                });
                let c = c
                    .enumerate()
                    .map(|(product, it)| it.submatrix(..self.twist(product).1, ..).unwrap());
                queue.gemm_batched(alpha, a, b, beta, c)
            }
            Call::Indexed(_) => queue.gemm_indexed(
                alpha,
                a,
                &lists[0],
                b,
                &lists[1],
                lists.get(2).map(Buffer::as_slice),
                beta,
                c,
            ),
        }?;
        Ok(())
    }

    fn run<I: Value<Scalar: Value>, O: Value + Output<I>>(&self, queue: &Queue) -> Result<()> {
        let (rng, [left, right, result], [alpha, beta]) =
            (&mut Rng::with_seed(self.seed), self.tensors, self.scalars);
        // Whatever must not count is NaN.
        let mut value = |scalar: Wide| match scalar {
            Wide::ZERO => f64::NAN.into(),
            _ => Wide::new(pick(rng, [-1.0, 1.0]), pick(rng, [-2.0, -1.0, 1.0, 2.0])),
        };
        let [a, b] = [left, right].map(|it| it.image::<I>(f64::NAN, || value(alpha)));
        let before = result.image::<O>(GUARD, || value(beta));
        let (inputs, mut output) = (
            [queue.upload(&a)?, queue.upload(&b)?],
            queue.upload(&before)?,
        );
        let lists = match &self.call {
            Call::Indexed(lists) => lists
                .iter()
                .map(|it| queue.upload(it))
                .collect::<Result<_, _>>()?,
            _ => Vec::new(),
        };
        match self.is_replayed {
            true => drop(
                queue.replay(
                    &queue
                        .capture(|q| self.multiply(q, &inputs, &lists, &mut output))?
                        .0,
                )?,
            ),
            false => self.multiply(queue, &inputs, &lists, &mut output)?,
        }

        let mut found = queue.to_vec(&output)?;
        let [a, b] = [a, b].map(|it| Vec::from_iter(it.into_iter().map(I::exact)));
        let (k, columns) = (
            if alpha == Wide::ZERO {
                0
            } else {
                left.shape[3]
            },
            result.shape[3],
        );
        for product in 0..result.count() {
            let (Some(terms), (flips, rows)) = (self.terms(product), self.twist(product)) else {
                continue;
            };
            let [of_a, of_b] = [left.is_conjugated != flips, right.is_conjugated]
                .map(|it| if it { -1.0 } else { 1.0 });
            for element @ [row, column] in
                (0..rows * columns).map(|at| [at / columns, at % columns])
            {
                let mut sum = Wide::ZERO;
                for &[x, y] in &terms {
                    let (x, y, mut at) = (left.place(x, [row, 0]), right.place(y, [0, column]), 0);
                    while at < k {
                        let (p, q) = (a[x + at * left.strides[3]], b[y + at * right.strides[2]]);
                        sum.re += p.re * q.re - of_a * p.im * of_b * q.im;
                        sum.im += p.re * of_b * q.im + of_a * p.im * q.re;
                        at += 1;
                    }
                }
                let at = result.place(product, element);
                let old = if beta == Wide::ZERO {
                    Wide::ZERO
                } else {
                    beta * before[at].exact()
                };
                let right = O::nearest(alpha * sum + old);
                ensure!(
                    found[at] == right,
                    "{element:?} of product {product} is {:?}, not {right:?}",
                    found[at]
                );
                found[at] = before[at];
            }
        }
        cuda_copy_tests::expect::compare(&found, &before)
            .context("what is no element of C has changed")
    }
}
