//! Paying first-use costs early.

use crate::heap::Need;
use crate::launch::kernels;
use crate::queue::Direction;
use crate::transfer::host::workers;
use crate::{Buffer, Device, ErrorKind, Queue, Result, Space, Stream, gemm};

impl Device {
    /// Pays for the first events, the first device memory and the first pinned slab.
    fn warm_up(&self) -> Result<()> {
        let stream = Stream::new(self)?;
        let mut pinned = Buffer::<u32>::new(&stream, Space::Pinned, 1)?;
        let mut device = Buffer::<u32>::zeros(&stream, Space::Device, 1)?;
        let there = stream.copy(&mut device, &pinned)?;
        let back = stream.copy(&mut pinned, &device)?;
        there.wait().and(back.wait())
    }

    /// Loads the kernel that adopted streams wait by, unless the driver can never load it.
    fn warm_up_sentry(&self) -> Result<()> {
        let load = || self.relays().warm_up(self.context());
        match self.heap().retrying(&Need::OBJECT, load) {
            Err(error) if kernels::is_for_good(&error) => Ok(()),
            outcome => outcome,
        }
    }
}

impl Queue {
    /// Pays now for what first transfers and products would: the copy streams, the workers, the staging
    /// cap's worth of pinned memory, and our kernels. From then on, small transfers of every queue of the device
    /// get past large ones. For cuBLAS, see [`Blas::warm_up`](crate::Blas::warm_up).
    ///
    /// Blocks, and may wait for every stream of the device. Compiling the kernels takes a few seconds
    /// unless the driver has them in its cache. Fails inside a capture, and if the driver does; where pinned
    /// memory is short, it makes do with less. A kernel that this card or driver can never load is no failure:
    /// calls then go another way.
    pub fn warm_up(&self) -> Result<()> {
        self.refuse_capture("a warm-up")?;
        self.device().warm_up()?;
        workers::start(workers::count_for(self.options(), usize::MAX));
        for direction in [Direction::Up, Direction::Down] {
            self.feeder_of(self.stream_for(Some(direction), usize::MAX)?)?;
        }
        // The extra chunk covers tables and rounding. Where pinning is limited, less will do.
        let bytes = self
            .options()
            .staging_cap
            .saturating_add(self.options().largest_chunk())
            .min(1 << 30);
        // In pieces, since the pool does not share a huge slab among small blocks.
        let pieces = (0..bytes).step_by(32 << 20).map(|done| {
            Buffer::<u8>::new(self.stream(), Space::Pinned, (bytes - done).min(32 << 20))
        });
        match pieces.collect::<Result<Vec<_>>>() {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            _ => {}
        }
        self.device().warm_up_sentry()?;
        gemm::warm_up(self.stream())?;
        self.warm_up_conversion()?;
        self.warm_up_windows()?;
        self.stream().warm_up_fill()?;
        self.warm_up_kernel()
    }
}
