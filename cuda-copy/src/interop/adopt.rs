//! Taking memory over from other libraries, and handing ours to them.

use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::{Allocation, bytes_of};
use crate::fence::Marks;
use crate::heap::{Block, Kind, Need, Owner, plain};
use crate::support::{invalid, quietly};
use crate::{Buffer, Rejected, Result, Space, Stream};

/// The size of `len` elements, if they could be at `address`.
#[inline]
pub(super) fn check_address<T>(address: u64, len: usize) -> Result<usize> {
    let (size, align) = (bytes_of::<T>(len)?, align_of::<T>());
    let valid = address != 0
        && address.is_multiple_of(align as u64)
        && address.checked_add(size as u64).is_some();
    if size > 0 && !valid {
        return Err(invalid!(
            "{address:#x} cannot be the address of {len} elements aligned to {align} bytes"
        ));
    }
    Ok(size)
}

impl<T: Pod> Buffer<T> {
    /// Adopts `len` elements that another library allocated. Work already enqueued on `stream` counts
    /// as a write to them.
    ///
    /// `owner` is whatever keeps the memory alive. It is dropped when the buffer and any graph over it
    /// have been, and the GPU has finished with it: within that drop, or within a later adoption, allocation, loan,
    /// replay, synchronize or trim on any thread, or the making of a stream or module on a full device. If its own drop waits, so does that call.
    /// It may hold another adopted buffer, in a chain of any length.
    ///
    /// Does not block. Fails, and hands `owner` back, if the address is null or misaligned, if the
    /// size overflows, or if no fence can be recorded on `stream`.
    ///
    /// # Safety
    ///
    /// - `address` must point to `len` elements in `space`, valid until `owner` is dropped. Device and
    ///   managed memory must be of `stream`'s device. Pinned memory must be initialized, and mapped
    ///   at the same address for every device that will use it.
    /// - Earlier work on the memory must be finished, or ordered before this point of `stream`.
    /// - Until `owner` is dropped, every access must go through the buffer, or through an
    ///   [`Operation`](crate::Operation) that names it.
    pub unsafe fn from_raw<O: Send + 'static>(
        stream: &Stream,
        space: Space,
        address: u64,
        len: usize,
        owner: O,
    ) -> Result<Self, Rejected<O>> {
        stream.device().heap().sweep_foreign();
        let check = || {
            let size = check_address::<T>(address, len)?;
            Ok((
                size,
                if size == 0 {
                    Marks::new()
                } else {
                    stream.fence()?.0
                },
            ))
        };
        match check() {
            Ok((size, marks)) => {
                let block = Block::foreign(address, size, space, Owner(Box::new(owner)));
                Ok(Self::whole(
                    Allocation::new(stream.device(), block, marks),
                    len,
                ))
            }
            Err(error) => Err(Rejected {
                value: owner,
                error,
            }),
        }
    }

    /// Gives up ownership, and returns an address for `cuMemFree`, or `cuMemFreeHost` if the memory
    /// is pinned. An empty buffer gives 0.
    ///
    /// Device memory from the driver's pool keeps its address, if the buffer starts where its
    /// allocation did, and nothing that was split from it and no graph over it is left. Any other buffer is only part of a
    /// driver allocation, or not ours to give, so its contents move to a new one.
    ///
    /// Blocks until the work on the buffer has finished. Fails, and hands the buffer back, if that
    /// work failed, if memory ran out, or if it is part of a [`Mapping`](crate::Mapping).
    pub fn into_raw(mut self) -> Result<u64, Rejected<Self>> {
        self.detach()
            .map_err(|error| Rejected { value: self, error })
    }

    fn detach(&mut self) -> Result<u64> {
        let size = self.len() * size_of::<T>();
        if size == 0 {
            return Ok(0);
        }
        if self.allocation.is_mapped() {
            return Err(invalid!(
                "the buffer is part of a mapping, which `cuMemFree` cannot free: lend it, or give a copy away"
            ));
        }
        self.allocation.refuse_blank()?;
        let (block, address) = (
            &self.allocation.storage().block,
            self.as_slice().region().address(),
        );
        if self.device().heap().is_pooled(block.space)
            && (block.kind, block.address) == (Kind::Buffer, address)
            && let Some(allocation) = Arc::get_mut(&mut self.allocation)
            && allocation.give_away(|| Ok(()))?.is_some()
        {
            return Ok(address);
        }

        let (device, space) = (self.device(), self.space());
        let stream = Stream::new(device)?;
        let allocate = || device.heap().source.allocate_to_give_away(space, size);
        let address = (device.heap()).retrying(&Need::plain(space, size), allocate)?;
        let (context, keep) = (
            device.context().clone(),
            Arc::new(std::sync::OnceLock::new()),
        );
        let kept = keep.clone();
        let owner = OnDrop(move || {
            if kept.get().is_none() {
                // SAFETY: an owner is dropped after all work on its memory, and nobody has the address.
                quietly(|| unsafe { plain::free(&context, space, address) });
            }
        });
        // SAFETY: the allocation is new, large enough, and freed only by `owner`.
        let mut moved = unsafe { Buffer::<u8>::from_raw(&stream, space, address, size, owner) }?;
        stream.copy_blocking(&mut moved, self.as_slice().into_bytes())?;
        keep.get_or_init(|| ());
        Ok(address)
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
