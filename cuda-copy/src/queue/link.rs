//! The transfers that a device's queues have on its copy engines, which small ones may want to pass.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use super::Direction;
use crate::support::lock;
use crate::{Fence, Kernel, Stream};

/// What all the queues of a device have on its link.
#[derive(Default)]
pub(crate) struct Link {
    engines: [Engine; 2],
    /// The gather kernel, once it has run. Its first use could wait for the whole device.
    kernel: OnceLock<Kernel>,
}

#[derive(Default)]
struct Engine {
    /// Changed under the lock.
    has_any: AtomicBool,
    /// The newest transfer of each stream, by its raw handle.
    newest: Mutex<Vec<(usize, Fence)>>,
}

/// Whoever waits for a fence that has failed will learn why.
fn is_pending(fence: &Fence) -> bool {
    fence.is_ready().is_ok_and(|ready| !ready)
}

impl Link {
    pub(crate) fn note_kernel(&self, kernel: &Kernel) {
        self.kernel.get_or_init(|| kernel.clone());
    }

    pub(crate) fn note(&self, direction: Direction, stream: &Stream, fence: &Fence) {
        if self.kernel.get().is_none() || stream.is_recording() {
            return;
        }
        let (engine, key) = (&self.engines[direction as usize], stream.as_raw().addr());
        let mut newest = lock(&engine.newest);
        if let Some((_, known)) = newest.iter_mut().find(|(other, _)| *other == key) {
            known.clone_from(fence);
            return;
        }
        if newest.len() == newest.capacity() {
            newest.retain(|(_, fence)| is_pending(fence));
        }
        newest.push((key, fence.clone()));
        engine.has_any.store(true, Relaxed);
    }

    /// The kernel, if a copy on `stream` would queue behind another stream's.
    #[inline]
    pub(crate) fn detour(&self, direction: Direction, stream: &Stream) -> Option<&Kernel> {
        let engine = &self.engines[direction as usize];
        if !engine.has_any.load(Relaxed) {
            return None;
        }
        let mut newest = lock(&engine.newest);
        while let Some(at) = newest
            .iter()
            .position(|(key, _)| *key != stream.as_raw().addr())
        {
            if is_pending(&newest[at].1) {
                return self.kernel.get();
            }
            newest.swap_remove(at);
        }
        engine.has_any.store(!newest.is_empty(), Relaxed);
        None
    }
}
