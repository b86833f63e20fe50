//! A draw of routed rows or indexed sums, with its indices on the device.

use anyhow::{Result, anyhow};
use cuda_copy::{Buffer, Fence, MatMut, Queue};
use cuda_copy_tests::draws::{Draw, terms_of};
use cuda_copy_tests::product::Product;
use cuda_copy_tests::real::Value;

use super::operands::{Inputs, Number, conjugate_if, even};
use super::samples::{self, Sample};
use crate::bench::Bench;

pub struct Chosen {
    pub draw: Draw,
    pub lists: Vec<Vec<u32>>,
    on_device: Vec<Buffer<u32>>,
}

impl Chosen {
    pub fn new(b: &Bench, draw: Draw) -> Result<Self> {
        let lists = draw.lists();
        let on_device = lists
            .iter()
            .map(|it| b.setup.upload(it))
            .collect::<Result<_, _>>()?;
        b.setup.synchronize()?;
        Ok(Self {
            draw,
            lists,
            on_device,
        })
    }

    pub fn call<T: Number>(
        &self,
        queue: &Queue,
        inputs: &Inputs<T>,
        out: &mut Buffer<T>,
    ) -> cuda_copy::Result<Fence> {
        let (draw, first) = (&self.draw, &self.draw.product);
        let [alpha, beta] = [1.0, draw.adds.into()].map(Value::nearest);
        let b = even!(draw, 1, inputs.buffers[1], slice, matrices);
        match &self.on_device[..] {
            [ids] => {
                let y = out.slice_mut(first.starts[2]..)?;
                let y = MatMut::with_strides(y, ids.len(), first.mnk[1], first.pitch(2), 1)?;
                let routed = T::ROUTED.expect("a line with routed rows has a real type");
                routed(
                    queue,
                    [1.0, draw.adds.into()],
                    inputs.matrix(0, first),
                    b,
                    ids,
                    y,
                )
            }
            lists => {
                let a = even!(draw, 0, inputs.buffers[0], slice, matrices);
                let (a, b) = (
                    conjugate_if(first.conjugated[0], a),
                    conjugate_if(first.conjugated[1], b),
                );
                let (c, ends) = (even!(draw, 2, out, slice_mut, matrices_mut), lists.get(2));
                queue.gemm_indexed(
                    alpha,
                    a,
                    &lists[0],
                    b,
                    &lists[1],
                    ends.map(Buffer::as_slice),
                    beta,
                    c,
                )
            }
        }
    }

    /// The product of these two matrices.
    fn product(&self, left: u32, right: u32) -> Product {
        let first = self.draw.product;
        let starts = [
            first.nth(left as usize).starts[0],
            first.nth(right as usize).starts[1],
            first.starts[2],
        ];
        Product { starts, ..first }
    }

    /// Fails if a sampled element is wrong after one call.
    pub fn check<T: Number>(&self, b: &Bench, inputs: &Inputs<T>, out: &Buffer<T>) -> Result<()> {
        let (first, each) = (self.draw.product, self.draw.choice.each);
        let sample = |(product, element @ [row, column]): (usize, [usize; 2])| {
            let sum = match &self.lists[..] {
                [ids] => {
                    let row = product * first.mnk[0] + row;
                    inputs.sum(&self.product(0, ids[row]), [row / each, column])
                }
                lists => {
                    let terms =
                        terms_of(lists, product).map(|it| self.product(lists[0][it], lists[1][it]));
                    terms.map(|it| inputs.sum(&it, element)).sum()
                }
            };
            Sample {
                product,
                element,
                place: first.nth(product).place(2, element),
                sum,
            }
        };
        let samples = samples::choose(
            self.draw.matrices(2),
            |_| first.shape(2),
            first.mnk[2] * each,
        );
        let fault = samples::fault(b, out, self.draw.adds, &Vec::from_iter(samples.map(sample)))?;
        fault.map_or(Ok(()), |fault| Err(anyhow!(fault)))
    }
}
