//! Letting one device's kernels address another's memory.

use std::sync::Arc;

use crate::fence::{Context, Mark};
use crate::heap::{DriverPool, Need};
use crate::support::quietly;
use crate::{Buffer, Device, Error, ErrorKind, Result, Space, Stream};

impl Device {
    /// Whether this device's kernels could address `peer`'s memory. Does not block; fails if `peer`
    /// is on another platform.
    #[doc(alias = "cudaDeviceCanAccessPeer")]
    pub fn can_access_peer(&self, peer: &Device) -> Result<bool> {
        self.check_platform(peer)?;
        Ok(self == peer || (self.context().device()).can_access_peer(peer.context().device())?)
    }

    /// Lets this device's kernels address `peer`'s buffers, from now on. Copies between devices work
    /// without it, but may then pass through the host.
    ///
    /// Blocks while the driver maps memory, and for a small write that proves the access. Fails with
    /// [`ErrorKind::Unsupported`] if the two are not connected or that write is lost, and with
    /// [`ErrorKind::OutOfMemory`] if live buffers or a cap leave no room for that write. After a failure,
    /// copies still work, and the call may be made again.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let sim = cuda_sim::Sim::builder().profile(cuda_sim::Profile::TwoGpus).build();
    /// # let (first, second) = (sim.device(0)?, sim.device(1)?);
    /// let mut far = Buffer::<u32>::zeros(&Stream::new(&second)?, Space::Device, 4)?;
    /// first.enable_peer_access(&second)?;
    /// Stream::new(&first)?.operation().write(&mut far)?; // an address for its kernels
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaDeviceEnablePeerAccess")]
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        if !self.can_access_peer(peer)? {
            let (from, to) = (self.ordinal(), peer.ordinal());
            let message = format!(
                "device {from} cannot address the memory of device {to}: copy between them instead"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if self == peer || peer.grants(self) {
            return Ok(());
        }
        let _scope = self.context().enter()?;
        self.context().enable_peer_access(peer.context())?;
        if let Some(pool) = peer.heap().pool_for(Space::Device) {
            self.prove_grant(peer)?;
            pool.grant(self.context(), true)?;
        }
        peer.note_grant(self);
        Ok(())
    }

    /// On some machines a pool's grant makes copies into that pool succeed and write nothing. So it is
    /// tried on a pool of its own, where no other copy can meet it.
    fn prove_grant(&self, peer: &Device) -> Result<()> {
        const WORD: u32 = 0x5eed_c0de;
        let pool = DriverPool::create(peer.context())??;
        let mut trial = Trial {
            pool,
            user: self.context().clone(),
            block: None,
        };
        trial.pool.grant(self.context(), true)?;
        let (here, there) = (Stream::new(self)?, Stream::new(peer)?);
        let allocate = || {
            trial
                .pool
                .allocate(there.core(), 2 * size_of::<u32>(), false)
        };
        let (address, made) = peer.heap().retrying(&Need::OBJECT, allocate)?;
        trial.block = Some((address, made));
        // SAFETY: the block holds two words from this point of `there`, and `trial` keeps it.
        let mut target =
            unsafe { Buffer::<u32>::from_raw(&there, Space::Device, address, 2, trial) }?;
        let (mut source, mut found) = (Buffer::new(&here, Space::Device, 1)?, [0; 2]);
        here.fill(&mut source, WORD)?;
        there.fill(&mut target, 0)?;
        here.copy(target.slice_mut(..1)?, &source)?;
        there.copy(target.slice_mut(1..)?, &source)?;
        there.read_blocking(&mut found, &target)?;
        if found == [WORD; 2] {
            return Ok(());
        }
        let (from, to) = (self.ordinal(), peer.ordinal());
        let message = format!(
            "once device {from} may address device {to}, the driver loses writes: copy between them without peer access"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// A pool that lasts for one trial, and its one block.
struct Trial {
    pool: DriverPool,
    user: Arc<Context>,
    /// Its address, and the point from which it exists.
    block: Option<(u64, Mark)>,
}

impl Drop for Trial {
    fn drop(&mut self) {
        if let Some((address, made)) = &self.block {
            // SAFETY: the block is the pool's, and an owner is dropped only after its work.
            quietly(|| unsafe {
                self.pool
                    .free(None, *address, std::slice::from_ref(made), false)
            });
        }
        // Some drivers pass a destroyed pool's grants on to the next.
        quietly(|| self.pool.grant(&self.user, false));
    }
}
