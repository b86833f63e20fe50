//! Makes one draw's call through our API and through cuBLAS, checks both, and times them.

use std::time::Instant;

use anyhow::{Result, bail};
use cuda_copy::{Buffer, Fence, MatMut, Matrices, MatricesMut, Queue};
use cuda_copy_tests::draws::{Draw, Spacing};
use cuda_copy_tests::product::Product;
use cuda_copy_tests::real::Value;
use cuda_rt::cublas::table_alignment;

use super::placement::Placement;
use crate::bench::Bench;
use crate::cases::gemm::chosen::Chosen;
use crate::cases::gemm::cublas::Calls;
use crate::cases::gemm::operands::{Inputs, Number, conjugate_if, listed_results};
use crate::cases::gemm::samples::{self, Sample};
use crate::explorer::{Side, alternate};

const NO_CALL: &str = "it has no such call";

/// The memory that all draws of one type use.
pub struct Arena<T> {
    inputs: Inputs<T>,
    out: Buffer<T>,
    /// Of A, B and C.
    addresses: [u64; 3],
    /// The peer's pointer tables, and their address.
    tables: (Buffer<u64>, u64),
}

impl<T: Number> Arena<T> {
    pub fn new(b: &Bench, draws: &[Draw]) -> Result<Self> {
        let (mut lens, mut listed) = ([1; 3], 1);
        for placement in draws
            .iter()
            .flat_map(|it| [*it, flat(it)])
            .map(Placement::new)
        {
            lens = [0, 1, 2].map(|it| placement.ends[it].max(lens[it]));
            listed = placement.list.len().max(listed);
        }
        let inputs = Inputs::new(b, [lens[0], lens[1]])?;
        let (out, tables) = (b.setup.alloc(lens[2])?, b.setup.alloc(3 * listed)?);
        let (of_out, of_tables) = (b.address(&out)?, b.address(&tables)?);
        Ok(Self {
            addresses: [inputs.addresses[0], inputs.addresses[1], of_out],
            inputs,
            out,
            tables: (tables, of_tables),
        })
    }

    /// Our time in seconds, and cuBLAS's or why it has none. The calls that are checked warm both up.
    pub fn contest(
        &mut self,
        b: &Bench,
        queue: &Queue,
        draw: &Draw,
    ) -> Result<(f64, Result<f64, String>)> {
        let placement = &Placement::new(*draw);
        if draw.spacing.has_indices() {
            return Ok((
                self.contest_with_indices(b, queue, placement)?,
                Err(NO_CALL.into()),
            ));
        }
        let samples = self.samples(placement);
        self.reset(b, placement)?;
        self.ours(queue, placement)?;
        if let Some(fault) = samples::fault(b, &self.out, draw.adds, &samples)? {
            bail!("{fault}");
        }
        self.reset(b, placement)?;
        let no_peer = match self.theirs(b, placement)? {
            Ok(_) => samples::fault(b, &self.out, draw.adds, &samples)?,
            Err(refusal) => Some(format!("{refusal:#}")),
        };
        let (ours, theirs) = alternate(no_peer.is_none(), |side| match side {
            Side::Ours => self.ours(queue, placement),
            Side::Peer => self.theirs(b, placement)?,
        })?;
        Ok((ours, theirs.ok_or_else(|| no_peer.unwrap_or_default())))
    }

    /// For a draw of two levels, our time and that of as many products end to end.
    pub fn beside_flat(&mut self, queue: &Queue, draw: &Draw) -> Result<(f64, f64)> {
        let [nested, flat] = [*draw, flat(draw)].map(Placement::new);
        self.ours(queue, &flat)?;
        let (ours, flat) = alternate(true, |side| match side {
            Side::Ours => self.ours(queue, &nested),
            Side::Peer => self.ours(queue, &flat),
        })?;
        Ok((ours, flat.expect("it was timed")))
    }

    /// Our time for a call with indices, which cuBLAS does not have.
    fn contest_with_indices(
        &mut self,
        b: &Bench,
        queue: &Queue,
        placement: &Placement,
    ) -> Result<f64> {
        let chosen = Chosen::new(b, placement.draw)?;
        self.reset(b, placement)?;
        chosen.call(queue, &self.inputs, &mut self.out)?;
        chosen.check(b, &self.inputs, &self.out)?;
        Ok(alternate(false, |_| {
            time(|| chosen.call(queue, &self.inputs, &mut self.out))
        })?
        .0)
    }

    fn samples(&self, placement: &Placement) -> Vec<Sample> {
        let draw = placement.draw;
        let extents = |index| placement.product(index).shape(2);
        let sample = |(index, element)| {
            let product = placement.product(index);
            Sample {
                product: index,
                element,
                place: product.place(2, element),
                sum: self
                    .inputs
                    .sum_from([0, buffers(&draw)[1]], &product, element),
            }
        };
        samples::choose(draw.count, extents, draw.product.mnk[2])
            .map(sample)
            .collect()
    }

    /// Fills C with what the call adds to, or else with NaN.
    fn reset(&mut self, b: &Bench, placement: &Placement) -> Result<()> {
        let value = samples::before::<T>(placement.draw.adds);
        Ok(b.setup
            .fill(self.out.slice_mut(..placement.ends[2])?, value)?
            .wait()?)
    }

    /// The seconds of one call of ours. Its views are made off the clock.
    fn ours(&mut self, queue: &Queue, Placement { draw, list, .. }: &Placement) -> Result<f64> {
        let [alpha, beta] = [1.0, draw.adds.into()].map(Value::nearest);
        if draw.spacing.is_listed() {
            let [a, b] = [0, 1]
                .map(|input| Vec::from_iter(list.iter().map(|it| self.inputs.matrix(input, it))));
            let mut c = listed_results(&mut self.out, list)?;
            let (a, b, c) = (
                a.iter().copied(),
                b.iter().copied(),
                c.iter_mut().map(MatMut::reborrow),
            );
            return time(|| queue.gemm_batched(alpha, a, b, beta, c));
        }
        let Product {
            starts, conjugated, ..
        } = draw.product;
        let input = |it: usize| {
            let ([shape, strides], buffer) =
                (draw.tensor(it), &self.inputs.buffers[buffers(draw)[it]]);
            Matrices::with_strides(buffer.slice(starts[it]..)?, shape, strides)
                .map(|all| conjugate_if(conjugated[it], all))
        };
        let (mut a, mut b, [shape, strides]) = (input(0)?, input(1)?, draw.tensor(2));
        let mut c = MatricesMut::with_strides(self.out.slice_mut(starts[2]..)?, shape, strides)?;
        if draw.spacing == Spacing::Single
            && let (Some(a), Some(b), Some(c)) = (a.next(), b.next(), c.next())
        {
            return time(|| queue.gemm(alpha, a, b, beta, c));
        }
        time(|| queue.gemm_batched(alpha, a, b, beta, c))
    }

    fn address(&self, product: &Product, operand: usize) -> u64 {
        self.addresses[operand] + (product.starts[operand] * size_of::<T>()) as u64
    }

    fn suits_a_table(&self, product: &Product) -> bool {
        let bytes = |elements: usize| (elements * size_of::<T>()) as u64;
        (0..3).all(|operand| {
            let needed = table_alignment(bytes(product.mnk[2]), bytes(product.pitch(operand)));
            self.address(product, operand).is_multiple_of(needed)
        })
    }

    /// The seconds of one call of cuBLAS, whose tables are built and uploaded on the clock. The inner
    /// error is for a call that cannot be made, and the outer for a fault of the device.
    fn theirs(&mut self, b: &Bench, placement: &Placement) -> Result<Result<f64>> {
        let (Placement { draw, list, .. }, raw) = (placement, b.raw_calls());
        let is_lone = |it: usize| draw.product.conjugated[it] && !draw.product.transposed[it];
        if !draw.spacing.suits_cublas() || is_lone(0) || is_lone(1) {
            return Ok(Err(anyhow::anyhow!(NO_CALL)));
        }
        if !list.iter().all(|product| self.suits_a_table(product)) {
            return Ok(Err(anyhow::anyhow!(
                "too little alignment for a pointer table"
            )));
        }
        raw.with_context(|| {
            let (calls, first, tables) = (
                Calls::<T>::new(raw, draw.adds.into())?,
                &draw.product,
                self.tables.1,
            );
            let matrices = [0, 1, 2].map(|operand| self.address(first, buffers(draw)[operand]));
            let start = Instant::now();
            let mut table = Vec::with_capacity(3 * list.len());
            for operand in 0..3 {
                table.extend(list.iter().map(|product| self.address(product, operand)));
            }
            if !table.is_empty() {
                // SAFETY: the buffer has room for the longest list, and `table` outlives the wait.
                unsafe {
                    raw.copy(
                        tables,
                        table.as_ptr().expose_provenance() as u64,
                        8 * table.len(),
                    )
                }?;
            }
            // SAFETY: the buffers are idle and hold the placement, in which no matrices overlap. Those
            // of a list suit a table.
            let called = unsafe {
                match draw.spacing {
                    Spacing::Single => calls.single(first, matrices),
                    Spacing::Even | Spacing::Shared(_) | Spacing::Gram => {
                        calls.strided(first, matrices, draw.placed().1.map(|it| it[1]), draw.count)
                    }
                    Spacing::Listed => calls.listed(first, tables, draw.count),
                    Spacing::Mixed | Spacing::MixedRows => {
                        calls.grouped(&calls.groups(list), tables)
                    }
                    _ => unreachable!("cuBLAS has no such call"),
                }
            };
            raw.synchronize()?;
            Ok(called.map(|()| start.elapsed().as_secs_f64()))
        })
    }
}

/// `draw`, with one level if it has two.
fn flat(draw: &Draw) -> Draw {
    let spacing = if draw.spacing.has_levels() {
        Spacing::Even
    } else {
        draw.spacing
    };
    Draw { spacing, ..*draw }
}

/// Which of the three buffers each operand is in.
fn buffers(draw: &Draw) -> [usize; 3] {
    [0, usize::from(draw.spacing != Spacing::Gram), 2]
}

/// The seconds from a call to its completion.
fn time(call: impl FnOnce() -> cuda_copy::Result<Fence>) -> Result<f64> {
    let start = Instant::now();
    call()?.wait()?;
    Ok(start.elapsed().as_secs_f64())
}
