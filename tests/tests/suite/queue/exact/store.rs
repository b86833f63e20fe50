//! Evenly spaced matrices on the device, which may span far more memory than they use.

use anyhow::Result;
use cuda_copy::{Buffer, Extent, MatMut, MatRef, Matrices, MatricesMut, Pitch, Pod, Queue};

/// It is NaN in every float, and lies behind each line.
pub const POISON: u8 = 0xFF;
const MOST_POISONED: usize = 16;

/// How the lines of a batch follow each other. A line is a row of a row-major matrix.
#[derive(Clone, Copy, Debug)]
pub enum Spacing {
    /// One matrix after another, with `gap` unused lines between them.
    Stacked { pitch: usize, gap: usize },
    /// The matrices are bands of `width` columns in one wide matrix.
    Interleaved { pitch: usize, width: usize },
}

/// One operand. All sizes are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Store {
    pub count: usize,
    pub shape: [usize; 2],
    pub row_major: bool,
    pub offset: usize,
    /// The distance between neighbours in a line.
    pub across: usize,
    pub spacing: Spacing,
}

/// Calls the same methods on `MatRef` and on `MatMut`.
macro_rules! view {
    ($matrix:ident, $store:expr, $slice:expr) => {{
        let (store, [lines, length]) = ($store, $store.lines());
        let all = match store.spacing {
            Spacing::Stacked { pitch, gap } => {
                let height = lines.max(1) + gap;
                $matrix::with_strides($slice, store.count * height, length, pitch, store.across)?
                    .row_chunks(height)?
                    .submatrices(..lines, ..)?
            }
            Spacing::Interleaved { pitch, width } => {
                $matrix::with_strides($slice, lines, store.count * width, pitch, 1)?
                    .col_chunks(width)?
                    .submatrices(.., ..length)?
            }
        };
        Ok(if store.row_major {
            all
        } else {
            all.transpose()
        })
    }};
}

impl Store {
    pub fn dense(count: usize, shape: [usize; 2], row_major: bool) -> Self {
        Self {
            count,
            shape,
            row_major,
            offset: 0,
            across: 1,
            spacing: Spacing::Stacked {
                pitch: shape[usize::from(row_major)].max(1),
                gap: 0,
            },
        }
    }

    /// The number and the length of a matrix's lines.
    pub fn lines(&self) -> [usize; 2] {
        let [rows, cols] = self.shape;
        if self.row_major {
            [rows, cols]
        } else {
            [cols, rows]
        }
    }

    /// The count and the stride of the inner axis that lines lie along, and of the outer.
    fn axes(&self) -> [(usize, usize); 2] {
        let lines = self.lines()[0].max(1);
        match self.spacing {
            Spacing::Stacked { pitch, gap } => {
                [(lines, pitch), (self.count, (lines + gap) * pitch)]
            }
            Spacing::Interleaved { pitch, width } => [(self.count, width), (lines, pitch)],
        }
    }

    /// On the device: from one matrix to the next, and a matrix's own strides.
    pub fn strides(&self) -> (usize, [usize; 2]) {
        let (next, between) = match (self.spacing, self.axes()) {
            (Spacing::Stacked { .. }, [(_, pitch), (_, next)]) => (next, pitch),
            (Spacing::Interleaved { pitch, width }, _) => (width, pitch),
        };
        (
            next,
            if self.row_major {
                [between, self.across]
            } else {
                [self.across, between]
            },
        )
    }

    /// The elements of a line in the host's image, which has poison behind them if there is room.
    fn width(&self) -> usize {
        (self.lines()[1] * self.across + MOST_POISONED).min(self.axes()[0].1)
    }

    /// An image of the operand with poison in it, for elements of `size` bytes.
    pub fn blank(&self, size: usize) -> Vec<u8> {
        vec![POISON; self.count * self.lines()[0].max(1) * self.width() * size]
    }

    /// Where a matrix starts in an image, and its strides there.
    pub fn place(&self, matrix: usize) -> (usize, [usize; 2]) {
        let width = self.width();
        let (start, down) = match self.spacing {
            Spacing::Stacked { .. } => (matrix * self.lines()[0].max(1) * width, width),
            Spacing::Interleaved { .. } => (matrix * width, self.count * width),
        };
        match self.row_major {
            true => (start, [down, self.across]),
            false => (start, [self.across, down]),
        }
    }

    /// The pitches on the device and in an image, and the extent, in bytes.
    fn window(&self, size: usize) -> (Pitch, Pitch, Extent) {
        let ([(rows, row), (layers, layer)], width) = (self.axes(), self.width() * size);
        (
            Pitch::new(row * size).layer(layer * size),
            Pitch::new(width).layer(rows * width),
            Extent::new(width, rows).layers(layers),
        )
    }

    pub fn upload(&self, queue: &Queue, image: &[u8], size: usize) -> Result<Buffer<u8>> {
        let ((there, here, extent), (layers, layer)) = (self.window(size), self.axes()[1]);
        let mut buffer = queue.alloc((self.offset + layers * layer) * size)?;
        queue.write_pitched(
            buffer.slice_mut(self.offset * size..)?,
            there,
            image,
            here,
            extent,
        )?;
        Ok(buffer)
    }

    pub fn download(&self, queue: &Queue, buffer: &Buffer<u8>, size: usize) -> Result<Vec<u8>> {
        let ((there, here, extent), mut image) = (self.window(size), self.blank(size));
        queue.read_pitched(
            &mut image,
            here,
            buffer.slice(self.offset * size..)?,
            there,
            extent,
        )?;
        Ok(image)
    }

    pub fn view<'a, T: Pod>(&self, buffer: &'a Buffer<u8>) -> Result<Matrices<'a, T>> {
        view!(
            MatRef,
            self,
            buffer.as_slice().cast::<T>()?.slice(self.offset..)?
        )
    }

    pub fn view_mut<'a, T: Pod>(&self, buffer: &'a mut Buffer<u8>) -> Result<MatricesMut<'a, T>> {
        view!(
            MatMut,
            self,
            buffer.as_slice_mut().cast::<T>()?.slice(self.offset..)?
        )
    }
}
