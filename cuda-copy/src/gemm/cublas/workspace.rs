//! cuBLAS's workspaces: one for each stream that multiplies, and one for the graphs of each.
//!
//! A stream keeps its workspace from one product to the next. The heap takes them all back when it is trimmed, when
//! memory runs out, and before it makes another, so there are only as many as streams have needed at once.

use std::sync::{Arc, Mutex, OnceLock};

use crate::buffer::{Recorder, release_kept};
use crate::heap::{Cache, Request};
use crate::support::{lock, unless_out_of_memory};
use crate::{Buffer, Result, Space, Stream};

/// The workspaces that a device's streams are keeping.
#[derive(Default)]
struct Kept {
    /// Each with its [key](Keeper::key). None is dropped under this lock, which every product takes.
    all: Mutex<Vec<(usize, Buffer<u8>)>>,
    /// Held while they [go back](release_kept) to the heap.
    releasing: Mutex<()>,
}

impl Cache for Kept {
    fn release(&self) {
        release_kept(&self.releasing, || {
            let all = std::mem::take(&mut *lock(&self.all));
            all.into_iter().map(|(_, workspace)| workspace)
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

    fn take_kept(&self) -> Option<Buffer<u8>> {
        let mut kept = lock(&self.0.all);
        let index = kept.iter().position(|(key, _)| *key == self.key())?;
        Some(kept.swap_remove(index).1)
    }

    /// A workspace for one operation on `stream`, if the device has room.
    pub(super) fn take(&self, stream: &Stream) -> Result<Option<Buffer<u8>>> {
        match self.take_kept() {
            None => {
                unless_out_of_memory(Buffer::request(stream, Request::WORKSPACE, bytes(stream)))
            }
            kept => Ok(kept),
        }
    }

    /// Keeps `workspace`, unless a second one was made meanwhile.
    pub(super) fn keep(&self, workspace: Buffer<u8>) {
        let mut kept = lock(&self.0.all);
        if kept.iter().all(|(key, _)| *key != self.key()) {
            kept.push((self.key(), workspace));
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.take_kept();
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
