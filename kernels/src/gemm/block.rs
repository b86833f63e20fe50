//! The size of a block of the uniform kernel, and which products it takes.

use super::MOST_THREADS;

/// The size of a block.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) threads: u32,
    pub(super) products: u32,
}

impl Block {
    /// Small blocks overlap their loads, sums and stores best, so long as each has about 400 bytes
    /// a thread and its rounds of tiles are nearly full. One that first reads `common` bytes for all its
    /// products has to be large, to make up for that. The sizes come from a sweep on an H200.
    pub(super) fn choose(
        [common, bytes_each]: [u32; 2],
        threads_each: u32,
        most: u32,
        for_each_multiprocessor: u64,
    ) -> Self {
        let sized = |threads: u32, bytes: u32| {
            let fitting = (bytes / bytes_each.max(1)).clamp(1, most);
            let in_full_rounds = fitting * threads_each / threads * threads / threads_each;
            let [fitting, fewer] =
                [fitting, in_full_rounds.max(1)].map(|products| Self { threads, products });
            match fewer.percent_busy(threads_each) > fitting.percent_busy(threads_each) {
                true => fewer,
                false => fitting,
            }
        };
        let small = sized(
            64,
            if bytes_each <= 128 {
                12 << 10
            } else {
                24 << 10
            },
        );
        let large = sized(128, 48 << 10);
        let is_fuller = large.percent_busy(threads_each) > small.percent_busy(threads_each) + 6;
        let block = if common > 12 << 10 {
            sized(MOST_THREADS, 48 << 10)
        } else if common > 4 << 10 || bytes_each > 5000 || is_fuller {
            large
        } else {
            small
        };

        // A batch that cannot fill the GPU is done soonest when it is spread thin.
        match u32::try_from(for_each_multiprocessor.div_ceil(4)) {
            Ok(products) if products < block.products || products == 1 => {
                let wanted = (products * threads_each).max(products * bytes_each / 64);
                // All its blocks must be resident at once.
                let most = if for_each_multiprocessor > 2 {
                    MOST_THREADS / 2
                } else {
                    MOST_THREADS
                };
                let threads = wanted.next_multiple_of(32).clamp(32, most);
                Self { threads, products }
            }
            _ => block,
        }
    }

    /// The threads for another number of products, so that their rounds of tiles are nearly full.
    pub(super) fn threads_for(self, products: u32, threads_each: u32) -> u32 {
        if products == self.products {
            return self.threads;
        }
        let (all, rounds) = (
            products * threads_each,
            (self.products * threads_each).div_ceil(self.threads),
        );
        let in_proportion = self.threads * products / self.products;
        let threads = if threads_each * self.products < self.threads {
            in_proportion
        } else {
            all.div_ceil(rounds)
        };
        threads.next_multiple_of(32).clamp(32, MOST_THREADS)
    }

    fn percent_busy(self, threads_each: u32) -> u32 {
        let wanted = self.products * threads_each;
        100 * wanted / wanted.next_multiple_of(self.threads)
    }
}

/// About `wanted` products as a box of a batch with these `counts`: a part of one inner batch, or several whole
/// ones. It has at most `most`, and along each level a multiple of that level's grain where it can.
pub(super) fn box_in(wanted: u32, counts: [u64; 2], grains: [u32; 2], most: u32) -> [u32; 2] {
    let (wanted, inner) = (u64::from(wanted), counts[1]);
    let nearest = |all: u64, each: u64| ((all + each / 2) / each).max(1);
    let in_grains = |count: u64, level: usize, most: u32| {
        let grain = grains[level].min(1 << most.ilog2());
        let count = count.min(most.into()) as u32;
        u64::from((count / grain).max(1) * grain).min(counts[level]) as u32
    };
    let part = match counts[0] > 1 && inner < 8 * wanted {
        true => inner
            .div_ceil(nearest(inner, wanted))
            .next_multiple_of(grains[1].into()),
        false => wanted,
    };
    match in_grains(part, 1, most) {
        part if u64::from(part) < inner => [1, part],
        whole => [in_grains(nearest(wanted, inner), 0, most / whole), whole],
    }
}
