//! The checks of a fused product.

use bytemuck::{Pod, bytes_of};

use super::{Activation, Fusion};
use crate::buffer::{Layout, Lines};
use crate::gemm::cublas::shape::{Even, Sizes, check_shapes, too_large};
use crate::support::invalid;
use crate::sys::cublas_lt::{cublasLtEpilogue_t as Epilogue, cudaDataType as Type};
use crate::{Error, ErrorKind, FusedOutput, Result};

const NAMES: [&str; 3] = ["A", "B", "C"];

/// A product that has passed our checks.
pub(super) struct Request {
    pub(super) sizes: Sizes,
    pub(super) epilogue: Epilogue,
    /// If there is a scale for each row or column: the bytes from one product's to the next's, for A and for B.
    pub(super) scale_steps: Option<[u64; 2]>,
}

impl Request {
    pub(super) fn check<A: Pod, B: Pod, O: FusedOutput<A, B>>(
        batch: &Even<'_, A, B, O>,
        fusion: &Fusion<'_, O::Bias>,
        scalars: [O::Scalar; 2],
        capability: (u32, u32),
    ) -> Result<Self> {
        let (a, b, c) = (batch.first.0, batch.first.1, batch.first.2.0);
        let (layouts, sizes) = (
            [a.layout, b.layout, c.layout],
            [size_of::<A>(), size_of::<B>(), size_of::<O>()],
        );
        check_shapes(0, a.layout, b.layout, c.layout)?;
        let (is_narrow, is_integer) = (sizes[0] == 1, O::TYPES[0] == Type::CUDA_R_8I);
        let epilogue = fusion.check(c.cols(), is_narrow && !is_integer)?;
        let scale_steps = fusion.scale_steps([c.rows(), c.cols()], batch.inputs)?;
        if is_integer {
            let is_plain = |it| [bytes_of(&0_i32), bytes_of(&1_i32)].contains(&bytes_of(it));
            if epilogue != Epilogue::CUBLASLT_EPILOGUE_DEFAULT || !scalars.iter().all(is_plain) {
                return Err(invalid!(
                    "a product of i8 takes no bias and no activation, and an alpha and a beta of 0 or 1: do the rest in a kernel"
                ));
            }
        } else if is_narrow && capability < (8, 9) {
            let (major, minor) = capability;
            let message = format!(
                "8-bit floats need compute capability 8.9, but the device has {major}.{minor}: multiply in f16"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }

        // With nothing to write, there are no sums either.
        let [m, n, k] = if c.layout.is_empty() {
            [0; 3]
        } else {
            [c.rows(), c.cols(), a.cols()]
        };
        let must_be_rows = [
            is_narrow.then_some(true),
            is_narrow.then_some(false),
            fusion.bias.map(|_| true),
        ];
        let mut lines = [Lines {
            row_major: true,
            leading: 0,
        }; 3];
        for it in (0..3).filter(|&it| m > 0 && (k > 0 || it == 2)) {
            lines[it] = lines_of(it, layouts[it], must_be_rows[it])?;
            if is_narrow {
                let address =
                    [a.span().region(), b.span().region(), c.span().region()][it].address();
                let (unit, alignment) = if is_integer {
                    (4, 4)
                } else {
                    (16 / sizes[it], 16)
                };
                check_units(it, layouts[it], lines[it], batch.strides[it], unit)?;
                if !address.is_multiple_of(alignment) {
                    return Err(invalid!(
                        "with 8-bit inputs {} must start at a multiple of {alignment} bytes, but it is {} past one: copy it to a buffer of its own",
                        NAMES[it],
                        address % alignment
                    ));
                }
            }
        }
        if lines.iter().fold(m | n | k, |all, it| all | it.leading) > i32::MAX as usize {
            return Err(too_large(0, [m, n, k], layouts.map(|it| it.strides)));
        }
        Ok(Self {
            sizes: Sizes::new([m, n, k].map(|size| size as i32), lines),
            epilogue,
            scale_steps,
        })
    }
}

impl<T: Pod> Fusion<'_, T> {
    /// As in [`Request`], for inputs of so many `matrices`, each with so many rows of A or columns of B.
    fn scale_steps(&self, lines: [usize; 2], matrices: [usize; 2]) -> Result<Option<[u64; 2]>> {
        let Some(lens) = self
            .scales
            .map(|scales| scales.map(|it| it.len()))
            .filter(|&it| it != [1, 1])
        else {
            return Ok(None);
        };
        let step = |input: usize| match (lens[input], lines[input]) {
            (len, lines) if len == 1 || len == lines => Ok(0),
            (len, lines) if lines.checked_mul(matrices[input]) == Some(len) => {
                Ok((lines * size_of::<f32>()) as u64)
            }
            (len, lines) => {
                let (name, line, matrices) =
                    (NAMES[input], ["row", "column"][input], matrices[input]);
                let of_each = if matrices > 1 {
                    format!(", which its {matrices} matrices share or each have")
                } else {
                    String::new()
                };
                Err(invalid!(
                    "{name} has {len} scales, but needs one, or one for each of {lines} {line}s{of_each}"
                ))
            }
        };
        Ok(Some([step(0)?, step(1)?]))
    }

    fn check(&self, cols: usize, takes_scales: bool) -> Result<Epilogue> {
        if self.scales.is_some() && !takes_scales {
            return Err(invalid!("only 8-bit floats take scales: use alpha"));
        }
        if let Some(len) = self.bias.map(|it| it.len()).filter(|&len| len != cols) {
            return Err(invalid!(
                "the bias has {len} elements, but C has {cols} columns: it needs one for each"
            ));
        }
        Ok(match (self.activation, self.bias.is_some()) {
            (None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (Some(Activation::Relu), false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (Some(Activation::Relu), true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (Some(Activation::GeluTanh), false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (Some(Activation::GeluTanh), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        })
    }
}

fn lines_of(operand: usize, layout: Layout, must_be_rows: Option<bool>) -> Result<Lines> {
    let lines = must_be_rows.map_or_else(|| layout.lines(), |rows| layout.as_lines(rows));
    lines.ok_or_else(|| {
        let Layout { rows, cols, strides } = layout;
        let need = match (must_be_rows, operand) {
            (None, _) => format!("a fused product takes only (at least {cols}, 1) or (1, at least {rows}): copy it first"),
            (_, 0) => "8-bit inputs need a row-major A: store it so".into(),
            (_, 1) => format!("8-bit inputs need a column-major B: store it as {cols}×{rows}, and pass its transpose"),
            _ => "a bias needs a row-major C: store it so".into(),
        };
        invalid!("a {rows}×{cols} matrix of {} has strides {strides:?}, but {need}", NAMES[operand])
    })
}

/// Fails unless the lines' length and all distances are multiples of `unit` elements.
fn check_units(
    operand: usize,
    layout: Layout,
    lines: Lines,
    stride: usize,
    unit: usize,
) -> Result<()> {
    let (line, length) = if lines.row_major {
        ("row", layout.cols)
    } else {
        ("column", layout.rows)
    };
    let found = if !length.is_multiple_of(unit) {
        format!("each {line} has {length} elements")
    } else if !lines.leading.is_multiple_of(unit) {
        format!("the {line}s are {} elements apart", lines.leading)
    } else if !stride.is_multiple_of(unit) {
        format!("the matrices are {stride} elements apart")
    } else {
        return Ok(());
    };
    Err(invalid!(
        "in {} {found}, but 8-bit inputs need a multiple of {unit}: pad it",
        NAMES[operand]
    ))
}
