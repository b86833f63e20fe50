//! Making a drawn transfer, and what it must leave in its destination.

use anyhow::{Result, bail};
use cuda_copy::{Buffer, Download, Extent, Fence, Pitch, Queue, Slice, SliceMut};

use super::{Call, Kind, Transfer, conversions, views};
use crate::data::{noise, shuffled};

macro_rules! fills {
    ($($size:literal),*) => {
        pub(super) const FILL_SIZES: [usize; [$($size),*].len()] = [$($size),*];

        fn fill(queue: &Queue, dst: SliceMut<'_, u8>, value: &[u8]) -> Result<Fence> {
            match value.len() {
                $($size => Ok(queue.fill::<[u8; $size]>(dst.cast()?, value.try_into()?)?),)*
                size => bail!("no fill has elements of {size} bytes"),
            }
        }
    };
}
fills!(1, 2, 3, 4, 6, 8, 12, 16, 24, 36, 64, 72, 256);

/// One end of a transfer.
#[derive(Clone, Copy, Debug)]
pub enum Memory<P, B> {
    /// Pageable memory.
    Pageable(P),
    /// A buffer's.
    Buffer(B),
}

pub(super) type Dst<'a> = Memory<&'a mut [u8], SliceMut<'a, u8>>;
pub(super) type Src<'a> = Memory<&'a [u8], Slice<'a, u8>>;

/// What a call has returned.
#[derive(Debug)]
pub enum Output {
    /// It writes the destination that it was given.
    InPlace(Fence),
    /// A new buffer.
    New(Buffer<u8>),
    /// A download.
    Download(Download<u8>),
}

impl Output {
    /// Blocks until the transfer is complete.
    pub fn wait(&self) -> Result<()> {
        Ok(match self {
            Self::InPlace(fence) => fence.wait(),
            Self::New(buffer) => buffer.fence()?.wait(),
            Self::Download(download) => download.fence().wait(),
        }?)
    }

    /// The bytes of the destination, if the call made that.
    pub fn contents(self, queue: &Queue) -> Result<Option<Vec<u8>>> {
        Ok(match self {
            Self::InPlace(_) => None,
            Self::New(buffer) => Some(queue.to_vec(&buffer)?),
            Self::Download(download) => Some(download.wait()?.to_vec()),
        })
    }
}

/// A transfer, with the list or the value that its seed gives.
#[derive(Debug)]
pub struct Job {
    draw: Transfer,
    /// The indices of each piece, in the destination and in the source.
    pairs: Vec<(usize, usize)>,
    value: Vec<u8>,
}

impl Job {
    /// Prepares what a caller would have at hand.
    pub fn new(draw: Transfer) -> Self {
        let [dst, src] = [0, 1].map(|end| match draw.call {
            _ if draw.pieces() == 0 => Vec::new(),
            Call::DownloadMany if end == 0 => Vec::from_iter(0..draw.rows),
            _ => shuffled(
                2 * draw.seed + end,
                draw.rows * draw.pitches[end] / draw.width,
            ),
        });
        Self {
            draw,
            pairs: dst.into_iter().zip(src).take(draw.rows).collect(),
            value: noise(
                draw.seed,
                if draw.call == Call::Fill {
                    draw.width
                } else {
                    0
                },
            ),
        }
    }

    /// Makes the call. The two ends have the transfer's [lengths](Transfer::lens), and start at aligned addresses.
    pub fn run(&self, queue: &Queue, dst: Dst<'_>, src: Src<'_>) -> Result<Output> {
        use Memory::{Buffer, Pageable};
        let (draw, [dst_start, src_start]) = (&self.draw, self.draw.starts);
        let dst = match dst {
            Pageable(dst) => Pageable(&mut dst[dst_start..]),
            Buffer(dst) => Buffer(dst.slice(dst_start..)?),
        };
        let src = match src {
            Pageable(src) => Pageable(&src[src_start..]),
            Buffer(src) => Buffer(src.slice(src_start..)?),
        };
        let (width, pairs) = (draw.width, self.pairs.iter().copied());
        let extent = Extent::new(width, draw.rows / draw.layers).layers(draw.layers);
        let [to, from] =
            [0, 1].map(|end| Pitch::new(draw.pitches[end]).layer(draw.layer_pitch(end)));
        let done = |()| Fence::default();
        Ok(Output::InPlace(match (draw.call.kind(), dst, src) {
            (Kind::Plain, Buffer(dst), Pageable(src)) => queue.write(dst, src)?,
            (Kind::Plain, Pageable(dst), Buffer(src)) => queue.read(dst, src).map(done)?,
            (Kind::Window, Buffer(dst), Pageable(src)) => {
                queue.write_pitched(dst, to, src, from, extent)?
            }
            (Kind::Window, Pageable(dst), Buffer(src)) => {
                queue.read_pitched(dst, to, src, from, extent).map(done)?
            }
            (Kind::Window, Buffer(dst), Buffer(src)) => {
                queue.copy_pitched(dst, to, src, from, extent)?
            }
            (Kind::List, Buffer(dst), Pageable(src)) => queue.write_many(
                dst,
                pairs.map(|(to, from)| (to * width, &src[from * width..][..width])),
            )?,
            (Kind::List, _, Buffer(src)) if draw.call == Call::DownloadMany => {
                let piece = |(_, from)| {
                    src.slice(from * width..(from + 1) * width)
                        .expect("within the buffer")
                };
                return Ok(Output::Download(queue.download_many(pairs.map(piece))?));
            }
            (Kind::List, Buffer(dst), Buffer(src)) => queue.copy_blocks(dst, src, width, pairs)?,
            (Kind::Array, _, Pageable(src)) => {
                return views::upload(draw, queue, src).map(Output::New);
            }
            (Kind::Array, Pageable(dst), Buffer(src)) => {
                views::read(draw, queue, dst, src).map(done)?
            }
            (Kind::Conversion, dst, src) => conversions::run(draw, queue, dst, src)?,
            (Kind::Fill, Buffer(dst), _) => fill(queue, dst, &self.value)?,
            _ => bail!("`{draw}` does not go between those kinds of memory"),
        }))
    }

    /// Does the same on the host, in plain loops.
    pub fn imitate(&self, dst: &mut [u8], src: &[u8]) -> Result<()> {
        let (draw, width) = (&self.draw, self.draw.width);
        let (dst, src) = (&mut dst[draw.starts[0]..], &src[draw.starts[1]..]);
        let mut copy =
            |[to, from]: [usize; 2]| dst[to..][..width].copy_from_slice(&src[from..][..width]);
        match draw.call.kind() {
            Kind::Plain => dst.copy_from_slice(src),
            Kind::Window => {
                for layer in 0..draw.layers {
                    let starts = [0, 1].map(|end| layer * draw.layer_pitch(end));
                    (0..draw.rows / draw.layers).for_each(|row| {
                        copy([0, 1].map(|end| starts[end] + row * draw.pitches[end]))
                    });
                }
            }
            Kind::List => {
                (self.pairs.iter()).for_each(|&(to, from)| copy([to * width, from * width]))
            }
            Kind::Array => views::imitate(draw, dst, src)?,
            Kind::Conversion => conversions::imitate(draw, dst, src)?,
            Kind::Fill => dst.copy_from_slice(&self.value.repeat(draw.rows)),
        }
        Ok(())
    }
}
