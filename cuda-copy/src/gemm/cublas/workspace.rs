//! cuBLAS's workspaces: one for each stream that multiplies, and one for the graphs of each.
//!
//! A stream keeps its workspace from one product to the next. The heap takes them all back when it is trimmed, when
//! memory runs out, and before it makes another, so there are only as many as streams have needed at once. The copies
//! of [scalars](super::scalars) are kept and taken back with them.

use std::sync::{Arc, Mutex, OnceLock};

use crate::buffer::{Recorder, release_kept};
use crate::heap::{Cache, Request};
use crate::support::{lock, unless_out_of_memory};
use crate::{Buffer, Result, Space, Stream};

/// The most that one stream keeps: its workspace, and the scalars of its latest few products.
const MOST_ITEMS: usize = 8;

/// What a kept buffer is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Item {
    Workspace,
    /// An alpha and a beta with these bits.
    Scalars([u32; 2]),
}

/// The buffers that a device's streams are keeping.
#[derive(Default)]
struct Kept {
    /// Each with its keeper's [key](Keeper::key), and the latest last. None is dropped under this lock, which every
    /// product takes.
    all: Mutex<Vec<(usize, Item, Buffer<u8>)>>,
    /// Held while they [go back](release_kept) to the heap.
    releasing: Mutex<()>,
}

impl Cache for Kept {
    fn release(&self) {
        release_kept(&self.releasing, || {
            let all = std::mem::take(&mut *lock(&self.all));
            all.into_iter().map(|(.., buffer)| buffer)
        });
    }
}

/// One stream's place among those. A buffer keeps its device open, so the workspace goes with the stream.
pub(super) struct Keeper(Arc<Kept>);

impl Keeper {
    #[inline]
    pub(super) fn of(stream: &Stream) -> &Self {
        let keeper = stream.shared().workspace.get_or_init(|| {
            let of_device = stream.device().local_ref::<OnceLock<Arc<Kept>>>();
            let kept = of_device.get_or_init(|| {
                let kept = Arc::<Kept>::default();
                (stream.device().heap()).add_cache(Space::Device, Arc::<Kept>::downgrade(&kept));
                kept
            });
            Box::new(Self(kept.clone()))
        });
        keeper.downcast_ref().expect("only this sets it")
    }

    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn take_kept(&self, item: Item) -> Option<Buffer<u8>> {
        let mut kept = lock(&self.0.all);
        let index = (kept.iter()).position(|it| (it.0, it.1) == (self.key(), item))?;
        Some(kept.remove(index).2)
    }

    /// A workspace for one operation on `stream`, if the device has room.
    pub(super) fn take(&self, stream: &Stream) -> Result<Option<Buffer<u8>>> {
        match self.take_kept(Item::Workspace) {
            None => {
                unless_out_of_memory(Buffer::request(stream, Request::WORKSPACE, bytes(stream)))
            }
            kept => Ok(kept),
        }
    }

    /// Keeps `buffer`, unless a second one was made meanwhile. The item that was used longest ago may give way.
    pub(super) fn keep(&self, item: Item, buffer: Buffer<u8>) {
        // Declared first, so that it is dropped after the lock.
        let _oldest;
        let mut kept = lock(&self.0.all);
        let ours = (0..kept.len()).filter(|&at| kept[at].0 == self.key());
        if ours.clone().any(|at| kept[at].1 == item) {
            return;
        }
        _oldest = ours.rev().nth(MOST_ITEMS - 1).map(|at| kept.remove(at));
        kept.push((self.key(), item, buffer));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let key = self.key();
        let _ours = Vec::from_iter(lock(&self.0.all).extract_if(.., |it| it.0 == key));
    }
}

/// The size that cuBLAS's manual advises. Another could give other bits.
fn bytes(stream: &Stream) -> usize {
    match stream.device().abilities().compute_capability {
        (9.., _) => 32 << 20,
        _ => 4 << 20,
    }
}

/// The workspace that the graphs of one stream share. Without one, cuBLAS would put allocations of its
/// own into the graph.
pub(super) fn graph_workspace(recorder: &Recorder) -> Result<Arc<Buffer<u8>>> {
    let (origin, request) = (&recorder.origin, Request::GRAPH_WORKSPACE);
    let slot = &origin.shared().graph_workspace;
    let known = lock(slot).upgrade();
    let known = known.and_then(|it| it.downcast::<Buffer<u8>>().ok());
    let workspace = match known.filter(|it| it.allocation.ledger.check().is_ok()) {
        Some(workspace) => workspace,
        None => {
            let workspace = Arc::new(Buffer::request(origin, request, bytes(origin))?);
            *lock(slot) = Arc::<Buffer<u8>>::downgrade(&workspace);
            workspace
        }
    };
    recorder.keep(workspace.clone());
    Ok(workspace)
}
