//! Which driver call moves bytes between two kinds of memory without holding the host.

use bytemuck::Pod;
use cuda_rt::{BatchHints, Memcpy};

use crate::buffer::{Reach, Region};
use crate::fence::Mode;
use crate::support::{Bytes, invalid};
use crate::sys::driver::CUcontext;
use crate::{Device, ErrorKind, Operation, Result, Slice, SliceMut, Space, Stream, Submission};

/// Below this size, an upload can be a microsecond quicker if its source may be read early.
const SMALL_UPLOAD: usize = 32 << 10;
/// A batch call's copies start only when the host has gone through all of them, at 0.4 µs each. In calls of this
/// many the two overlap. Long calls of small uploads also cost the host several times as much for each.
const BATCH_PART: usize = 256;

/// The kinds of memory at the two ends of a copy, as one stream's device sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    spaces: [Space; 2],
    /// The contexts of the destination and the source, where they are not both the stream's.
    peers: Option<[CUcontext; 2]>,
    addressable: bool,
}

impl Route {
    /// Within the stream's own device.
    pub(super) const LOCAL: Self = Self {
        spaces: [Space::Device; 2],
        peers: None,
        addressable: true,
    };

    /// The route that [`Operation::transfer`] would return on a stream of `device`, to check or sort
    /// copies before any is enqueued. Does not block, and fails as that does.
    #[inline]
    pub(crate) fn between<T: Pod>(
        dst: Slice<'_, T>,
        src: Slice<'_, T>,
        device: &Device,
    ) -> Result<Self> {
        let (dst, src) = (dst.region(), src.region());
        let route = Self {
            spaces: [dst.space(), src.space()],
            ..Self::LOCAL
        };
        match dst.device() == device && src.device() == device {
            true => Ok(route),
            false => route.among_devices([dst, src], device),
        }
    }

    fn among_devices(
        mut self,
        ends @ [dst, src]: [Region<'_>; 2],
        device: &Device,
    ) -> Result<Self> {
        let reach = [dst.reach(device)?, src.reach(device)?];
        self.addressable = !reach.contains(&Reach::CopyOnly);
        if !self.has_pinned_end() {
            self.peers = Some(ends.map(|end| end.device().as_raw()));
        } else if !self.addressable {
            let far = if dst.space() == Space::Pinned {
                src
            } else {
                dst
            };
            let (here, there) = (device.ordinal(), far.device().ordinal());
            return Err(invalid!(
                "a stream of device {here} cannot copy between the host and device {there}: use a stream of device {there}"
            ));
        }
        Ok(self)
    }

    /// Whether a kernel on the stream's device could address both ends.
    pub(crate) fn is_addressable(&self) -> bool {
        self.addressable
    }

    /// Whether both ends are in the memory of the stream's own device.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.spaces, [Space::Device, Space::Device]) && self.peers.is_none()
    }

    pub(crate) fn has_pinned_end(&self) -> bool {
        self.spaces.contains(&Space::Pinned)
    }

    fn is_upload(&self) -> bool {
        matches!(self.spaces, [Space::Device, Space::Pinned])
    }

    /// Whether the plain calls would treat this as host to host, and hold the host to do it.
    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self.spaces, [Space::Pinned, Space::Pinned])
    }
}

impl<'a> Operation<'a> {
    /// Notes that the work copies from `src` to `dst`. Returns the route for
    /// [`Submission::copy`], and a copy from the start of `src` to the start of `dst` that is as
    /// long as the shorter. Unlike [`read`](Self::read), this accepts memory that only a copy engine
    /// can reach.
    ///
    /// Does not block. Fails for memory of another platform, and between the host and a device that
    /// the stream's cannot address.
    #[inline]
    pub(crate) fn transfer<T: Pod>(
        &mut self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<(Route, Memcpy)> {
        let (dst, src) = (dst.into().into_slice(), src.into());
        let route = Route::between(dst, src, self.stream().device())?;
        let (dst, src) = (dst.region(), src.region());
        Ok((
            route,
            Memcpy {
                dst: self.track(dst, Mode::Write),
                src: self.track(src, Mode::Read),
                len: dst.bytes.min(src.bytes),
            },
        ))
    }

    /// As [`transfer`](Self::transfer), with `slice` at both ends.
    pub(crate) fn transfer_within<T: Pod>(
        &mut self,
        slice: impl Into<SliceMut<'a, T>>,
    ) -> Result<(Route, Memcpy)> {
        let slice = slice.into().into_slice();
        self.transfer(SliceMut::new(slice), slice)
    }
}

impl Stream {
    /// Whether its copies may go by the batch call.
    #[inline]
    pub(crate) fn takes_batches(&self) -> bool {
        self.device().uses_batch_copy() && !self.core().is_legacy() && !self.core().records
    }
}

impl Submission<'_> {
    /// The contexts to give a copy between devices. A graph has only memory that its device can
    /// address, and copies that by the plain calls.
    pub(super) fn peers(&self, route: Route) -> Option<[CUcontext; 2]> {
        route.peers.filter(|_| !self.stream.core().records)
    }

    /// Enqueues copies that have no order among themselves, by the batch call where the driver has
    /// it and it suits them, and by a loop elsewhere. Empty copies are skipped.
    ///
    /// Does not block. Fails if the driver does; some copies may then be enqueued.
    ///
    /// # Safety
    ///
    /// Each copy must go between borrowed slices of two allocations that the operation names, the
    /// destination's as written, and `route` must be the one that [`Operation::transfer`]
    /// gives for them. No destination may overlap a source or another destination, and
    /// no source in pinned memory that goes to the device may be written by earlier work of the same operation.
    pub(crate) unsafe fn copy(&self, route: Route, copies: &[Memcpy]) -> Result<()> {
        let mut by_batch_call = self.stream.takes_batches()
            && route.peers.is_none()
            && !(route.is_local() && copies.len() == 1);
        // Driver 580's batch call can upload the last 128 bytes of a memset before they are written, though both
        // are on one stream. The plain call keeps order, and so does a batch behind it. So it goes first.
        let plain = match route.is_upload() && !self.pinned_is_settled {
            true => (copies.iter().position(|it| it.len > 0)).map_or(copies.len(), |at| at + 1),
            false => 0,
        };
        by_batch_call &= plain < copies.len();
        // SAFETY: the caller's terms.
        let mut enqueue = || unsafe {
            if by_batch_call {
                let (first, rest) = copies.split_at(plain);
                (first.last().into_iter()).try_for_each(|copy| self.copy_one(route, copy))?;
                match self.copy_by_batch_call(route, rest) {
                    Err(error) if error.kind() == ErrorKind::Unsupported => {
                        self.stream.device().allow_batch_copy(false);
                        by_batch_call = false;
                    }
                    outcome => return outcome,
                }
            }
            let mut filled = copies.iter().filter(|copy| copy.len > 0);
            if route.is_on_host() && !copies.is_empty() {
                self.copy_by_host_function(filled.copied().collect())
            } else {
                filled.try_for_each(|copy| self.copy_one(route, copy))
            }
        };
        let outcome = enqueue();
        crate::support::event!(TRACE, to = %route.spaces[0], from = %route.spaces[1], copies = copies.len(), by_batch_call, "route of the driver's copies");
        outcome.map_err(|error| {
            let ([dst, src], bytes) = (
                route.spaces,
                copies
                    .iter()
                    .fold(0, |sum: usize, copy| sum.saturating_add(copy.len)),
            );
            error.context(format_args!(
                "copying {} from {src} to {dst} memory",
                Bytes(bytes)
            ))
        })
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_one(&self, route: Route, &Memcpy { dst, src, len }: &Memcpy) -> Result<()> {
        // SAFETY: the caller's terms; the contexts live as long as the slices.
        self.enqueue(|stream| unsafe {
            match self.peers(route) {
                Some(contexts) => stream.memcpy_peer_async(dst, src, len, contexts),
                None => stream.memcpy_async(dst, src, len),
            }
        })
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy). If they are uploads, their sources must be settled, or a plain copy must be just ahead.
    #[inline]
    unsafe fn copy_by_batch_call(&self, route: Route, copies: &[Memcpy]) -> Result<()> {
        let hints = BatchHints {
            may_read_early: route.is_upload()
                && self.pinned_is_settled
                && matches!(copies, [only] if only.len < SMALL_UPLOAD),
            dst_is_managed: route.spaces[0] == Space::Managed,
            src_is_managed: route.spaces[1] == Space::Managed,
        };
        copies.chunks(BATCH_PART).try_for_each(|part| {
            // SAFETY: the caller's terms.
            self.enqueue(|stream| unsafe { stream.memcpy_batch_async(part, hints) })
        })
    }
}
