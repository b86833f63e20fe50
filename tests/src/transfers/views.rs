//! The arrays of a drawn transfer.

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use cuda_copy::{Buffer, Pod, Queue, Slice};
use ndarray::{ArrayBase, ArrayView3, ArrayViewMut3, Axis, Data, Ix3, ShapeBuilder, StrideShape};

use super::{Call, Transfer};

/// Of the layers, the rows and the columns. The second is a transpose.
const ORDERS: [[usize; 3]; 6] = [
    [0, 1, 2],
    [0, 2, 1],
    [1, 0, 2],
    [1, 2, 0],
    [2, 0, 1],
    [2, 1, 0],
];

/// Calls a generic function with the draw's element.
macro_rules! typed {
    ($function:ident($draw:ident, $($argument:ident),*)) => {
        match $draw.view[0] {
            1 => $function::<u8>($draw, $($argument),*),
            2 => $function::<u16>($draw, $($argument),*),
            4 => $function::<u32>($draw, $($argument),*),
            _ => $function::<u64>($draw, $($argument),*),
        }
    };
}

impl Transfer {
    fn shape(&self, end: usize) -> StrideShape<Ix3> {
        let element = self.view[0];
        let shape = [self.layers, self.rows / self.layers, self.width / element];
        shape.strides([
            self.layer_pitch(end) / element,
            self.pitches[end] / element,
            1,
        ])
    }

    fn turned<S: Data>(&self, mut array: ArrayBase<S, Ix3>) -> ArrayBase<S, Ix3> {
        let [_, order, flips] = self.view;
        (0..3)
            .filter(|axis| flips >> axis & 1 == 1)
            .for_each(|axis| array.invert_axis(Axis(axis)));
        array.permuted_axes(ORDERS[order])
    }

    fn source<'a, T: Pod>(&self, src: &'a [u8]) -> Result<ArrayView3<'a, T>> {
        Ok(self.turned(ArrayView3::from_shape(self.shape(1), cast_slice(src))?))
    }

    fn destination<'a, T: Pod>(&self, dst: &'a mut [u8]) -> Result<ArrayViewMut3<'a, T>> {
        Ok(self.turned(ArrayViewMut3::from_shape(
            self.shape(0),
            cast_slice_mut(dst),
        )?))
    }
}

pub fn upload(draw: &Transfer, queue: &Queue, src: &[u8]) -> Result<Buffer<u8>> {
    fn upload<T: Pod + Send + Sync>(
        draw: &Transfer,
        queue: &Queue,
        src: &[u8],
    ) -> Result<Buffer<u8>> {
        let buffer = queue.upload_array(&draw.source::<T>(src)?)?;
        Ok(buffer.cast().map_err(cuda_copy::Error::from)?)
    }
    typed!(upload(draw, queue, src))
}

pub fn read(draw: &Transfer, queue: &Queue, dst: &mut [u8], src: Slice<'_, u8>) -> Result<()> {
    fn read<T: Pod + Send + Sync>(
        draw: &Transfer,
        queue: &Queue,
        dst: &mut [u8],
        src: Slice<'_, u8>,
    ) -> Result<()> {
        Ok(queue.read_array(&mut draw.destination::<T>(dst)?, src.cast::<T>()?)?)
    }
    typed!(read(draw, queue, dst, src))
}

pub fn imitate(draw: &Transfer, dst: &mut [u8], src: &[u8]) -> Result<()> {
    fn imitate<T: Pod>(draw: &Transfer, dst: &mut [u8], src: &[u8]) -> Result<()> {
        if draw.call == Call::UploadArray {
            let view = draw.source::<T>(src)?;
            ArrayViewMut3::from_shape(view.raw_dim(), cast_slice_mut(dst))?.assign(&view);
        } else {
            let mut view = draw.destination::<T>(dst)?;
            let dense = ArrayView3::from_shape(view.raw_dim(), cast_slice(src))?;
            view.assign(&dense);
        }
        Ok(())
    }
    typed!(imitate(draw, dst, src))
}
