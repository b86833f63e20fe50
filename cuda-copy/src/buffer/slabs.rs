//! The memory that the graphs of one stream share for their temporaries.
//!
//! Each capture lays its buffers out over all the slabs that exist, and adds more if they have no room. One
//! ledger stands for them all, so the replays take turns. A graph holds the slabs that it uses, and nothing
//! else keeps one.

use std::sync::{Arc, Mutex, Weak};

use super::Allocation;
use crate::fence::{Marks, Mode};
use crate::support::lock;
use crate::{Device, Stream};

/// A stream's slabs.
pub(super) struct Slabs {
    /// Every replay that uses a slab writes this.
    pub(super) order: Arc<Allocation>,
    all: Mutex<Vec<Weak<Slab>>>,
}

/// A block that temporaries lie in. It is freed once the replays that were enqueued before its drop have finished.
pub(crate) struct Slab {
    /// No replay names it, so its ledger has only what made the block.
    pub(crate) allocation: Arc<Allocation>,
    pub(super) is_for_large: bool,
    family: Arc<Slabs>,
}

impl Slabs {
    pub(super) fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self {
            order: Arc::new(Allocation::empty(device, Marks::new())),
            all: Mutex::default(),
        })
    }

    /// Those of `stream`'s graphs, or new ones if they are lost.
    pub(super) fn of(stream: &Stream) -> Arc<Self> {
        let mut slot = lock(&stream.shared().graph_slabs);
        let known = slot.upgrade().and_then(|it| it.downcast::<Self>().ok());
        (known.filter(|it| it.order.ledger.check().is_ok())).unwrap_or_else(|| {
            let slabs = Self::new(stream.device());
            *slot = Arc::<Self>::downgrade(&slabs);
            slabs
        })
    }

    /// Every slab that a graph or an open capture holds, oldest first.
    pub(super) fn existing(&self) -> Vec<Arc<Slab>> {
        lock(&self.all).iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn add(self: &Arc<Self>, allocation: Allocation, is_for_large: bool) -> Arc<Slab> {
        let slab = Arc::new(Slab {
            allocation: Arc::new(allocation),
            is_for_large,
            family: self.clone(),
        });
        let mut all = lock(&self.all);
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(&slab));
        slab
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let replays = self.family.order.fence(Mode::Write);
        self.allocation.storage().inherit(replays);
    }
}
