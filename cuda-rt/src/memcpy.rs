//! Asynchronous copies, fills and prefetches, between raw addresses.

use cuda_sys::driver::*;

use crate::error::{call, check_call, invalid};
use crate::{CuContext, CuStream, Result, Space};

/// Longer batches are split: one driver has crashed near 50,000 entries.
const LONGEST_BATCH: usize = 8192;
const UNIFIED: CUmemorytype = CUmemorytype::CU_MEMORYTYPE_UNIFIED;

/// One copy of a [batch](CuStream::memcpy_batch_async).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memcpy {
    /// The first byte written.
    pub dst: u64,
    /// The first byte read.
    pub src: u64,
    /// The number of bytes.
    pub len: usize,
}

/// What the driver is told about all the copies of a [batch](CuStream::memcpy_batch_async). The default
/// tells it nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchHints {
    /// The sources are ready now, so they may be read ahead of the stream's earlier work.
    pub may_read_early: bool,
    /// The destinations are managed memory that should be on the stream's device.
    pub dst_is_managed: bool,
    /// The same for the sources.
    pub src_is_managed: bool,
}

/// One end of a two- or three-dimensional copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pitched {
    /// The first byte.
    pub address: u64,
    /// The bytes from one row to the next.
    pub pitch: usize,
    /// The rows from one layer to the next. A two-dimensional copy does not look at it.
    pub layer_rows: usize,
}

/// A `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`, which name these fields alike.
macro_rules! describe_3d {
    ($description:ident, $kind:expr, $dst:ident, $src:ident, $extent:ident) => {
        $description {
            dstMemoryType: $kind,
            dstDevice: $dst.address,
            dstPitch: $dst.pitch,
            dstHeight: $dst.layer_rows,
            srcMemoryType: $kind,
            srcDevice: $src.address,
            srcPitch: $src.pitch,
            srcHeight: $src.layer_rows,
            WidthInBytes: $extent[0],
            Height: $extent[1],
            Depth: $extent[2],
            ..Default::default()
        }
    };
}

impl CuContext {
    /// Whether the driver has [the batch call](CuStream::memcpy_batch_async), as it does from CUDA 12.8.
    /// Does not block.
    pub fn has_memcpy_batch(&self) -> bool {
        let driver = self.device().driver();
        driver.has(c"cuMemcpyBatchAsync_v2") || driver.has(c"cuMemcpyBatchAsync")
    }
}

impl CuStream {
    /// Enqueues a copy, in the direction that the addresses imply.
    ///
    /// Does not block, unless an end is pageable memory or both are on the host: the driver may then wait
    /// until the stream is idle.
    ///
    /// # Safety
    ///
    /// - Both ranges must be valid, and disjoint, from this point of the stream until the copy has run.
    /// - Every other write of either, and every other read of `dst`, by the host or by any stream, must be
    ///   ordered before the copy or after it.
    /// - If the stream is capturing, that must hold at each replay.
    #[doc(alias = "cuMemcpyAsync", alias = "cudaMemcpyAsync")]
    #[inline]
    pub unsafe fn memcpy_async(&self, dst: u64, src: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuMemcpyAsync(dst, src, len, raw)) })
    }

    /// Enqueues a copy between two devices, with peer access or without. `contexts` are those of `dst` and of
    /// `src`. Does not block.
    ///
    /// # Safety
    ///
    /// As for [`memcpy_async`](Self::memcpy_async), and both contexts must be alive.
    #[doc(alias = "cuMemcpyPeerAsync")]
    pub unsafe fn memcpy_peer_async(
        &self,
        dst: u64,
        src: u64,
        len: usize,
        contexts: [CUcontext; 2],
    ) -> Result<()> {
        let [to, from] = contexts;
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe {
            call!(driver, cuMemcpyPeerAsync(dst, to, src, from, len, raw))
        })
    }

    /// Enqueues a copy of `rows` rows of `width` bytes. Blocks as [`memcpy_async`](Self::memcpy_async) does.
    /// Fails for a pitch below the width or past the device's limit, and the driver may refuse others.
    ///
    /// # Safety
    ///
    /// As for `memcpy_async`, for all the rows.
    #[doc(alias = "cuMemcpy2DAsync", alias = "cudaMemcpy2DAsync")]
    pub unsafe fn memcpy_2d_async(
        &self,
        dst: Pitched,
        src: Pitched,
        [width, rows]: [usize; 2],
    ) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            dstMemoryType: UNIFIED,
            dstDevice: dst.address,
            dstPitch: dst.pitch,
            srcMemoryType: UNIFIED,
            srcDevice: src.address,
            srcPitch: src.pitch,
            WidthInBytes: width,
            Height: rows,
            ..Default::default()
        };
        // SAFETY: the caller's terms. The driver reads the description before it returns.
        self.run(|driver, raw| unsafe { call!(driver, cuMemcpy2DAsync_v2(&copy, raw)) })
    }

    /// Enqueues a copy of a box, whose `extent` is its width in bytes, its rows and its layers. Blocks and
    /// fails as [`memcpy_2d_async`](Self::memcpy_2d_async) does.
    ///
    /// # Safety
    ///
    /// As for [`memcpy_async`](Self::memcpy_async), for all the rows.
    #[doc(alias = "cuMemcpy3DAsync", alias = "cudaMemcpy3DAsync")]
    pub unsafe fn memcpy_3d_async(
        &self,
        dst: Pitched,
        src: Pitched,
        extent: [usize; 3],
    ) -> Result<()> {
        let copy = describe_3d!(CUDA_MEMCPY3D, UNIFIED, dst, src, extent);
        // SAFETY: the caller's terms. The driver reads the description before it returns.
        self.run(|driver, raw| unsafe { call!(driver, cuMemcpy3DAsync_v2(&copy, raw)) })
    }

    /// As [`memcpy_3d_async`](Self::memcpy_3d_async), between two devices.
    ///
    /// # Safety
    ///
    /// As for [`memcpy_peer_async`](Self::memcpy_peer_async), for all the rows.
    #[doc(alias = "cuMemcpy3DPeerAsync")]
    pub unsafe fn memcpy_3d_peer_async(
        &self,
        dst: Pitched,
        src: Pitched,
        extent: [usize; 3],
        contexts: [CUcontext; 2],
    ) -> Result<()> {
        let kind = CUmemorytype::CU_MEMORYTYPE_DEVICE;
        let mut copy = describe_3d!(CUDA_MEMCPY3D_PEER, kind, dst, src, extent);
        [copy.dstContext, copy.srcContext] = contexts;
        // SAFETY: the caller's terms. The driver reads the description before it returns.
        self.run(|driver, raw| unsafe { call!(driver, cuMemcpy3DPeerAsync(&copy, raw)) })
    }

    /// Enqueues copies that have no order among themselves. Empty ones are skipped.
    ///
    /// Does not block, unless an end is pageable memory. It is [`Unsupported`](crate::ErrorKind::Unsupported)
    /// where the driver [lacks the call](CuContext::has_memcpy_batch), and fails on the legacy stream and in
    /// a capture. A long batch takes several calls, so some copies may be enqueued after a failure. From
    /// compute capability 10.0, the call is reported to crash or hang.
    ///
    /// # Safety
    ///
    /// - As for [`memcpy_async`](Self::memcpy_async), for each copy, and no destination may overlap another
    ///   copy.
    /// - With `may_read_early`, no unfinished work may write a source. The same goes for a pinned source of
    ///   an upload without it, unless the stream has had a [plain upload](Self::memcpy_async) since that work: driver 580
    ///   can read the end of a memset's range before that is written.
    #[doc(alias = "cuMemcpyBatchAsync", alias = "cudaMemcpyBatchAsync")]
    #[inline]
    pub unsafe fn memcpy_batch_async(&self, copies: &[Memcpy], hints: BatchHints) -> Result<()> {
        if let &[
            Memcpy {
                dst,
                src,
                len: len @ 1..,
            },
        ] = copies
        {
            // SAFETY: the caller's terms.
            return unsafe { self.batch_call(&mut [dst], &mut [src], &mut [len], hints) };
        }
        for part in copies.chunks(LONGEST_BATCH) {
            let filled = part.iter().filter(|copy| copy.len > 0);
            let mut lists = (
                Vec::with_capacity(part.len()),
                Vec::with_capacity(part.len()),
                Vec::with_capacity(part.len()),
            );
            lists.extend(filled.map(|copy| (copy.dst, copy.src, copy.len)));
            if !lists.2.is_empty() {
                // SAFETY: the caller's terms.
                unsafe { self.batch_call(&mut lists.0, &mut lists.1, &mut lists.2, hints) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`memcpy_batch_async`](Self::memcpy_batch_async), with lists of one length.
    #[inline]
    unsafe fn batch_call(
        &self,
        dsts: &mut [u64],
        srcs: &mut [u64],
        sizes: &mut [usize],
        hints: BatchHints,
    ) -> Result<()> {
        let location = |is_managed| match is_managed {
            true => self.context().device().location(),
            false => CUmemLocation::default(),
        };
        let attributes = &mut CUmemcpyAttributes {
            srcAccessOrder: match hints.may_read_early {
                true => CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
                false => CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            },
            srcLocHint: location(hints.src_is_managed),
            dstLocHint: location(hints.dst_is_managed),
            flags: 0,
        };
        let (count, first, failed) = (sizes.len(), &mut 0, &mut 0);
        let (dsts, srcs, sizes) = (dsts.as_mut_ptr(), srcs.as_mut_ptr(), sizes.as_mut_ptr());
        // SAFETY: the caller's terms. The arrays have `count` entries, and one attribute covers all.
        self.run(|driver, raw| unsafe {
            match driver.cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, attributes, first, 1, raw)
            {
                // CUDA 12 has only the form with an index of the copy that failed.
                Err(_) => call!(
                    driver,
                    cuMemcpyBatchAsync(dsts, srcs, sizes, count, attributes, first, 1, failed, raw)
                ),
                status => check_call("cuMemcpyBatchAsync_v2", status),
            }
        })
    }

    /// Enqueues setting `count` bytes. Does not block.
    ///
    /// # Safety
    ///
    /// As for the destination of [`memcpy_async`](Self::memcpy_async), which the device must be able to address.
    #[doc(alias = "cuMemsetD8Async", alias = "cudaMemsetAsync")]
    pub unsafe fn memset_d8_async(&self, dst: u64, value: u8, count: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuMemsetD8Async(dst, value, count, raw)) })
    }

    /// Enqueues setting `count` aligned words of 2 bytes. Does not block.
    ///
    /// # Safety
    ///
    /// As for [`memset_d8_async`](Self::memset_d8_async).
    #[doc(alias = "cuMemsetD16Async")]
    pub unsafe fn memset_d16_async(&self, dst: u64, value: u16, count: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuMemsetD16Async(dst, value, count, raw)) })
    }

    /// Enqueues setting `count` aligned words of 4 bytes. Does not block.
    ///
    /// # Safety
    ///
    /// As for [`memset_d8_async`](Self::memset_d8_async).
    #[doc(alias = "cuMemsetD32Async")]
    pub unsafe fn memset_d32_async(&self, dst: u64, value: u32, count: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuMemsetD32Async(dst, value, count, raw)) })
    }

    /// Enqueues the migration of managed memory: to the stream's device for [`Space::Device`], and to the host for
    /// [`Space::Pinned`]. Does not block. Fails for `Space::Managed`, and on a device without concurrent managed access.
    ///
    /// # Safety
    ///
    /// - The range must be managed memory until the migration has run.
    /// - No other thread may meanwhile give this stream a wait that memory safety depends on.
    #[doc(alias = "cuMemPrefetchAsync", alias = "cudaMemPrefetchAsync")]
    pub unsafe fn prefetch_async(&self, address: u64, len: usize, to: Space) -> Result<()> {
        let device = self.context().device();
        let host = CUmemLocation {
            type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
            id: 0,
        };
        let (location, ordinal) = match to {
            Space::Device => (device.location(), device.as_raw()),
            Space::Pinned => (host, CU_DEVICE_CPU),
            Space::Managed => {
                return Err(invalid!(
                    "a prefetch goes to device or to pinned memory, not to managed memory"
                ));
            }
        };
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe {
            match driver.cuMemPrefetchAsync_v2(address, len, location, 0, raw) {
                // Before CUDA 12.2 there is only the form with a device.
                Err(_) => call!(driver, cuMemPrefetchAsync(address, len, ordinal, raw)),
                status => check_call("cuMemPrefetchAsync_v2", status),
            }
        })
    }
}
