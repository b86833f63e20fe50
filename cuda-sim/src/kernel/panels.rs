//! `cuda-copy`'s kernel for panels of products of any size.
//!
//! The host cuts the work up and sizes the shared memory, so this goes block by block, and checks that
//! each window lies in the room that it was given. The sums themselves come straight from global memory.

use std::ops::Range;

use cuda_copy_kernels::gemm::{Input, Listing, Panels, Product, Region, STAGES, Tile};

use super::Launch;
use super::products::{elements, finish};
use crate::machine::{Access, Element, Value};

/// The size of a copy between global and shared memory.
const UNIT: u64 = 16;

/// A block's part of one matrix.
struct Window {
    address: u64,
    extents: [u32; 2],
    strides: [u32; 2],
    element: Element,
    region: Region,
}

impl Window {
    /// The number of lines, their length, and the distance between them.
    fn lines(&self) -> [u32; 3] {
        let inner = self.region.inner as usize;
        let length = self.extents[inner];
        assert!(length <= 1 || self.strides[inner] == 1, "no lines");
        [self.extents[1 - inner], length, self.strides[1 - inner]]
    }

    /// The shared memory that the kernel's copies cover.
    fn room(&self) -> Range<u64> {
        let ([lines, length, step], size) = (self.lines().map(u64::from), self.element.size());
        let (start, least) = (u64::from(self.region.offset), u64::from(self.region.pitch));
        assert!(start.is_multiple_of(UNIT), "misaligned shared memory");
        if lines * length == 0 {
            return start..start;
        }
        let pitch = if step <= self.region.longest_run.into() {
            step * size
        } else {
            let pitch = least + (step * size).wrapping_sub(least) % UNIT;
            let is_apart = pitch + size >= length * size + UNIT && step * size >= UNIT;
            assert!(
                lines == 1 || is_apart,
                "one copy would hold parts of two lines"
            );
            pitch
        };
        let bytes = self.address % UNIT + (lines - 1) * pitch + length * size;
        start..start + bytes.next_multiple_of(UNIT)
    }

    /// Visits each element, with its row and column.
    fn each(
        &self,
        launch: &mut Launch<'_, '_>,
        access: Access,
        mut visit: impl FnMut([usize; 2], &mut [u8]),
    ) {
        let ([lines, length, step], size) = (self.lines(), self.element.size());
        for line in (0..lines).filter(|_| length > 0) {
            let start = self.address + u64::from(line) * u64::from(step) * size;
            let mut place = [line as usize; 2];
            place[self.region.inner as usize] = 0;
            launch.each_element((start, size), (length, 1), access, |bytes| {
                visit(place, bytes);
                place[self.region.inner as usize] += 1;
            });
        }
    }

    /// An input's values, with the terms of each sum together. `axis` is the one that sums run along.
    fn values<V: Value>(
        &self,
        launch: &mut Launch<'_, '_>,
        axis: usize,
        is_conjugated: bool,
    ) -> Vec<V> {
        let depth = self.extents[axis] as usize;
        let mut values = vec![V::default(); depth * self.extents[1 - axis] as usize];
        self.each(launch, Access::Read, |place, bytes| {
            values[place[1 - axis] * depth + place[axis]] =
                V::decode(self.element, bytes).conjugate_if(is_conjugated);
        });
        values
    }
}

/// One column of the grid.
struct Panel<'a> {
    batch: &'a Panels,
    input: Input,
    index: u32,
    product: Product,
    /// Its first row and column.
    corner: [u32; 2],
}

impl Panel<'_> {
    /// The window of an operand for these terms of the sums.
    fn window(&self, operand: usize, terms: Range<u32>) -> Window {
        let [rows, columns] = [0, 1].map(|axis| {
            let (start, len) = (self.corner[axis], self.product.shape.mnk[axis]);
            start..len.min(start + self.batch.panel[axis])
        });
        let ranges = match operand {
            0 => [rows, terms],
            1 => [terms, columns],
            _ => [rows, columns],
        };
        let (strides, element) = (
            self.product.shape.strides[operand],
            elements(self.input, &self.batch.scaling)[operand / 2],
        );
        let skipped = [0, 1].map(|axis| u64::from(ranges[axis].start) * u64::from(strides[axis]));
        Window {
            address: self.product.addresses[operand] + (skipped[0] + skipped[1]) * element.size(),
            extents: ranges.map(|range| range.len() as u32),
            strides,
            element,
            region: self.batch.regions[operand],
        }
    }

    /// Where the sums of a slice are kept, and their type.
    fn partials(&self, slice: u32) -> (u64, Element) {
        let element = match self.input {
            Input::F16 | Input::Bf16 => Element::F32,
            input => elements(input, &self.batch.scaling)[0],
        };
        let [rows, columns] = self.batch.panel.map(u64::from);
        let panel = u64::from(self.index) * u64::from(self.batch.slices) + u64::from(slice);
        let address = self.batch.partials + panel * rows * columns * element.size();
        (address, element)
    }

    /// Checks that the block has the threads and the shared memory for `terms`.
    fn check_room(&self, launch: &Launch<'_, '_>, tile: Tile, terms: &Range<u32>) {
        let (batch, c) = (self.batch, self.window(2, 0..0));
        let (slots, parts) = (
            batch.part_slots.value,
            batch.stride.value / tile.terms(self.input),
        );
        assert!(
            slots * parts * tile.threads() <= launch.block()[0],
            "too few threads"
        );
        assert!(
            u64::from(batch.chunk * self.input.bytes()).is_multiple_of(UNIT),
            "a bad chunk"
        );

        let chunks = (terms.len() as u32).div_ceil(batch.chunk);
        let first = terms.start..terms.end.min(terms.start + batch.chunk);
        let [a, b] = [0, 1].map(|input| self.window(input, first.clone()).room());
        let reach = b.end + u64::from(tile.overreach(self.input));
        assert!(
            a.end <= b.start && reach <= batch.stage_bytes.into(),
            "a stage overflows"
        );
        let ring = u64::from(chunks.min(STAGES) * batch.stage_bytes);

        let ([rows, columns], is_split) = (c.extents, parts > 1 || batch.slices > 1);
        let [down, across] = tile.counts(rows, columns);
        let has_rounds = down * across > slots;
        assert!(!has_rounds || chunks <= 1 && !is_split, "too few slots");
        let results = match is_split {
            true => 0..u64::from(parts * rows * columns * self.input.sum_bytes()),
            false => c.room(),
        };
        let is_beside = !is_split && (has_rounds || batch.scaling.reads_c != 0);
        assert!(!is_beside || results.start >= ring, "C overlaps the stages");
        assert!(
            ring.max(results.end) <= launch.shared_bytes().into(),
            "too little shared memory"
        );
    }

    /// The sums of one slice, row by row.
    fn multiply<V: Value>(&self, launch: &mut Launch<'_, '_>, tile: Tile, slice: u32) -> Vec<V> {
        let (k, each) = (self.product.shape.mnk[2], self.batch.slice_terms);
        assert!(
            u64::from(each) * u64::from(self.batch.slices) >= k.into(),
            "terms are left over"
        );
        let terms = k.min(slice * each)..k.min((slice + 1) * each);
        self.check_room(launch, tile, &terms);
        let [a, b] = [0, 1].map(|input| {
            self.window(input, terms.clone()).values::<V>(
                launch,
                1 - input,
                self.product.shape.is_conjugated(input),
            )
        });
        let ([rows, columns], depth) = (
            self.window(2, 0..0).extents.map(|it| it as usize),
            terms.len(),
        );
        let sum = |cell: usize| {
            let (left, right) = (
                &a[cell / columns * depth..][..depth],
                &b[cell % columns * depth..],
            );
            left.iter()
                .zip(right)
                .fold(V::default(), |sum, (&x, &y)| sum + x * y)
        };
        (0..rows * columns).map(sum).collect()
    }

    fn store<V: Value>(&self, launch: &mut Launch<'_, '_>, sums: &[V]) {
        let (c, has_terms) = (self.window(2, 0..0), self.product.shape.mnk[2] > 0);
        c.each(launch, Access::Write, |[row, column], cell| {
            let sum = has_terms.then_some(sums[row * c.extents[1] as usize + column]);
            finish(&self.batch.scaling, c.element, sum, cell);
        });
    }

    fn run<V: Value>(&self, launch: &mut Launch<'_, '_>, tile: Tile) {
        let (batch, rows) = (self.batch, launch.grid()[1]);
        let cells = self.window(2, 0..0).extents.iter().product::<u32>();
        if batch.collects != 0 {
            let room = launch.block()[0] * self.input.sum_bytes();
            assert!(
                32 * rows >= cells && room <= launch.shared_bytes(),
                "a bad collection"
            );
            let mut sums = vec![V::default(); cells as usize];
            for (address, element) in (0..batch.slices).map(|slice| self.partials(slice)) {
                let mut sums = sums.iter_mut();
                launch.each_element((address, element.size()), (cells, 1), Access::Read, |it| {
                    let sum = sums.next().expect("one for each cell");
                    *sum = *sum + V::decode(element, it);
                });
            }
            return self.store(launch, &sums);
        }
        assert!(rows == batch.slices, "a bad grid");
        for slice in 0..rows {
            let sums = self.multiply::<V>(launch, tile, slice);
            if rows == 1 {
                return self.store(launch, &sums);
            }
            let ((address, element), mut sums) = (self.partials(slice), sums.into_iter());
            launch.each_element((address, element.size()), (cells, 1), Access::Write, |it| {
                sums.next().expect("one for each cell").encode(element, it);
            });
        }
    }
}

fn products(
    launch: &mut Launch<'_, '_>,
    batch: &Panels,
    input: Input,
    count: usize,
) -> Vec<Product> {
    let (is, at) = (
        |listing: Listing| batch.listing == listing as u32,
        |addresses| Product::new(batch.first.shape, addresses),
    );
    if is(Listing::Products) {
        return launch.table(1, count);
    }
    if is(Listing::Even) {
        let types = elements(input, &batch.scaling);
        let addresses = |index| {
            [0, 1, 2].map(|it| {
                batch.first.addresses[it] + batch.levels.locate(index)[it] * types[it / 2].size()
            })
        };
        return (0..count as u64).map(addresses).map(at).collect();
    }
    let order = |[a, b, c]: [u64; 3]| {
        if is(Listing::Addresses) {
            [a, b, c]
        } else {
            [b, a, c]
        }
    };
    launch
        .table(1, count)
        .into_iter()
        .map(order)
        .map(at)
        .collect()
}

pub(super) fn run<V: Value>(launch: &mut Launch<'_, '_>, input: Input, tile: Tile) {
    let batch = &launch.arg::<Panels>(0);
    let ([down, across], blocks) = (batch.panels, launch.grid()[0]);
    // A launch with no sizes only loads the kernel.
    let Some(count) = blocks.checked_div(down * across) else {
        return;
    };
    let products = products(launch, batch, input, count as usize);
    for index in 0..blocks {
        let product = products[(index / (down * across)) as usize];
        let ([m, n, _], [rows, columns]) = (product.shape.mnk, batch.panel);
        assert!(m <= down * rows && n <= across * columns, "too few panels");
        let corner = [index / across % down * rows, index % across * columns];
        if corner[0] < m && corner[1] < n {
            let panel = Panel {
                batch,
                input,
                index,
                product,
                corner,
            };
            panel.run::<V>(launch, tile);
        }
    }
}
