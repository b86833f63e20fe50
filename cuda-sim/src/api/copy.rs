//! Single copies: linear, 2D and 3D.

use cuda_sys::driver::{CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUDA_MEMCPY3D_PEER, CUmemorytype};

use super::args::In;
use super::device::MAX_PITCH;
use crate::machine::Expect::{self, Anything, Device, Host, Peer};
use crate::machine::{Call, Extent, Outcome, Place, code, require};

pub fn linear(
    call: &mut Call,
    (dst, to): (u64, Expect),
    (src, from): (u64, Expect),
    len: usize,
    stream: Option<usize>,
) -> Outcome {
    call.copy(
        Place::linear(dst, to),
        Place::linear(src, from),
        Extent::linear(len),
        stream,
    )
}

/// One end of a 2D or 3D copy, as the C structures give it.
struct End {
    memory: CUmemorytype,
    host: u64,
    device: u64,
    /// Bytes, rows and slices from the pointer to the first byte.
    offset: [usize; 3],
    pitch: usize,
    /// Rows in a slice.
    height: usize,
}

impl End {
    fn place(&self, extent: Extent, device: Expect) -> Outcome<Place> {
        let (pointer, expect) = match self.memory {
            CUmemorytype::CU_MEMORYTYPE_HOST => (self.host, Host),
            CUmemorytype::CU_MEMORYTYPE_DEVICE => (self.device, device),
            CUmemorytype::CU_MEMORYTYPE_UNIFIED => {
                (self.device, if device == Peer { Peer } else { Anything })
            }
            _ => return Err(code::INVALID_VALUE),
        };
        let ([x, y, z], pitch) = (self.offset.map(|it| it as u64), self.pitch as u64);
        if extent.bytes() > 0 && (extent.height > 1 || extent.depth > 1) {
            require(x.saturating_add(extent.width) <= pitch && pitch <= MAX_PITCH)?;
            require(extent.depth == 1 || y.saturating_add(extent.height) <= self.height as u64)?;
        }
        let slice = pitch.saturating_mul(self.height as u64);
        let parts = [x, y.saturating_mul(pitch), z.saturating_mul(slice)];
        let address = parts.into_iter().try_fold(pointer, u64::checked_add);
        Ok(Place {
            address: address.ok_or(code::INVALID_VALUE)?,
            pitch,
            slice,
            expect,
        })
    }
}

/// The two ends and the extent of a `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`.
macro_rules! ends_3d {
    ($copy:expr) => {{
        let copy = $copy;
        require(copy.srcLOD == 0 && copy.dstLOD == 0)?;
        let dst = End {
            memory: copy.dstMemoryType,
            host: copy.dstHost as u64,
            device: copy.dstDevice,
            offset: [copy.dstXInBytes, copy.dstY, copy.dstZ],
            pitch: copy.dstPitch,
            height: copy.dstHeight,
        };
        let src = End {
            memory: copy.srcMemoryType,
            host: copy.srcHost as u64,
            device: copy.srcDevice,
            offset: [copy.srcXInBytes, copy.srcY, copy.srcZ],
            pitch: copy.srcPitch,
            height: copy.srcHeight,
        };
        (dst, src, [copy.WidthInBytes, copy.Height, copy.Depth])
    }};
}

fn pitched(
    call: &mut Call,
    (dst, src, size): (End, End, [usize; 3]),
    device: Expect,
    stream: usize,
) -> Outcome {
    let [width, height, depth] = size.map(|it| it as u64);
    let extent = Extent {
        width,
        height,
        depth,
    };
    call.copy(
        dst.place(extent, device)?,
        src.place(extent, device)?,
        extent,
        Some(stream),
    )
}

export!(
    fn cuMemcpy(call: &mut Call, dst: u64, src: u64, len: usize) -> Outcome {
        linear(call, (dst, Anything), (src, Anything), len, None)
    }

    fn cuMemcpyAsync(call: &mut Call, dst: u64, src: u64, len: usize, stream: usize) -> Outcome {
        linear(call, (dst, Anything), (src, Anything), len, Some(stream))
    }

    fn cuMemcpyHtoD_v2(call: &mut Call, dst: u64, src: u64, len: usize) -> Outcome {
        linear(call, (dst, Device), (src, Host), len, None)
    }

    fn cuMemcpyHtoDAsync_v2(
        call: &mut Call,
        dst: u64,
        src: u64,
        len: usize,
        stream: usize,
    ) -> Outcome {
        linear(call, (dst, Device), (src, Host), len, Some(stream))
    }

    fn cuMemcpyDtoH_v2(call: &mut Call, dst: u64, src: u64, len: usize) -> Outcome {
        linear(call, (dst, Host), (src, Device), len, None)
    }

    fn cuMemcpyDtoHAsync_v2(
        call: &mut Call,
        dst: u64,
        src: u64,
        len: usize,
        stream: usize,
    ) -> Outcome {
        linear(call, (dst, Host), (src, Device), len, Some(stream))
    }

    fn cuMemcpyDtoD_v2(call: &mut Call, dst: u64, src: u64, len: usize) -> Outcome {
        linear(call, (dst, Device), (src, Device), len, None)
    }

    fn cuMemcpyDtoDAsync_v2(
        call: &mut Call,
        dst: u64,
        src: u64,
        len: usize,
        stream: usize,
    ) -> Outcome {
        linear(call, (dst, Device), (src, Device), len, Some(stream))
    }

    fn cuMemcpyPeerAsync(
        call: &mut Call,
        dst: u64,
        dst_context: usize,
        src: u64,
        src_context: usize,
        len: usize,
        stream: usize,
    ) -> Outcome {
        call.find_context(dst_context)?;
        call.find_context(src_context)?;
        linear(call, (dst, Peer), (src, Peer), len, Some(stream))
    }

    fn cuMemcpy2DAsync_v2(call: &mut Call, copy: In<CUDA_MEMCPY2D>, stream: usize) -> Outcome {
        let copy = copy.get()?;
        let dst = End {
            memory: copy.dstMemoryType,
            host: copy.dstHost as u64,
            device: copy.dstDevice,
            offset: [copy.dstXInBytes, copy.dstY, 0],
            pitch: copy.dstPitch,
            height: 0,
        };
        let src = End {
            memory: copy.srcMemoryType,
            host: copy.srcHost as u64,
            device: copy.srcDevice,
            offset: [copy.srcXInBytes, copy.srcY, 0],
            pitch: copy.srcPitch,
            height: 0,
        };
        pitched(
            call,
            (dst, src, [copy.WidthInBytes, copy.Height, 1]),
            Device,
            stream,
        )
    }

    fn cuMemcpy3DAsync_v2(call: &mut Call, copy: In<CUDA_MEMCPY3D>, stream: usize) -> Outcome {
        pitched(call, ends_3d!(copy.get()?), Device, stream)
    }

    fn cuMemcpy3DPeerAsync(
        call: &mut Call,
        copy: In<CUDA_MEMCPY3D_PEER>,
        stream: usize,
    ) -> Outcome {
        let copy = copy.get()?;
        call.find_context(copy.dstContext.addr())?;
        call.find_context(copy.srcContext.addr())?;
        pitched(call, ends_3d!(copy), Peer, stream)
    }
);
