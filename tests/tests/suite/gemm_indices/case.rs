//! One call with indices, its operands on the device, and its exact result.

use std::marker::PhantomData;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, pod_collect_to_vec};
use cuda_copy::{Buffer, Fence, Output, Queue};
use cuda_copy_tests::real::Real;
use fastrand::Rng;

use crate::queue::exact::store::Store;

#[derive(Clone, Debug)]
pub enum Indices {
    /// A and C are x and y, one matrix each.
    Routed { ids: Vec<u32> },
    Indexed {
        lists: [Vec<u32>; 2],
        ends: Option<Vec<u32>>,
    },
}

impl Indices {
    pub fn lists(&self) -> Vec<&[u32]> {
        match self {
            Self::Routed { ids } => vec![ids],
            Self::Indexed { lists, ends } => lists.iter().chain(ends).map(|it| &it[..]).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub stores: [Store; 3],
    pub indices: Indices,
    pub alpha: f64,
    pub beta: f64,
}

/// A row of a matrix: the number of each.
type Row = (usize, usize);

impl Case {
    /// Dense, row-major operands.
    pub fn routed([inputs, n, k]: [usize; 3], matrices: usize, ids: Vec<u32>) -> Self {
        let stores = [(1, [inputs, k]), (matrices, [k, n]), (1, [ids.len(), n])];
        Self::dense(stores, Indices::Routed { ids })
    }

    /// As [`routed`](Self::routed), with `pool` matrices in A and in B.
    pub fn indexed(
        [m, n, k]: [usize; 3],
        pool: usize,
        lists: [Vec<u32>; 2],
        ends: Option<Vec<u32>>,
    ) -> Self {
        let sums = ends.as_ref().unwrap_or(&lists[0]).len();
        Self::dense(
            [(pool, [m, k]), (pool, [k, n]), (sums, [m, n])],
            Indices::Indexed { lists, ends },
        )
    }

    fn dense(stores: [(usize, [usize; 2]); 3], indices: Indices) -> Self {
        let stores = stores.map(|(count, shape)| Store::dense(count, shape, true));
        Self {
            stores,
            indices,
            alpha: 1.0,
            beta: 0.0,
        }
    }

    /// For a failure's message, which has no room for the indices.
    pub fn summary(&self) -> String {
        let lens = Vec::from_iter(self.indices.lists().iter().map(|it| it.len()));
        format!(
            "{:?}, lists of {lens:?}, alpha {}, beta {}",
            self.stores, self.alpha, self.beta
        )
    }

    /// Calls `visit` with each row of C and its terms, each a row of A and a matrix of B.
    fn each_row(&self, mut visit: impl FnMut(Row, &[(Row, usize)])) {
        let [a, b, c] = &self.stores;
        match &self.indices {
            Indices::Routed { ids } => {
                for (row, &id) in ids.iter().enumerate() {
                    let term = ((0, row / (ids.len() / a.shape[0])), id as usize);
                    visit((0, row), (term.1 < b.count).then_some(term).as_slice());
                }
            }
            Indices::Indexed {
                lists: [left, right],
                ends,
            } => {
                let mut first = 0;
                for sum in 0..c.count {
                    let end = ends
                        .as_ref()
                        .map_or(sum + 1, |it| it[sum] as usize)
                        .clamp(first, left.len());
                    let pairs = (first..end).map(|it| (left[it] as usize, right[it] as usize));
                    let pairs = pairs.filter(|&(left, right)| left < a.count && right < b.count);
                    for row in 0..c.shape[0] {
                        visit(
                            (sum, row),
                            &Vec::from_iter(
                                pairs.clone().map(|(left, right)| ((left, row), right)),
                            ),
                        );
                    }
                    first = end;
                }
            }
        }
    }

    /// Operands of small integers, whose sums are exact. What must not count is NaN.
    pub fn upload<I: Real, O: Real + Output<I>>(&self, queue: &Queue) -> Result<Uploaded<I, O>> {
        let rng = &mut Rng::with_seed(1);
        self.upload_values(queue, |operand| {
            match [self.alpha, self.alpha, self.beta][operand] {
                0.0 => f64::NAN,
                _ => rng.i8(-3..=3).into(),
            }
        })
    }

    /// `value` gives each element of an operand in turn, row by row.
    pub fn upload_values<I: Real, O: Real + Output<I>>(
        &self,
        queue: &Queue,
        mut value: impl FnMut(usize) -> f64,
    ) -> Result<Uploaded<I, O>> {
        fn image<T: Real>(store: &Store, mut value: impl FnMut() -> f64) -> Vec<T> {
            let mut image: Vec<T> = pod_collect_to_vec(&store.blank(size_of::<T>()));
            for (start, [down, across]) in (0..store.count).map(|it| store.place(it)) {
                for row in 0..store.shape[0] {
                    (0..store.shape[1])
                        .for_each(|it| image[start + row * down + it * across] = T::of(value()));
                }
            }
            image
        }
        let [a, b] = [0, 1].map(|operand| image::<I>(&self.stores[operand], || value(operand)));
        let c = image::<O>(&self.stores[2], || value(2));
        let lists = self.indices.lists().into_iter().map(|it| queue.upload(it));
        Ok(Uploaded {
            inputs: [
                self.stores[0].upload(queue, cast_slice(&a), size_of::<I>())?,
                self.stores[1].upload(queue, cast_slice(&b), size_of::<I>())?,
            ],
            output: self.stores[2].upload(queue, cast_slice(&c), size_of::<O>())?,
            lists: lists.collect::<Result<_, _>>()?,
            images: [a, b].map(|it| it.into_iter().map(I::wide).collect()),
            old: c,
            case: self.clone(),
            _input: PhantomData,
        })
    }

    /// Makes the call, and compares all of C and what lies between its lines.
    pub fn check<I: Real, O: Real + Output<I>>(&self, queue: &Queue) -> Result<()> {
        let run = || {
            let mut uploaded = self.upload::<I, O>(queue)?;
            uploaded.multiply(queue)?;
            uploaded.verify(queue)
        };
        run().with_context(|| format!("{}: {}", std::any::type_name::<(I, O)>(), self.summary()))
    }
}

pub struct Uploaded<I, O> {
    pub case: Case,
    pub inputs: [Buffer<u8>; 2],
    pub lists: Vec<Buffer<u32>>,
    pub output: Buffer<u8>,
    images: [Vec<f64>; 2],
    /// C's image before the call.
    old: Vec<O>,
    _input: PhantomData<I>,
}

fn scalar<I: Real>(value: f64) -> I::Scalar {
    bytemuck::try_cast(value).unwrap_or_else(|_| bytemuck::cast(value as f32))
}

impl<I: Real, O: Real + Output<I>> Uploaded<I, O> {
    pub fn multiply(&mut self, queue: &Queue) -> Result<Fence> {
        let Case {
            stores,
            alpha,
            beta,
            ..
        } = self.case;
        let (mut a, b) = (
            stores[0].view::<I>(&self.inputs[0])?,
            stores[1].view(&self.inputs[1])?,
        );
        let (mut c, [alpha, beta]) = (
            stores[2].view_mut::<O>(&mut self.output)?,
            [alpha, beta].map(scalar::<I>),
        );
        Ok(match &self.lists[..] {
            [ids] => {
                let (x, y) = a.next().zip(c.next()).context("no matrix")?;
                queue.gemm_routed(alpha, x, b, ids, beta, y)?
            }
            lists => {
                let ends = lists.get(2).map(Buffer::as_slice);
                queue.gemm_indexed(alpha, a, &lists[0], b, &lists[1], ends, beta, c)?
            }
        })
    }

    /// Enqueues writing other indices, which are as many.
    pub fn reindex(&mut self, queue: &Queue, indices: Indices) -> Result<()> {
        for (buffer, list) in self.lists.iter_mut().zip(indices.lists()) {
            queue.write(buffer, list)?;
        }
        self.case.indices = indices;
        Ok(())
    }

    /// The image of C.
    pub fn result(&self, queue: &Queue) -> Result<Vec<O>> {
        Ok(pod_collect_to_vec(&self.case.stores[2].download(
            queue,
            &self.output,
            size_of::<O>(),
        )?))
    }

    /// Checks the result of one call. That is then what the next one starts from.
    pub fn verify(&mut self, queue: &Queue) -> Result<()> {
        let Case {
            stores: [a, b, c],
            alpha,
            beta,
            ..
        } = self.case;
        let (found, mut sums) = (self.result(queue)?, vec![0.0; c.shape[1]]);
        self.case.each_row(|(matrix, row), terms| {
            let terms = if alpha == 0.0 || a.shape[1] == 0 {
                &[]
            } else {
                terms
            };
            sums.fill(0.0);
            for &((left, left_row), right) in terms {
                let ((from_a, in_a), (from_b, in_b)) = (a.place(left), b.place(right));
                for k in 0..a.shape[1] {
                    let (x, line) = (
                        self.images[0][from_a + left_row * in_a[0] + k * in_a[1]],
                        from_b + k * in_b[0],
                    );
                    for (column, sum) in sums.iter_mut().enumerate() {
                        *sum += x * self.images[1][line + column * in_b[1]];
                    }
                }
            }
            let (start, [down, across]) = c.place(matrix);
            for (column, sum) in sums.iter().enumerate() {
                let cell = &mut self.old[start + row * down + column * across];
                let product = if terms.is_empty() { 0.0 } else { alpha * sum };
                *cell = O::of(product + if beta == 0.0 { 0.0 } else { beta * cell.wide() });
            }
        });
        for (at, (found, wanted)) in found.iter().zip(&self.old).enumerate() {
            let is_same =
                found == wanted || bytemuck::bytes_of(found) == bytemuck::bytes_of(wanted);
            ensure!(
                is_same,
                "element {at} of C's image is {found:?}, not {wanted:?}"
            );
        }
        Ok(())
    }
}
