//! What differs on another library's stream: how it is known, and how it waits.

use std::sync::Arc;

use cuda_rt::CuStream;

use super::StreamCore;
use super::relay::{Lease, Relays};
use crate::fence::{Context, Mark, Marks};
use crate::{ErrorKind, Result};

/// Stands for the driver's id of a legacy stream, which needs no call.
const LEGACY_ID: u64 = u64::MAX;

impl StreamCore {
    pub(crate) fn adopt(context: &Arc<Context>, inner: CuStream, relays: &Arc<Relays>) -> Self {
        Self::wrap(context, inner, Some(relays.clone()))
    }

    /// Learns which stream this is, so that it need not wait for the marks of its other adoptions. The
    /// driver reuses handles, but not ids. Asking would spoil a capture, so a captured stream stays
    /// unknown. The legacy stream needs no current context for this.
    pub(crate) fn identify(&self) -> Result<()> {
        let mut id = LEGACY_ID;
        if !self.is_legacy() {
            match self.refuse_capture() {
                Err(error) if error.kind() == ErrorKind::Capturing => return Ok(()),
                outcome => outcome?,
            }
            id = self.inner.id()?;
        }
        self.track.driver_id.get_or_init(|| id);
        Ok(())
    }

    /// As [`wait_for`](Self::wait_for). A query costs far less than a hand-over, so it comes first.
    pub(super) fn wait_by_relay(&self, relays: &Relays, marks: &[Mark]) -> Result<()> {
        let mut pending = Marks::new();
        for mark in marks.iter().filter(|mark| self.must_wait_for(mark)) {
            if !mark.poll()? {
                pending.push(mark.clone());
            }
        }
        if pending.is_empty() {
            return Ok(());
        }
        match relays.check_out(self) {
            Ok(relay) => {
                relay.stream().wait_for(&pending)?;
                relay.hand_over()?;
            }
            // Making room would wait too, and this may be a step of that.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                pending.iter().try_for_each(Mark::wait)?;
            }
            Err(error) => return Err(error),
        }
        pending.iter().for_each(|mark| self.note_wait(mark));
        Ok(())
    }

    /// A relay for this stream, if it is adopted and runs its work.
    #[inline]
    pub(crate) fn relay(&self) -> Result<Option<Lease<'_>>> {
        let relays = self.relays.as_ref().filter(|_| !self.records);
        relays.map(|relays| relays.check_out(self)).transpose()
    }
}
