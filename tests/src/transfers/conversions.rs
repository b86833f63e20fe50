//! The element types of a drawn conversion.

use anyhow::{Context, Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use cuda_copy::{Convertible, Dtype, Element, F8E4M3, F8E5M2, Fence, Queue, bf16, convert, f16};

use super::Transfer;
use super::job::{Dst, Memory, Src};

/// With these, an integer's result is exact in `f32`.
const SCALING: [f32; 2] = [0.375, -7.0];

macro_rules! types {
    ($($dtype:ident: $type:ty),*) => {
        /// The first four may be results, and the last four are integers.
        pub const TYPES: [Dtype; 10] = [$(Dtype::$dtype),*];

        /// Calls a generic function with the draw's types.
        macro_rules! typed {
            ($function:ident $arguments:tt, $draw:ident) => {{
                let [to, from] = $draw.types.context("a conversion has types")?;
                match (to, from) {
                    $((Dtype::F16, Dtype::$dtype) => $function::<f16, $type> $arguments,
                    (Dtype::Bf16, Dtype::$dtype) => $function::<bf16, $type> $arguments,
                    (Dtype::F32, Dtype::$dtype) => $function::<f32, $type> $arguments,
                    (Dtype::F64, Dtype::$dtype) => $function::<f64, $type> $arguments,)*
                    _ => bail!("{from} does not convert to {to}"),
                }
            }};
        }
    };
}
types!(F16: f16, Bf16: bf16, F32: f32, F64: f64, F8E4M3: F8E4M3, F8E5M2: F8E5M2, U8: u8, I8: i8, U16: u16, I16: i16);

pub fn run(draw: &Transfer, queue: &Queue, dst: Dst<'_>, src: Src<'_>) -> Result<Fence> {
    fn run<D: Element<Scalar: From<f32>>, S: Convertible>(
        is_scaled: bool,
        queue: &Queue,
        dst: Dst<'_>,
        src: Src<'_>,
    ) -> Result<Fence> {
        use Memory::{Buffer, Pageable};
        let [scale, offset] = SCALING.map(D::Scalar::from);
        Ok(match (dst, src, is_scaled) {
            (Buffer(dst), Pageable(src), false) => {
                queue.write_as::<D, S>(dst.cast()?, cast_slice(src))
            }
            (Buffer(dst), Pageable(src), true) => {
                queue.write_scaled::<D, S>(dst.cast()?, cast_slice(src), scale, offset)
            }
            (Buffer(dst), Buffer(src), false) => queue.copy_as::<D, S>(dst.cast()?, src.cast()?),
            (Buffer(dst), Buffer(src), true) => {
                queue.copy_scaled::<D, S>(dst.cast()?, src.cast()?, scale, offset)
            }
            (Pageable(dst), Buffer(src), false) => {
                (queue.read_as::<D, S>(cast_slice_mut(dst), src.cast()?)).map(|()| Fence::default())
            }
            _ => bail!("there is no such conversion"),
        }?)
    }
    typed!(run(draw.seed != 0, queue, dst, src), draw)
}

pub fn imitate(draw: &Transfer, dst: &mut [u8], src: &[u8]) -> Result<()> {
    fn imitate<D: Element, S: Convertible>(
        is_scaled: bool,
        dst: &mut [u8],
        src: &[u8],
    ) -> Result<()> {
        let (dst, src) = (cast_slice_mut::<u8, D>(dst), cast_slice::<u8, S>(src));
        if !is_scaled {
            return Ok(convert(dst, src)?);
        }
        let mut values = vec![0.0_f32; src.len()];
        convert(&mut values, src)?;
        values
            .iter_mut()
            .for_each(|it| *it = *it * SCALING[0] + SCALING[1]);
        Ok(convert(dst, &values)?)
    }
    typed!(imitate(draw.seed != 0, dst, src), draw)
}
