//! Batched matrix products on the CPU, in cuBLAS's column-major layout.

use half::f16;
use num_complex::Complex64;

use super::{Access, Element, Run, Value, code};

impl Element {
    /// Checks an access to `len` elements, and hands their bytes to `visit`.
    fn with(
        self,
        run: &mut Run<'_>,
        (address, len): (u64, usize),
        access: Access,
        visit: impl FnOnce(*mut [u8]),
    ) -> Option<()> {
        let bytes = len as u64 * self.size();
        let first = run.touch_aligned(address, bytes, self.size(), access)?;
        visit(std::ptr::slice_from_raw_parts_mut(first, bytes as usize));
        Some(())
    }

    fn load<V: Value>(self, run: &mut Run<'_>, at: (u64, usize), into: &mut Vec<V>) -> Option<()> {
        self.with(run, at, Access::Read, |bytes| {
            // SAFETY: `touch` vouches for the bytes, and no other work runs meanwhile.
            let bytes = unsafe { &*bytes };
            into.extend(
                bytes
                    .chunks_exact(self.size() as usize)
                    .map(|bytes| V::decode(self, bytes)),
            );
        })
    }
}

/// How products are summed.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// The sum is rounded to `f16` at each step.
    Half,
    /// The inputs are rounded to 10 bits of mantissa.
    Tf32,
    Full,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    Value([f64; 2]),
    /// Read from device memory when the work runs.
    At(u64, Element),
}

/// Where the matrices of a batch are.
#[derive(Clone, Copy)]
pub enum Matrices {
    /// The first one's address, and the distance to the next in elements.
    Strided(u64, i64),
    /// The address of a table of addresses, which is read when the work runs.
    Table(u64),
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub matrices: Matrices,
    pub element: Element,
    pub leading: u64,
    pub transposed: bool,
    pub conjugated: bool,
}

/// `C = alpha × A × B + beta × C` for each of `batch` matrices, where C is `m` by `n`.
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub alpha: Scalar,
    pub beta: Scalar,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub precision: Precision,
    pub fusion: Fusion,
    pub flaw: Option<Flaw>,
}

/// What a fault of cuBLAS does to a product.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    /// So many of each sum's last terms are left out.
    LostTerms(usize),
    /// The sums are made even with an alpha of zero.
    ReadsInputs,
    /// The product is rounded to C's type before C is added.
    RoundsEarly,
    WrongValues,
    IllegalAddress,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    Relu,
    Gelu,
}

impl Activation {
    fn of(self, x: f64) -> f64 {
        match self {
            // A NaN stays one, which `max` would not see to.
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Gelu => {
                let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3));
                x / 2.0 * (1.0 + inner.tanh())
            }
        }
    }
}

/// What cuBLASLt adds to a product.
#[derive(Default)]
pub struct Fusion {
    /// The address and type of a value for each row of C.
    pub bias: Option<(u64, Element)>,
    pub activation: Option<Activation>,
    /// The distance from the result to the C that is added to it, modulo 2⁶⁴.
    pub to_addend: u64,
    /// The addresses of `f32` factors of alpha.
    pub scales: Vec<u64>,
    /// Whether those are of one for each row of C, and then of one for each column.
    pub scales_are_vectors: bool,
    /// Whether the kernel assumes more alignment than an address has.
    pub is_misaligned: bool,
}

impl Scalar {
    fn get<V: Value>(self, run: &mut Run<'_>) -> Option<V> {
        match self {
            Self::Value(value) => Some(V::of(value)),
            Self::At(address, element) => {
                let mut value = Vec::new();
                element.load(run, (address, 1), &mut value)?;
                value.pop()
            }
        }
    }
}

impl Operand {
    fn address(&self, run: &mut Run<'_>, index: usize, gemm: &Gemm) -> Option<u64> {
        match self.matrices {
            Matrices::Strided(first, stride) => {
                let step = stride.wrapping_mul(self.element.size() as i64);
                Some(first.wrapping_add_signed(step.wrapping_mul(index as i64)))
            }
            Matrices::Table(table) => {
                let address = run.read::<u64>(table.wrapping_add(8 * index as u64), 1)?[0];
                if !address.is_multiple_of(gemm.table_alignment(self)) {
                    run.fault(code::MISALIGNED_ADDRESS);
                    return None;
                }
                Some(address)
            }
        }
    }

    fn column(&self, matrix: u64, column: usize) -> u64 {
        matrix.wrapping_add((column as u64 * self.leading).wrapping_mul(self.element.size()))
    }
}

impl Gemm {
    /// cuBLAS cannot see the addresses in a table, so for the tensor cores it picks kernels that
    /// assume an alignment. Its manual goes by k, and the TF32 kernels also go by the strides.
    fn table_alignment(&self, operand: &Operand) -> u64 {
        let (input, is_tf32) = (self.a.element.size(), self.precision == Precision::Tf32);
        let by_k = match self.k as u64 * input {
            _ if input > 2 && !is_tf32 => 1,
            bytes if bytes.is_multiple_of(16) => 16,
            bytes if bytes.is_multiple_of(4) => 4,
            _ => 1,
        };
        let line = if is_tf32 {
            operand.leading * operand.element.size()
        } else {
            1
        };
        by_k.max(1 << (line | 16).trailing_zeros())
    }

    /// Matrix `index` of an input, transposed if asked, as `rows` by `columns` with no gaps.
    fn input<V: Value>(
        &self,
        run: &mut Run<'_>,
        operand: &Operand,
        index: usize,
        (rows, columns): (usize, usize),
    ) -> Option<Vec<V>> {
        let matrix = operand.address(run, index, self)?;
        let (length, count) = if operand.transposed {
            (columns, rows)
        } else {
            (rows, columns)
        };
        let mut values = Vec::<V>::new();
        for column in 0..count {
            operand
                .element
                .load(run, (operand.column(matrix, column), length), &mut values)?;
        }
        if operand.transposed {
            values = (0..values.len())
                .map(|at| values[at % rows * columns + at / rows].conjugate_if(operand.conjugated))
                .collect();
        }
        if self.precision == Precision::Tf32 {
            let round = |it: f64| match it.is_finite() {
                true => f32::from_bits(((it as f32).to_bits() + 0x1000) & !0x1fff).into(),
                false => it,
            };
            values
                .iter_mut()
                .for_each(|value| *value = value.map(round));
        }
        Some(values)
    }

    pub fn run(&self, run: &mut Run<'_>) -> Option<()> {
        match self.c.element.part() {
            Some(_) => self.run_as::<Complex64>(run),
            None => self.run_as::<f64>(run),
        }
    }

    fn run_as<V: Value>(&self, run: &mut Run<'_>) -> Option<()> {
        let &Self {
            m, n, c, precision, ..
        } = self;
        if self.fusion.is_misaligned {
            run.fault(code::MISALIGNED_ADDRESS);
            return None;
        }
        if self.flaw == Some(Flaw::IllegalAddress) {
            run.fault(code::ILLEGAL_ADDRESS);
            return None;
        }
        let (mut alpha, beta) = (self.alpha.get::<V>(run)?, self.beta.get::<V>(run)?);
        let mut of_lines: [Vec<V>; 2] = Default::default();
        for ((&scale, len), vector) in self.fusion.scales.iter().zip([m, n]).zip(&mut of_lines) {
            match self.fusion.scales_are_vectors {
                true => Element::F32.load(run, (scale, len), vector)?,
                false => alpha = alpha * Scalar::At(scale, Element::F32).get(run)?,
            }
        }
        let mut bias = Vec::<V>::new();
        if let Some((address, element)) = self.fusion.bias {
            element.load(run, (address, m), &mut bias)?;
        }
        // With nothing to add, the inputs are not read.
        let skips_sums = alpha.parts() == [0.0; 2] && self.flaw != Some(Flaw::ReadsInputs);
        let k = if skips_sums { 0 } else { self.k };
        let (terms, error) = match self.flaw {
            Some(Flaw::LostTerms(lost)) => (k.saturating_sub(lost), None),
            Some(Flaw::WrongValues) => (k, Some(V::of([1.0, 0.0]))),
            _ => (k, None),
        };
        // cuBLAS's batched kernels look at beta's bits, so -0.0 reads C.
        let reads_c = beta.parts().map(f64::to_bits) != [0; 2];
        let (mut sums, mut addend) = (Vec::<V>::new(), Vec::<V>::new());
        for index in 0..self.batch {
            let (mut a, mut b) = (Vec::<V>::new(), Vec::<V>::new());
            if k > 0 {
                a = self.input(run, &self.a, index, (m, k))?;
                b = self.input(run, &self.b, index, (k, n))?;
            }
            let matrix = c.address(run, index, self)?;
            for column in 0..n {
                addend.clear();
                if self.fusion.to_addend != 0 && reads_c {
                    let old = c.column(matrix, column).wrapping_add(self.fusion.to_addend);
                    c.element.load(run, (old, m), &mut addend)?;
                }
                c.element
                    .with(run, (c.column(matrix, column), m), Access::Write, |bytes| {
                        sums.clear();
                        sums.resize(m, V::default());
                        for (a, &b) in a.chunks_exact(m).zip(&b[column * k..][..terms]) {
                            sums.iter_mut()
                                .zip(a)
                                .for_each(|(sum, &a)| *sum = *sum + a * b);
                            if precision == Precision::Half {
                                sums.iter_mut().for_each(|sum| {
                                    *sum = sum.map(|it| f16::from_f64(it).to_f64())
                                });
                            }
                        }
                        // SAFETY: `touch` vouches for the bytes, and no other work runs meanwhile.
                        let cells =
                            unsafe { &mut *bytes }.chunks_exact_mut(c.element.size() as usize);
                        for (row, (cell, &sum)) in cells.zip(&sums).enumerate() {
                            let old = match addend.get(row) {
                                Some(&apart) => beta * apart,
                                None if reads_c => beta * V::decode(c.element, cell),
                                None => V::default(),
                            };
                            let scales = of_lines[0].get(row).zip(of_lines[1].get(column));
                            let alpha = scales.map_or(alpha, |(&x, &y)| alpha * x * y);
                            let mut product = alpha * sum;
                            if self.flaw == Some(Flaw::RoundsEarly) {
                                product.encode(c.element, cell);
                                product = V::decode(c.element, cell);
                            }
                            let value = if k == 0 { old } else { product + old };
                            let value = bias.get(row).map_or(value, |&bias| value + bias);
                            let value = self
                                .fusion
                                .activation
                                .map_or(value, |it| value.map(|x| it.of(x)));
                            error.map_or(value, |it| value + it).encode(c.element, cell);
                        }
                    })?;
            }
        }
        Some(())
    }
}
