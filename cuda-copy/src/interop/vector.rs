//! Pinning a user's vector where it lies, and giving it back.

use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::{Allocation, Recorder, check_space};
use crate::fence::Marks;
use crate::heap::Refusal;
use crate::{Buffer, Error, ErrorKind, Rejected, Result, Space, Stream};

/// Fewer bytes are copied sooner than they are registered, and share their pages with much else.
const WORTH_REGISTERING: usize = 256 << 10;

impl<T: Pod + Send> Buffer<T> {
    /// Makes a pinned buffer of a vector's own memory. The pinned pool then counts the vector's whole
    /// capacity, also against its cap. The elements are copied to the pool instead if they are below 256 KiB,
    /// if the cap has no room for the spare capacity, or where the driver cannot lock ordinary memory, as on
    /// a GPU that uses the host's page tables. The buffer is aligned only for `T`.
    ///
    /// Unpinning waits for the whole device, so a drop leaves that to [`Pool::trim`](crate::Pool::trim), to
    /// running out of pinned memory, or to a later call of this one, once dropped vectors exceed the
    /// [retire budget](crate::Pool::set_retire_budget).
    ///
    /// Blocks while the driver pins, and for that unpinning. Fails, and hands the vector back, as
    /// [`new`](Self::new) does, and if that unpinning fails.
    ///
    /// ```
    /// # use cuda_copy::{Buffer, Device, Stream};
    /// # let stream = Stream::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut pinned = Buffer::from_vec(&stream, vec![0_u32; 1 << 20])?;
    /// stream.fill(&mut pinned, 7)?;
    /// assert_eq!(pinned.into_vec()?[0], 7);
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    #[doc(alias = "cudaHostRegister", alias = "cuMemHostRegister")]
    pub fn from_vec(stream: &Stream, mut vector: Vec<T>) -> Result<Self, Rejected<Vec<T>>> {
        let (heap, len, size) = (
            stream.device().heap(),
            vector.len(),
            size_of_val(&vector[..]),
        );
        let held = vector.capacity() * size_of::<T>();
        let address = vector.as_mut_ptr().expose_provenance() as u64;
        let registered = Recorder::of(stream).and_then(|recorder| {
            recorder.map_or(Ok(()), |_| check_space(Space::Pinned))?;
            if size < WORTH_REGISTERING || !heap.source.registers {
                return Ok(None);
            }
            // SAFETY: these are the vector's bytes, and the heap keeps it until they are unregistered.
            let register = || unsafe { heap.source.register(address, size) };
            match heap.admit(stream.core(), address, held, register) {
                Err(Refusal::Failed(error)) if error.kind() == ErrorKind::Unsupported => Ok(None),
                Err(Refusal::Cap) if held > size => Ok(None),
                Err(refusal) => Err(heap.explain(refusal, Space::Pinned, size)),
                Ok(block) => Ok(Some(block)),
            }
        });
        let copied = || {
            let mut buffer = Self::new(stream, Space::Pinned, len)?;
            buffer.view_mut()?.copy_from_slice(&vector);
            Ok(buffer)
        };
        match registered {
            Ok(Some(block)) => {
                heap.source.keep_registered(address, Box::new(vector));
                Ok(Self::whole(
                    Allocation::new(stream.device(), block, Marks::new()),
                    len,
                ))
            }
            other => (other.and_then(|_| copied())).map_err(|error| Rejected {
                value: vector,
                error,
            }),
        }
    }

    /// The elements, as a vector. If [`from_vec`](Self::from_vec) registered them, and no part of the
    /// buffer is left elsewhere, it is the same vector, unpinned. Otherwise they are copied.
    ///
    /// Blocks until the work on the buffer has finished, and to unpin, until the device is idle. Fails, and
    /// hands the buffer back, as [`view`](Self::view) does.
    #[doc(alias = "cudaHostUnregister", alias = "cuMemHostUnregister")]
    pub fn into_vec(mut self) -> Result<Vec<T>, Rejected<Self>> {
        let outcome = self.unpin().transpose().unwrap_or_else(|| {
            let (elements, mut vector) = (self.view()?, Vec::new());
            (vector.try_reserve_exact(elements.len()))
                .map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?;
            vector.extend_from_slice(elements);
            Ok(vector)
        });
        outcome.map_err(|error| Rejected { value: self, error })
    }

    /// The caller must drop `self` if this gives a vector.
    fn unpin(&mut self) -> Result<Option<Vec<T>>> {
        let (device, address, len) = (
            self.device().clone(),
            self.as_slice().region().address(),
            self.len(),
        );
        let supply = &device.heap().source;
        let is_whole = self.allocation.storage().block.address == address;
        let Some(allocation) = Arc::get_mut(&mut self.allocation)
            .filter(|it| is_whole && it.is_own() && supply.keeps::<Vec<T>>(address))
        else {
            return Ok(None);
        };
        // SAFETY: this runs once all work on the block has finished, and nothing else refers to that.
        let vector = allocation.give_away(|| unsafe { supply.unregister::<Vec<T>>(address) })?;
        Ok(vector.map(|mut vector| {
            vector.truncate(len);
            vector
        }))
    }
}
