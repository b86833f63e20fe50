//! Finding a block: reuse first, and then growth.

use std::sync::Arc;

use super::block::{ALIGNMENT, Block, FOREIGN_STREAM, Fenced, Kind, ListKey};
use super::state::Account;
use super::{Heap, Need, Refusal, Source};
use crate::fence::Points;
use crate::support::page_size;
use crate::{Result, Space};

/// What a block is asked for with, beside its size.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) space: Space,
    pub(crate) kind: Kind,
    /// If not, a shortage gets only the remedies that take no wait.
    pub(crate) may_wait: bool,
}

impl Request {
    pub(crate) const WORKSPACE: Self = Self {
        space: Space::Device,
        kind: Kind::Workspace,
        may_wait: false,
    };

    /// A graph cannot do without one.
    pub(crate) const GRAPH_WORKSPACE: Self = Self {
        may_wait: true,
        ..Self::WORKSPACE
    };

    pub(crate) fn without_waiting(self) -> Self {
        Self {
            may_wait: false,
            ..self
        }
    }

    pub(crate) fn buffer(space: Space) -> Self {
        Self {
            space,
            kind: Kind::Buffer,
            may_wait: true,
        }
    }

    pub(crate) fn staging(may_wait: bool) -> Self {
        Self {
            space: Space::Pinned,
            kind: Kind::Staging,
            may_wait,
        }
    }
}

impl Account {
    /// Whether slabs may grow by doubling, and a block take one of four times its size. Under a cap,
    /// or with half of the `total` memory held, tight fits matter more.
    fn is_generous(&self, size: usize, total: usize) -> bool {
        self.cap.is_none() && (self.counts.held / 2).saturating_add(size) <= total / 4
    }

    fn take(&mut self, size: usize, total: usize) -> Option<u64> {
        let most_times = if self.is_generous(size, total) { 4 } else { 2 };
        (self.arena.take(size, most_times)).inspect(|_| self.hand_out(size))
    }

    fn take_anywhere(&mut self, size: usize) -> Option<u64> {
        (self.arena.take_anywhere(size)).inspect(|_| self.hand_out(size))
    }
}

impl<S: Source> Heap<S> {
    /// Returns a block of at least `bytes`, which is between 1 and `isize::MAX`, and the marks that
    /// must pass before anything touches it.
    #[inline]
    pub(crate) fn allocate(
        &self,
        stream: &Arc<S::Stream>,
        request @ Request { space, kind, .. }: Request,
        bytes: usize,
    ) -> Result<(Block<S>, Points<S::Point>), Refusal> {
        let size = bytes.next_multiple_of(match space {
            // It migrates by the page, so buffers do not share one.
            Space::Managed => page_size(),
            _ => ALIGNMENT,
        });
        let (stream_key, pooled) = (S::key_of(stream), self.is_pooled(space));
        let key = ListKey {
            stream_key,
            space,
            kind,
        };
        // With no retired block to look after, a spare takes one lock.
        let spare = (pooled.then(|| self.state()))
            .filter(|state| state.retired.is_empty())
            .and_then(|mut state| state.take_spare(size, key));
        let Fenced { mut block, marks } = match spare {
            Some(spare) => spare,
            None => self.find_block(stream, request, size, key)?,
        };
        if block.stream_key != stream_key || block.home.is_none() {
            block.stream_key = stream_key;
            block.home = (pooled && stream_key & FOREIGN_STREAM == 0).then(|| stream.clone());
        }
        Ok((block, marks))
    }

    #[inline(never)]
    fn find_block(
        &self,
        stream: &S::Stream,
        request: Request,
        size: usize,
        key: ListKey,
    ) -> Result<Fenced<S>, Refusal> {
        let (need, pooled) = (
            Need::block(request, size, stream),
            self.is_pooled(key.space),
        );
        let find = || {
            self.reclaiming(&need, |short| {
                if pooled {
                    let spare = self.take_spare(size, key);
                    return spare.map_or_else(|| self.take_from_pool(stream, size, key, short), Ok);
                }
                let block = Block::new(
                    self.take_from_slabs(size, key, request.may_wait)?,
                    size,
                    key,
                );
                let marks = Points::new();
                Ok(Fenced { block, marks })
            })
        };
        if key.kind == Kind::Workspace {
            let seek = || self.find_workspace(size, key, request.may_wait, find);
            return self.take_spare(size, key).map_or_else(seek, Ok);
        }
        self.tend(stream, key, request.may_wait)
            .map_err(Refusal::Failed)?;
        find()
    }

    /// Makes a pinned block of the caller's own memory, which `register` pins. `size` is all that its
    /// owner holds. The source frees it as it does a slab.
    pub(crate) fn admit(
        &self,
        stream: &S::Stream,
        address: u64,
        size: usize,
        register: impl Fn() -> Result<()>,
    ) -> Result<Block<S>, Refusal> {
        let (stream_key, request @ Request { space, kind, .. }) =
            (S::key_of(stream), Request::buffer(Space::Pinned));
        let key = ListKey {
            stream_key,
            space,
            kind,
        };
        self.tend(stream, key, true).map_err(Refusal::Failed)?;
        self.free_slabs(space, kind, |it| {
            it.arena.remove_spent_beyond(it.retire_budget)
        })
        .map_err(Refusal::Failed)?;
        self.reclaiming(&Need::block(request, size, stream), |_| {
            self.grow(key, size, size, &register, |it, ()| {
                it.arena.add_guest(address)
            })
        })?;
        Ok(Block::new(address, size, key))
    }

    fn take_spare(&self, size: usize, key: ListKey) -> Option<Fenced<S>> {
        self.state().take_spare(size, key)
    }

    /// Another stream's workspace whose work has finished, or else one that `find` gives. Products
    /// go on without one, so on a full device it is not sought again until something has been freed,
    /// unless the caller `insists`.
    #[cold]
    fn find_workspace(
        &self,
        size: usize,
        key: ListKey,
        insists: bool,
        find: impl FnOnce() -> Result<Fenced<S>, Refusal>,
    ) -> Result<Fenced<S>, Refusal> {
        self.release_caches(Space::Device);
        let state = self.state();
        let workspaces = (state.spares.iter()).filter(|spare| spare.block.kind == Kind::Workspace);
        let mut marks = Vec::from_iter(workspaces.flat_map(Fenced::open_marks).cloned());
        let (now, refused) = (state.counts(Space::Device), state.no_workspace);
        drop(state);
        Self::poll_marks(&mut marks);
        if let Some(spare) = self.take_spare(size, key) {
            return Ok(spare);
        }
        if !insists && refused.is_some_and(|then| now.live >= then.live && now.held >= then.held) {
            return Err(Refusal::Cap);
        }
        let outcome = find();
        let mut state = self.state();
        let is_short = outcome.as_ref().is_err_and(Refusal::is_shortage);
        state.no_workspace = is_short.then(|| state.counts(Space::Device));
        outcome
    }

    fn take_from_pool(
        &self,
        stream: &S::Stream,
        size: usize,
        key: ListKey,
        short: bool,
    ) -> Result<Fenced<S>, Refusal> {
        let obtain = || self.source.allocate(stream, size, short);
        let (address, mark) = self.grow(key, size, size, obtain, |_, _| {})?;
        Ok(Fenced {
            block: Block::new(address, size, key),
            marks: smallvec::smallvec![mark],
        })
    }

    fn take_from_slabs(&self, size: usize, key: ListKey, may_wait: bool) -> Result<u64, Refusal> {
        let ListKey { space, kind, .. } = key;
        let total = self.source.total(space);
        if let Some(address) = self.state().account(space, kind).take(size, total) {
            return Ok(address);
        }
        self.sweep(None, |other| {
            other.space == space && other.kind != Kind::Foreign
        })?;
        let mut state = self.state();
        let account = state.account(space, kind);
        if let Some(address) = account.take(size, total) {
            return Ok(address);
        }
        let roomy = match kind {
            Kind::Workspace => size,
            _ => (account.arena).next_slab(size, account.is_generous(size, total)),
        };
        // A host that runs out kills the process, and refuses nothing. So from half of it on, a request
        // that has outgrown an idle slab counts as short.
        let crowds_the_host = space == Space::Pinned
            && (account.counts.held).saturating_add(size) > total / 2
            && size <= total
            && account.arena.outgrown(size) > 0;
        drop(state);
        if crowds_the_host && may_wait {
            self.free_idle_slabs(space, kind).map_err(Refusal::Failed)?;
        }
        let add_slab = |slab| {
            let obtain = || self.source.obtain_slab(space, slab);
            self.grow(key, slab, size, obtain, |account, &address| {
                account.arena.add_slab(address, slab, size);
            })
        };
        let exact = size.next_multiple_of(page_size());
        let grown = match add_slab(roomy.max(exact)) {
            Err(refusal) if refusal.is_shortage() && roomy > exact => add_slab(exact),
            grown => grown,
        };
        grown.or_else(|refusal| {
            let anywhere = || self.state().account(space, kind).take_anywhere(size);
            (refusal.is_shortage().then(anywhere).flatten()).ok_or(refusal)
        })
    }

    /// Gets `held` more bytes from the source, within the cap, of which `live` go into a buffer.
    fn grow<T>(
        &self,
        ListKey { space, kind, .. }: ListKey,
        held: usize,
        live: usize,
        obtain: impl FnOnce() -> Result<T>,
        enter: impl FnOnce(&mut Account, &T),
    ) -> Result<T, Refusal> {
        let mut state = self.state();
        let account = state.account(space, kind);
        if held > account.allowance() {
            account.refusals_at_cap += 1;
            return Err(Refusal::Cap);
        }
        account.counts.held += held;
        account.incoming += held;
        let refusals = account.refusals_at_cap;
        let driver_call = state.begin_driver_call();
        drop(state);

        let outcome = obtain();
        let mut state = self.state();
        let account = state.account(space, kind);
        account.incoming -= held;
        let mut peak = None;
        match &outcome {
            Ok(obtained) => {
                enter(account, obtained);
                account.hand_out(live);
                peak = state.note_peak(space);
                state.changes += u64::from(held > live);
            }
            Err(_) => {
                account.counts.held -= held;
                state.changes += u64::from(account.refusals_at_cap != refusals);
            }
        }
        self.end_driver_call(state, driver_call);
        // The driver's pools keep what they are given back, so they grow only at a new peak.
        if outcome.is_ok() && (peak.is_some() || !self.is_pooled(space)) {
            crate::support::event!(DEBUG, %space, bytes = held, new_peak = peak, "a pool grows");
        }
        outcome.map_err(Refusal::from)
    }
}
