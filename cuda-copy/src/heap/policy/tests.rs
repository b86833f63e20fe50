//! The policy over a model of the driver: its bounds, and under loom its threads.

use std::collections::BTreeMap;
use std::time::Instant;

use super::*;
use crate::fence::ledger::tests::{At, record, stream};
use crate::fence::{Point, Points, Timeline};
use crate::{Error, ErrorKind, Result};

const MIB: usize = 1 << 20;

/// A driver with so many bytes, whose work passes only when it is waited for.
struct Model {
    has_pool: bool,
    total: usize,
    /// What it has given out, by address, and the next address.
    given: Mutex<(BTreeMap<u64, usize>, u64)>,
    /// The memory of each dropped module. Loom need not order this lock, which is never held across another.
    modules: std::sync::Mutex<Vec<u64>>,
}

impl Model {
    fn heap(has_pool: bool, total: usize) -> Arc<Heap<Self>> {
        let given = Mutex::new((BTreeMap::new(), 1 << 20));
        let model = Self {
            has_pool,
            total,
            given,
            modules: Default::default(),
        };
        Heap::new(model, &Family::default())
    }

    fn taken(&self) -> usize {
        lock(&self.given).0.values().sum()
    }

    fn take(&self, size: usize) -> Result<u64> {
        let (given, next) = &mut *lock(&self.given);
        if given.values().sum::<usize>() + size > self.total {
            return Err(Error::new(ErrorKind::OutOfMemory, "the model is full"));
        }
        given.insert(*next, size);
        Ok(std::mem::replace(next, *next + size as u64))
    }

    fn give_back(&self, address: u64) {
        assert!(lock(&self.given).0.remove(&address).is_some());
    }
}

impl Source for Model {
    type Point = At;
    type Stream = Arc<Timeline>;

    fn key_of(stream: &Self::Stream) -> u64 {
        stream.id
    }

    fn poll(point: &At) -> Result<bool> {
        Ok(point.has_passed() || PAUSED.with(std::cell::Cell::take) && Self::wait(point).is_ok())
    }

    fn wait(point: &At) -> Result<()> {
        point.timeline().advance(point.seq());
        Ok(())
    }

    fn pause(_: Instant) {
        PAUSED.with(|paused| paused.set(true));
    }

    fn has_pool(&self) -> bool {
        self.has_pool
    }

    fn is_integrated(&self) -> bool {
        false
    }

    fn total(&self, _: Space) -> usize {
        self.total
    }

    fn free_bytes(&self, _: Space) -> Result<usize> {
        Ok(self.total - self.taken())
    }

    fn obtain_slab(&self, _: Space, size: usize) -> Result<u64> {
        self.take(size)
    }

    unsafe fn free_slab(&self, _: Space, address: u64) -> Result<()> {
        self.give_back(address);
        Ok(())
    }

    fn allocate(&self, stream: &Self::Stream, size: usize, _: bool) -> Result<(u64, At)> {
        Ok((self.take(size)?, record(stream)))
    }

    unsafe fn free(&self, _: Option<&Self::Stream>, address: u64, _: &[At], _: bool) -> Result<()> {
        self.give_back(address);
        Ok(())
    }

    fn pending_frees(&self) -> Points<At> {
        Points::new()
    }

    fn trim_pool(&self) -> Result<()> {
        Ok(())
    }

    fn dropped_modules(&self) -> usize {
        self.modules.lock().unwrap().len()
    }

    fn unload_modules(&self) -> Result<()> {
        let modules = std::mem::take(&mut *self.modules.lock().unwrap());
        modules.into_iter().for_each(|it| self.give_back(it));
        Ok(())
    }

    fn keep_for_good(&self) {}
}

#[cfg(loom)]
use loom::thread_local;

thread_local! {
    /// A poll after a pause is part of a wait.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no such form")]
    static PAUSED: std::cell::Cell<bool> = std::cell::Cell::new(false);
}

fn allocate(heap: &Heap<Model>, size: usize) -> Result<Block<Model>, Refusal> {
    let request = Request::buffer(Space::Device);
    Ok(heap.allocate(&Arc::new(stream()), request, size)?.0)
}

/// Drops a block that another stream is still using, and returns the end of that use.
fn release_in_use(heap: &Heap<Model>, block: Block<Model>) -> At {
    let end = record(&stream());
    heap.release(block, smallvec::smallvec![end.clone()]);
    end
}

#[cfg(not(loom))]
mod bounds {
    use super::*;

    #[test]
    fn one_buffer_at_a_time_holds_at_most_four_times_the_largest() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (heap, most) = (Model::heap(false, usize::MAX), 1 << random.u32(20..36));
            let size = |_| random.usize(1..=most) >> random.u32(..4) | 1;
            let mut sizes = Vec::from_iter((0..60).map(size));
            match random.u8(..4) {
                0 | 1 => sizes.sort_unstable(),
                2 => sizes.sort_unstable_by(|a, b| b.cmp(a)),
                _ => {}
            }
            for &size in &sizes {
                heap.release(allocate(&heap, size).unwrap(), Points::new());
                let Counts {
                    held, peak_live, ..
                } = heap.counts(Space::Device);
                assert!(held <= 4 * peak_live + 64 * MIB, "{held} for {sizes:?}");
            }
        }
    }

    #[test]
    fn small_blocks_that_stay_do_not_hold_the_slabs_of_larger_ones() {
        for [kept, dropped] in [
            [4 << 10, MIB],
            [64 << 10, 8 * MIB],
            [MIB, 30 * MIB],
            [4 * MIB, 100 * MIB],
        ] {
            let heap = Model::heap(false, 8 << 30);
            let pair = || Some((allocate(&heap, kept).ok()?, allocate(&heap, dropped).ok()?));
            let (_kept, large): (Vec<_>, Vec<_>) = std::iter::from_fn(pair).unzip();
            (large.into_iter()).for_each(|block| heap.release(block, Points::new()));
            heap.trim(Space::Device).unwrap();
            let Counts { held, live, .. } = heap.counts(Space::Device);
            assert!(
                held <= 2 * live + 256 * MIB,
                "{held} for {live}, of {kept} each"
            );
        }
    }

    #[test]
    fn slack_is_not_the_reason_that_a_small_memory_runs_out() {
        for [dropped, kept, asked] in [[34, 36, 70], [80, 22, 60]].map(|it| it.map(|mib| mib * MIB))
        {
            let heap = Model::heap(false, 128 * MIB);
            heap.release(allocate(&heap, dropped).unwrap(), Points::new());
            let _kept = allocate(&heap, kept).unwrap();
            assert!(allocate(&heap, asked).is_ok());
        }
    }

    #[test]
    fn growing_pinned_buffers_never_crowd_the_host() {
        let (heap, request) = (Model::heap(false, 64 << 30), Request::buffer(Space::Pinned));
        for size in (1..=40).map(|gib| gib << 30) {
            let (block, marks) = heap.allocate(&Arc::new(stream()), request, size).unwrap();
            assert!(heap.source.taken() <= size.max(32 << 30), "{size}");
            heap.release(block, marks);
        }
    }

    #[test]
    fn a_dropped_chain_of_owners_is_waited_out_link_by_link() {
        /// As a loan does, it leaves new work on its block when it is dropped.
        struct Link(Arc<Heap<Model>>, Option<Block<Model>>);
        impl Drop for Link {
            fn drop(&mut self) {
                release_in_use(&self.0, self.1.take().unwrap());
            }
        }

        for (has_pool, links) in [(false, 1), (true, 1), (false, 3000), (true, 3000)] {
            let (heap, size) = (Model::heap(has_pool, 64 * MIB), 40 * MIB);
            let chain = (0..links).fold(allocate(&heap, size).unwrap(), |block, _| {
                let address = block.address;
                let owner = Owner(Box::new(Link(heap.clone(), Some(block))));
                Block::foreign(address, size, Space::Device, owner)
            });
            release_in_use(&heap, chain);
            assert!(allocate(&heap, size).is_ok(), "{links} links");
        }
    }

    #[test]
    fn a_request_that_can_never_fit_waits_for_nothing() {
        for (has_pool, cap) in [
            (false, None),
            (true, None),
            (false, Some(MIB * 8)),
            (true, Some(MIB * 8)),
        ] {
            let heap = Model::heap(has_pool, 64 * MIB);
            heap.set_cap(Space::Device, cap);
            let end = release_in_use(&heap, allocate(&heap, MIB).unwrap());
            let refusal = allocate(&heap, 65 * MIB).err().unwrap();
            assert_eq!(matches!(refusal, Refusal::Cap), cap.is_some());
            assert!(!end.has_passed());
        }
    }
}

#[cfg(loom)]
mod loom_models {
    use super::*;

    const BLOCK: usize = 2 * MIB;

    /// Runs `body` on each sort of heap with room for so many blocks, in every interleaving with up
    /// to three preemptions. Afterwards the byte counts must balance.
    fn on_each_heap(blocks: usize, body: fn(&Arc<Heap<Model>>)) {
        for (has_pool, capped) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut model = loom::model::Builder::new();
            (model.preemption_bound, model.max_branches) = (Some(3), 100_000);
            model.check(move || {
                let heap = Model::heap(has_pool, if capped { 1 << 30 } else { blocks * BLOCK });
                heap.set_cap(Space::Device, capped.then_some(blocks * BLOCK));
                body(&heap);
                heap.close();
                heap.trim(Space::Device).unwrap();
                let counts = heap.counts(Space::Device);
                assert_eq!(
                    [
                        counts.live,
                        counts.retired,
                        counts.held,
                        heap.source.taken()
                    ],
                    [0; 4]
                );
            });
        }
    }

    fn beside<T: Send + 'static>(
        heap: &Arc<Heap<Model>>,
        work: impl FnOnce(&Heap<Model>) -> T + Send + 'static,
    ) -> loom::thread::JoinHandle<T> {
        let heap = heap.clone();
        loom::thread::spawn(move || work(&heap))
    }

    #[test]
    fn a_request_gets_a_dropped_modules_memory_whoever_unloads_it() {
        on_each_heap(1, |heap| {
            let module = heap.source.take(BLOCK).unwrap();
            heap.source.modules.lock().unwrap().push(module);
            let other = beside(heap, |heap| heap.unload_modules(1).unwrap());
            heap.release(allocate(heap, BLOCK).unwrap(), Points::new());
            other.join().unwrap();
        });
    }

    #[test]
    fn threads_whose_live_blocks_fit_never_run_out_or_share_one() {
        on_each_heap(2, |heap| {
            let old = [(); 2].map(|()| allocate(heap, BLOCK).unwrap());
            let old = old.map(|block| (block.address, release_in_use(heap, block)));
            let take = move |heap: &Heap<Model>| {
                let block = allocate(heap, BLOCK).unwrap();
                assert!((old.iter()).all(|(at, end)| *at != block.address || end.has_passed()));
                block
            };
            let other = beside(heap, take.clone());
            let blocks = [take(heap), other.join().unwrap()];
            assert_ne!(blocks[0].address, blocks[1].address);
            _ = blocks.map(|block| release_in_use(heap, block));
        });
    }

    #[test]
    fn a_request_that_is_overtaken_tries_again() {
        on_each_heap(2, |heap| {
            release_in_use(heap, allocate(heap, 2 * BLOCK).unwrap());
            let other = beside(heap, |heap| {
                for _ in 0..2 {
                    release_in_use(heap, allocate(heap, BLOCK).unwrap());
                }
            });
            let block = allocate(heap, BLOCK).unwrap();
            other.join().unwrap();
            release_in_use(heap, block);
        });
    }

    #[test]
    fn memory_that_another_thread_is_freeing_is_waited_for() {
        on_each_heap(1, |heap| {
            Model::wait(&release_in_use(heap, allocate(heap, BLOCK).unwrap())).unwrap();
            let other = beside(heap, |heap| heap.trim(Space::Device).unwrap());
            release_in_use(heap, allocate(heap, BLOCK).unwrap());
            other.join().unwrap();
        });
    }

    #[test]
    fn of_two_requests_for_the_last_block_one_is_served_and_one_refused() {
        on_each_heap(1, |heap| {
            release_in_use(heap, allocate(heap, BLOCK).unwrap());
            let other = beside(heap, |heap| allocate(heap, BLOCK).ok());
            let served = [allocate(heap, BLOCK).ok(), other.join().unwrap()];
            let served = served.into_iter().flatten();
            assert_eq!(served.map(|it| release_in_use(heap, it)).count(), 1);
        });
    }
}
