//! Letting other processes read a mapping.
//!
//! The driver knows the memory's length only in whole granules, and cannot say whether its maker still writes it. So
//! sharing puts a *label* in its last bytes, which attaching checks. The maker keeps the driver's permission to write,
//! since changing that would have to wait for all readers too.

use std::os::fd::{AsFd, OwnedFd};

use cuda_rt::CuPhysicalMemory;

use super::place::{LABEL, Place};
use super::{Mapping, State, asleep, refuse_capture};
use crate::fence::Mode;
use crate::support::invalid;
use crate::sys::driver::{CUmemAccess_flags as Access, CUresult};
use crate::{Buffer, Error, ErrorKind, Queue, Result, Stream};

const WRITES: &[Mode] = &[Mode::Write];

/// The first word of a label. The second is the length.
const SHARED: u64 = u64::from_le_bytes(*b"cudacopy");

/// How the driver answers a descriptor that is not its own, or memory that does not fill a range.
const MISMATCHES: [CUresult; 6] = [
    CUresult::CUDA_ERROR_UNKNOWN,
    CUresult::CUDA_ERROR_INVALID_VALUE,
    CUresult::CUDA_ERROR_INVALID_HANDLE,
    CUresult::CUDA_ERROR_INVALID_DEVICE,
    CUresult::CUDA_ERROR_OPERATING_SYSTEM,
    CUresult::CUDA_ERROR_NOT_SUPPORTED,
];

fn read_only() -> Error {
    invalid!("the memory is shared between processes, and so read-only: write to a copy of it")
}

/// Blames the caller's argument, if that is what the status means.
fn blame(error: Error, cause: impl std::fmt::Display) -> Error {
    match MISMATCHES.into_iter().any(|it| error.code() == Some(it.0)) {
        true => error.with_kind(ErrorKind::InvalidInput).context(cause),
        false => error,
    }
}

fn check_support(place: &Place) -> Result<()> {
    if place.is_exportable {
        return Ok(());
    }
    let ordinal = place.device.ordinal();
    let message = format!(
        "the driver cannot share the memory of device {ordinal} by a file descriptor: load a copy in each process"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

impl Mapping {
    /// Makes the memory read-only for good, and returns a file descriptor for other processes to
    /// [`attach`](Self::attach). From now on, a call or a replay that writes a part fails, and so does sleeping. Each
    /// call gives a new descriptor, which a child process inherits only if it is handed over, as a `Stdio` is. Only Unix has this method.
    ///
    /// **Whoever has the descriptor is trusted.** With the driver's own calls, they can write the memory too.
    ///
    /// The memory lasts until every process has dropped its buffers and closed its descriptors, or has ended.
    ///
    /// Blocks for all earlier work that writes any part. Fails if the mapping is asleep, and while a part that may be written is
    /// [lent](crate::Stream::lend), in an open capture or in [another library's graph](Queue::join_capture). Fails with
    /// [`Unsupported`](ErrorKind::Unsupported) where the driver has no such descriptors. After a failure nothing has changed.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (mapping, mut bytes) = Mapping::new(&queue, 3)?;
    /// queue.write(&mut bytes, &[1, 2, 3])?;
    /// let descriptor = mapping.share()?; // send it over a Unix socket, with the length
    ///
    /// let mut theirs = Mapping::attach(&queue, descriptor, 3)?;
    /// assert_eq!(queue.to_vec(&theirs)?, [1, 2, 3]);
    /// assert!(queue.fill(&mut theirs, 0).is_err() && queue.fill(&mut bytes, 0).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cuMemExportToShareableHandle", alias = "cudaIpcGetMemHandle")]
    pub fn share(&self) -> Result<OwnedFd> {
        let (mut state, _holding) = self.take_turn(None)?;
        check_support(&self.place)?;
        match *state {
            State::Asleep(_) => return Err(asleep()),
            State::Shared => return self.place.export(),
            State::Awake => {}
        }
        let closed = self.gates.close(WRITES, &read_only())?;
        self.gates.wait(WRITES)?;
        let (stream, label) = (Stream::new(&self.place.device)?, [SHARED, self.len as u64]);
        self.around_gates(|all| {
            let end = all.slice_mut(self.place.size - LABEL..)?;
            stream.write_blocking(end, bytemuck::cast_slice(&label))
        })?;
        let descriptor = self.place.export()?;
        closed.stay_closed();
        *state = State::Shared;
        Ok(descriptor)
    }

    /// The `len` bytes that a process has [shared](Self::share), as a read-only buffer on the queue's device.
    /// Nothing is copied, and the descriptor may be closed afterwards. Only Unix has this method.
    ///
    /// Blocks for one small read, which waits for no other work. Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the descriptor
    /// is not from `share`, if `len` is not that mapping's, or if the memory is on another GPU than the
    /// queue. It also fails inside a capture, and as unsupported where `share` does.
    #[doc(
        alias = "cuMemImportFromShareableHandle",
        alias = "cudaIpcOpenMemHandle"
    )]
    pub fn attach(queue: &Queue, descriptor: impl AsFd, len: usize) -> Result<Buffer<u8>> {
        refuse_capture()?;
        let device = queue.device();
        let wrong_length = format!("the descriptor's memory does not have {len} bytes");
        let not_shared =
            "the descriptor is not from `Mapping::share`, for a GPU that this process sees";
        if len > device.total_memory()? {
            return Err(invalid!(
                "{wrong_length}, which is more than the device has"
            ));
        }
        let place = Place::reserve(device, len)?;
        check_support(&place)?;
        let memory = CuPhysicalMemory::import(device.context(), descriptor.as_fd())
            .map_err(|it| blame(it, not_shared))?;
        place.map(memory).map_err(|it| blame(it, &wrong_length))?;
        place.allow(Access::CU_MEM_ACCESS_FLAGS_PROT_READ)?;
        let (mut bytes, gates) = place.first_part();
        gates.of(Mode::Write).ledger.withhold(&read_only());

        let mut label = [0_u64; 2];
        let end = bytes.slice(place.size - LABEL..)?;
        Stream::new(device)?.read_blocking(bytemuck::cast_slice_mut(&mut label), end)?;
        match label {
            [SHARED, found] if found == len as u64 => {
                bytes.truncate(len);
                Ok(bytes)
            }
            [SHARED, found] => Err(invalid!("{wrong_length}, but {found}")),
            _ => Err(invalid!(
                "{not_shared}, or its memory does not have {len} bytes"
            )),
        }
    }
}
