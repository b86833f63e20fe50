//! A piece of memory as the heap sees it, and where it goes back to.

use std::sync::Arc;

use crate::Space;
use crate::stream::StreamCore;

/// Every block starts on such a boundary.
pub(crate) const ALIGNMENT: usize = 256;

/// Sets the lanes of foreign streams apart from our streams' ids.
const FOREIGN_STREAM: u64 = 1 << 63;

pub(crate) struct Block {
    pub(crate) address: u64,
    pub(crate) size: usize,
    pub(crate) space: Space,
    pub(crate) origin: Origin,
}

#[derive(Default)]
pub(crate) enum Origin {
    /// There is nothing to give back.
    #[default]
    Nothing,
    /// The driver's pool, allocated for the stream of `lane`, which is `home` if it is ours.
    Pool {
        lane: u64,
        home: Option<Arc<StreamCore>>,
    },
    /// One of our slabs, allocated for the stream of `lane`.
    Slab { lane: u64 },
    /// Another library's memory.
    Foreign(Owner),
}

/// Whatever keeps foreign memory alive.
pub(crate) struct Owner(
    #[expect(dead_code, reason = "held only to be dropped")] pub(crate) Box<dyn Send>,
);

// SAFETY: nothing can be done with a shared reference to an owner.
unsafe impl Sync for Owner {}

/// Names the part of the retire list that a block joins. Each has its own budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaneKey {
    Pool(u64),
    Slab(u64, Space),
    Foreign,
}

/// A foreign stream may be adopted anew for each call, so it goes by its handle. That is no identity,
/// but a lane only chooses a budget and a stream to free on: the marks decide when.
pub(super) fn lane_of(stream: &StreamCore) -> u64 {
    if stream.owned {
        stream.id()
    } else {
        FOREIGN_STREAM | stream.raw().addr() as u64
    }
}

impl Origin {
    pub(super) fn pool(stream: &Arc<StreamCore>) -> Self {
        Self::Pool {
            lane: lane_of(stream),
            home: stream.owned.then(|| stream.clone()),
        }
    }
}

impl Block {
    pub(crate) fn empty(space: Space) -> Self {
        Self {
            address: ALIGNMENT as u64,
            size: 0,
            space,
            origin: Origin::Nothing,
        }
    }

    pub(super) fn home(&self) -> Option<&Arc<StreamCore>> {
        match &self.origin {
            Origin::Pool { home, .. } => home.as_ref(),
            _ => None,
        }
    }

    pub(super) fn lane(&self) -> LaneKey {
        match &self.origin {
            Origin::Pool { lane, .. } => LaneKey::Pool(*lane),
            Origin::Slab { lane } => LaneKey::Slab(*lane, self.space),
            Origin::Nothing | Origin::Foreign(_) => LaneKey::Foreign,
        }
    }
}
