//! Operands that go through scratch memory, because cuBLAS would get them wrong where they are.

use std::collections::BTreeMap;

use cuda_copy_kernels::gemm::{self, Kind, Repack, Scaling, Table};
use cuda_rt::Memcpy;

use super::faults::{FAR_STEP, Fault, Faults, has_far_lines, has_far_steps};
use super::product::{Fused, Operand, Product};
use crate::gemm::run::repack_config;
use crate::launch::{RawLaunch, kernels};
use crate::{Buffer, Error, ErrorKind, Kernel, Operation, Result, Space, Stream, Submission};

/// cuBLASLt may load so many bytes at a time. It does so from a bias or a scale whatever it is told.
const ALIGNMENT: u64 = 16;
/// The terms in a sum of zeros, which every type can take.
const ZERO_TERMS: u64 = 16;

/// Lines that are far apart are copied together if one of each matrix has at most so many elements in all.
/// That takes at most a sixteenth of the memory that they span.
const SHORT_LINES: u64 = 1 << 20;

/// The first line of a batch of matrices, and the bytes to the next line and to the next matrix.
type Place = (u64, [u64; 2]);

fn place(of: &Product, operand: usize) -> Place {
    (
        of.operands[operand].address,
        [of.pitch(operand), of.step(operand)],
    )
}

#[derive(Clone, Copy)]
struct Move {
    to: Place,
    from: Place,
    /// The bytes in a line.
    width: u64,
    /// The lines in a matrix, and the matrices.
    counts: [u64; 2],
}

/// The scratch buffers of one operation.
pub(super) struct Scratch<'a> {
    stream: &'a Stream,
    faults: Faults,
    buffers: Vec<Buffer<u8>>,
    moves: Moves,
    /// The copy of each input that has been compacted, and its leading dimension. The key is the input's
    /// place, the length and number of its lines, and the number of its matrices. An operation's products
    /// all have the same types.
    compacted: BTreeMap<(Place, [u64; 2], u64), (Operand, i32)>,
}

/// The copies into scratch memory, and back out of it.
#[derive(Default)]
pub(super) struct Moves {
    before: Vec<Move>,
    /// Those of scale vectors, which the repacking kernel makes, since they may repeat one element.
    scales: Option<(Kernel, Vec<Repack>)>,
    after: Vec<Move>,
}

/// A quick test that spares most products the full one: these never [need addresses](needs_addresses).
#[inline]
pub(super) fn is_ordinary([m, n, k]: [u32; 3], strides: &[u32]) -> bool {
    m > 1 && n > 1 && k > 0 && strides.iter().all(|&it| it < FAR_STEP)
}

/// Whether the way round a fault of `product` takes the addresses of its matrices, which a table hides.
#[inline]
pub(super) fn needs_addresses(faults: Faults, product: &Product) -> bool {
    let [mnk, leading] =
        [product.sizes.mnk, product.sizes.leading].map(|it| it.map(i32::unsigned_abs));
    if is_ordinary(mnk, &leading) {
        return false;
    }
    faults.threaten(
        &[
            Fault::EmptySum,
            Fault::EmptyComplexSum,
            Fault::FarLines,
            Fault::FarStep,
        ],
        product,
    ) || faults.threaten(&Fault::OF_VECTORS, product)
}

impl<'a> Scratch<'a> {
    pub(super) fn new(stream: &'a Stream, faults: Faults) -> Self {
        Self {
            stream,
            faults,
            buffers: Vec::new(),
            moves: Moves::default(),
            compacted: BTreeMap::new(),
        }
    }

    /// Rewrites `product` as one that cuBLAS gets right.
    pub(super) fn protect(&mut self, product: &mut Product) -> Result<()> {
        if product.fusion.is_none() && !needs_addresses(self.faults, product) {
            return Ok(());
        }
        // The plan has given such products a call each, so this only keeps a mistake there from a wrong result.
        if product.is_listed {
            let [m, n, k] = product.mnk();
            let message = format!(
                "this cuBLAS can get products of sizes {m}, {n} and {k} wrong, and the way round needs their addresses"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // With nothing to add to C, cuBLASLt may skip the epilogue too.
        let is_fused = product.fusion.is_some();
        if (is_fused && (product.mnk()[2] == 0 || product.alpha == Scaling::ZERO))
            || self.faults.threaten(&[Fault::EmptySum], product)
        {
            self.sum_zeros(product)?;
        }
        if self
            .faults
            .threaten(&[Fault::FarLines, Fault::FarStep], product)
        {
            (0..3).try_for_each(|operand| self.compact(product, operand))?;
        }
        let [m, n, _] = product.mnk();
        if self.faults.threaten(&Fault::OF_VECTORS, product) {
            self.widen(product)?;
        }
        if self.faults.threaten(&[Fault::GeluInPlace], product) {
            self.separate(product)?;
        }
        let bias_has_grown = product.mnk()[0] > m;
        self.lay_scales_out(product, [m, n])?;
        let left = if product.has_scale_vectors() { 1 } else { 3 };
        let vectors = product
            .fusion
            .iter_mut()
            .flat_map(|it| &mut it.vectors[..left]);
        for (index, (address, bytes)) in vectors.enumerate() {
            if *bytes > 0 && (!address.is_multiple_of(ALIGNMENT) || index == 0 && bias_has_grown) {
                let copy = self.allocate(Buffer::new, (*bytes).max(ALIGNMENT))?;
                self.moves.before.push(Move {
                    to: (copy, [*bytes; 2]),
                    from: (std::mem::replace(address, copy), [*bytes; 2]),
                    width: *bytes,
                    counts: [1, 1],
                });
            }
        }
        Ok(())
    }

    /// Names the buffers in `operation`, and gives the copies to make in it.
    pub(super) fn join<'s>(&'s mut self, operation: &mut Operation<'s>) -> Result<&'s Moves> {
        for buffer in &mut self.buffers {
            operation.write(buffer)?;
        }
        Ok(&self.moves)
    }

    fn allocate(
        &mut self,
        make: fn(&Stream, Space, usize) -> Result<Buffer<u8>>,
        bytes: u64,
    ) -> Result<u64> {
        // More than any device has is out of memory, however much more.
        let buffer = make(self.stream, Space::Device, bytes.min(1 << 60) as usize)?;
        let address = buffer.as_slice().region().address();
        self.buffers.push(buffer);
        Ok(address)
    }

    /// Gives each input whole and aligned vectors of scales, if either has vectors. The caller's are for so many `lines`.
    fn lay_scales_out(&mut self, product: &mut Product, lines: [u64; 2]) -> Result<()> {
        let (needed, count) = (product.mnk(), product.count as u64);
        let Some(Fused {
            vectors,
            scale_steps: Some(steps),
            ..
        }) = &mut product.fusion
        else {
            return Ok(());
        };
        let (size, mut jobs) = (size_of::<f32>() as u64, Vec::new());
        for (input, ((address, bytes), step)) in vectors[1..].iter_mut().zip(steps).enumerate() {
            let is_repeated = *bytes < lines[input] * size;
            if !is_repeated
                && needed[input] == lines[input]
                && (*address | *step).is_multiple_of(ALIGNMENT)
            {
                continue;
            }
            let (pitch, copies) = (
                needed[input].next_multiple_of(ALIGNMENT / size),
                if *step == 0 { 1 } else { count },
            );
            let copy = self.allocate(Buffer::new, copies * pitch * size)?;
            jobs.push(Repack {
                to: gemm::Place::new(copy, [0, pitch as u32, 1]),
                from: gemm::Place::new(*address, [0, (*step / size) as u32, (!is_repeated).into()]),
                extents: [1, copies as u32, lines[input] as u32],
                element_bytes: size as u16,
                conjugates: 0,
            });
            (*address, *step) = (copy, if *step == 0 { 0 } else { pitch * size });
        }
        if !jobs.is_empty() {
            self.moves.scales = Some((kernels::product(self.stream.device(), Kind::Repack)?, jobs));
        }
        Ok(())
    }

    fn sum_zeros(&mut self, product: &mut Product) -> Result<()> {
        let [m, n, _] = product.mnk();
        let bytes = m.max(n) * ZERO_TERMS * product.operands[0].size;
        let zeros = self.allocate(Buffer::zeros, bytes)?;
        for input in 0..2 {
            (
                product.operands[input].address,
                product.operands[input].stride,
            ) = (zeros, 0);
            product.sizes.leading[input] = ZERO_TERMS as i32;
        }
        (product.sizes.transposed, product.sizes.mnk[2]) = ([true, false], ZERO_TERMS as i32);
        (product.sizes.conjugated, product.alpha) = ([false; 2], Scaling::ONE);
        product.scalars_at = None;
        Ok(())
    }

    /// Brings the lines of an operand together, if they are far apart and short.
    fn compact(&mut self, product: &mut Product, operand: usize) -> Result<()> {
        let far = *product;
        let is_short = far.stored(operand)[0] * far.matrices(operand) <= SHORT_LINES;
        if !is_short || !has_far_lines(&far, operand) && !has_far_steps(&far, operand) {
            return Ok(());
        }
        if operand == 2 {
            return self.replace_result(&far, product);
        }
        // Any number of a list's products may share it.
        let key = (
            place(&far, operand),
            far.stored(operand),
            far.matrices(operand),
        );
        if let Some(&known) = self.compacted.get(&key) {
            (product.operands[operand], product.sizes.leading[operand]) = known;
            return Ok(());
        }
        self.replace_input(&far, product, operand)?;
        let near = (product.operands[operand], product.sizes.leading[operand]);
        self.compacted.insert(key, near);
        Ok(())
    }

    /// Makes an m or n of 1 into 2. No other result depends on the added line, so that is left unset.
    fn widen(&mut self, product: &mut Product) -> Result<()> {
        let narrow = *product;
        for input in (0..2).filter(|&it| narrow.sizes.mnk[it] == 1) {
            product.sizes.mnk[input] = 2;
            self.replace_input(&narrow, product, input)?;
        }
        self.replace_result(&narrow, product)
    }

    /// Has `new` read an input from a copy of `old`'s in scratch memory.
    fn replace_input(&mut self, old: &Product, new: &mut Product, input: usize) -> Result<()> {
        let copy = self.stand_in(old, new, input)?;
        if old.mnk()[2] > 0 {
            self.moves.before.push(copy);
        }
        Ok(())
    }

    /// Computes `new`'s C in scratch memory, in place of `old`'s.
    fn replace_result(&mut self, old: &Product, new: &mut Product) -> Result<()> {
        let copy = self.stand_in(old, new, 2)?;
        if new.reads_c() {
            self.moves.before.push(copy);
        }
        self.moves.after.push(copy.back());
        Ok(())
    }

    /// Gives the result other memory than the C that is added to it. Both get one layout.
    fn separate(&mut self, product: &mut Product) -> Result<()> {
        let in_place = *product;
        let addend = self.stand_in(&in_place, product, 2)?;
        let result = self.stand_in(&in_place, product, 2)?;
        self.moves.before.push(addend);
        self.moves.after.push(result.back());
        if let Some(fusion) = &mut product.fusion {
            fusion.to_addend = addend.to.0.wrapping_sub(result.to.0);
        }
        Ok(())
    }

    /// Gives an operand of `new` scratch memory, and returns the copy of `old`'s into that.
    fn stand_in(&mut self, old: &Product, new: &mut Product, operand: usize) -> Result<Move> {
        let (size, [length, lines]) = (new.operands[operand].size, new.stored(operand));
        // cuBLAS wants a leading dimension of at least 1, also for the empty lines of an empty sum.
        let leading = match length {
            ..=2 => length.max(1),
            _ => (length.next_multiple_of(ALIGNMENT / size)).min(i32::MAX as u64),
        };
        let stride = (leading * lines).next_multiple_of(ALIGNMENT / size);
        let count = old.matrices(operand);
        let address = self.allocate(
            Buffer::new,
            stride.saturating_mul(size).saturating_mul(count),
        )?;
        new.sizes.leading[operand] = leading as i32;
        new.operands[operand].address = address;
        new.operands[operand].stride = if count > 1 { stride } else { 0 };
        let [length, lines] = old.stored(operand);
        Ok(Move {
            to: place(new, operand),
            from: place(old, operand),
            width: length * size,
            counts: [lines, count],
        })
    }
}

impl Moves {
    /// Enqueues the copies in, what `multiply` enqueues, and the copies out.
    ///
    /// # Safety
    ///
    /// The operation must name the scratch, and the operands of the products that were rewritten.
    pub(super) unsafe fn around(
        &self,
        submission: &Submission<'_>,
        multiply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: each copy is between an operand's own elements and the scratch made for them.
        let enqueue = |it: &Move| unsafe { it.enqueue(submission) };
        self.before.iter().try_for_each(enqueue)?;
        if let Some((kernel, jobs)) = &self.scales {
            let table = Table::holding(bytemuck::cast_slice(jobs)).expect("two jobs fit");
            let config =
                repack_config(jobs, submission.stream.device().abilities().multiprocessors)?;
            // SAFETY: that is the kernel's parameter, and each job is from the caller's scales to the scratch made for them.
            unsafe { submission.launch(&RawLaunch::new(kernel, config).parameter(&table)) }?;
        }
        multiply()?;
        self.after.iter().rev().try_for_each(enqueue)
    }
}

impl Move {
    fn back(self) -> Self {
        Self {
            to: self.from,
            from: self.to,
            ..self
        }
    }

    /// # Safety
    ///
    /// The operation must name both ends, which must not overlap.
    unsafe fn enqueue(&self, submission: &Submission<'_>) -> Result<()> {
        let ((dst, to), (src, from), [lines, matrices]) = (self.to, self.from, self.counts);
        // A driver call takes one axis: the longer, unless its rows would overlap.
        let along = usize::from(matrices > lines && to[1].min(from[1]) >= self.width);
        (0..self.counts[1 - along]).try_for_each(|index| {
            let first = Memcpy {
                dst: dst + index * to[1 - along],
                src: src + index * from[1 - along],
                len: self.width as usize,
            };
            let pitches = [to[along] as usize, from[along] as usize];
            // SAFETY: the caller's terms.
            unsafe { submission.copy_rows(first, self.counts[along] as usize, pitches) }
        })
    }
}
