//! `cuda-copy`'s product kernels: what they share, and those that work in global memory.

use std::sync::Arc;

use bytemuck::Pod;
use cuda_copy_kernels::gemm::{
    IMAGES, Input, Kind, Place, Product, Repack, Scaling, Shape, Table, Tables,
};
use num_complex::Complex64;

use super::{Kernel, Launch, indexed, panels, routed, uniform};
use crate::machine::{Access, Element, Value};

/// Each kernel, by name.
pub(super) fn all() -> impl Iterator<Item = (&'static str, Kernel)> {
    IMAGES.iter().map(|image| {
        let body = |launch: &mut Launch<'_, '_>| {
            let [threads, y, z] = launch.block();
            let is_whole_warps = threads.is_multiple_of(32) && (y, z) == (1, 1);
            assert!(
                is_whole_warps && threads <= image.kind.most_threads(),
                "a bad block"
            );
            // These two read back what they write.
            if !matches!(image.kind, Kind::Sort | Kind::Ends) {
                launch.run.parts_are_unordered();
            }
            match image.kind.input().is_some_and(Input::is_complex) {
                true => run::<Complex64>(launch, image.kind),
                false => run::<f64>(launch, image.kind),
            }
        };
        (image.entry, Kernel::new(image.entry, None, Arc::new(body)))
    })
}

fn run<V: Value>(launch: &mut Launch<'_, '_>, kind: Kind) {
    match kind {
        Kind::Uniform(input) => uniform::run::<V>(launch, input),
        Kind::Panels(input, tile) => panels::run::<V>(launch, input, tile),
        Kind::Mixed(input) => mixed::<V>(launch, input),
        Kind::Repack => repack(launch),
        Kind::Tables => write_tables(launch),
        Kind::Sort => routed::sort(launch),
        Kind::Routed(input, sheet) => routed::multiply(launch, input, sheet),
        Kind::Ends => indexed::raise_ends(launch),
        Kind::Indexed(input, tile) => indexed::multiply::<V>(launch, input, tile),
    }
}

/// The types of the inputs and of C.
pub(super) fn elements(input: Input, scaling: &Scaling) -> [Element; 2] {
    let input = match input {
        Input::F16 => Element::F16,
        Input::Bf16 => Element::Bf16,
        Input::F32 => Element::F32,
        Input::F64 => Element::F64,
        Input::C64 => Element::C64,
        Input::C128 => Element::C128,
    };
    let is_same = input.size() == u64::from(scaling.c_bytes);
    [input, if is_same { input } else { Element::F32 }]
}

/// Sets an element of C from its sum, unless there was nothing to sum.
pub(super) fn finish<V: Value>(
    scaling: &Scaling,
    output: Element,
    sum: Option<V>,
    cell: &mut [u8],
) {
    let mut value = sum.map_or(V::default(), |sum| V::of(scaling.alpha) * sum);
    if scaling.reads_c != 0 {
        value = value + V::of(scaling.beta) * V::decode(output, cell);
    }
    value.encode(output, cell);
}

impl Launch<'_, '_> {
    /// The first `len` entries of the table that is argument `index`.
    pub(super) fn table<T: Pod>(&mut self, index: usize, len: usize) -> Vec<T> {
        let table = self.arg::<Table>(index);
        match table.address {
            0 => bytemuck::cast_slice(&table.words[..len * size_of::<T>() / 8]).to_vec(),
            address => self.read(address, len),
        }
    }

    /// Checks an access to each element of a line, and visits its bytes.
    pub(super) fn each_element(
        &mut self,
        (address, size): (u64, u64),
        (len, step): (u32, u32),
        access: Access,
        mut visit: impl FnMut(&mut [u8]),
    ) {
        let (pieces, each) = if step == 1 { (1, len) } else { (len, 1) };
        for piece in 0..u64::from(pieces) {
            let start = address + piece * u64::from(step) * size;
            let bytes = self.touch(start, u64::from(each) * size, size, access);
            // SAFETY: `touch` vouches for the bytes, and no other work runs meanwhile. The host
            // may be reading an input too, so only a copy of that is borrowed mutably.
            let bytes = unsafe {
                match access {
                    Access::Read => &mut (*bytes).to_vec()[..],
                    Access::Write => &mut *bytes,
                }
            };
            bytes.chunks_exact_mut(size as usize).for_each(&mut visit);
        }
    }

    /// The elements of a matrix, by rows.
    pub(super) fn matrix<V: Value>(
        &mut self,
        address: u64,
        element: Element,
        extents: [u32; 2],
        strides: [u32; 2],
    ) -> Vec<V> {
        let ([rows, columns], size) = (extents.map(|it| it as usize), element.size());
        let (mut values, axis) = (
            vec![V::default(); rows * columns],
            usize::from(strides[0] != 1),
        );
        // Along the axis whose elements are neighbours, a whole line is one access.
        let places = [columns, 1];
        for line in 0..extents[1 - axis] {
            let start = address + u64::from(line) * u64::from(strides[1 - axis]) * size;
            let mut at = line as usize * places[1 - axis];
            self.each_element(
                (start, size),
                (extents[axis], strides[axis]),
                Access::Read,
                |it| {
                    values[at] = V::decode(element, it);
                    at += places[axis];
                },
            );
        }
        values
    }

    /// The same for A (0) or B (1) of a product, as it counts there.
    pub(super) fn factor<V: Value>(
        &mut self,
        address: u64,
        element: Element,
        shape: &Shape,
        input: usize,
    ) -> Vec<V> {
        let mut values = self.matrix::<V>(
            address,
            element,
            shape.extents()[input],
            shape.strides[input],
        );
        values
            .iter_mut()
            .for_each(|it| *it = it.conjugate_if(shape.is_conjugated(input)));
        values
    }

    /// Sets a row of C, whose elements are `step` apart, from its sums.
    pub(super) fn finish_row<V: Value>(
        &mut self,
        scaling: &Scaling,
        output: Element,
        (address, step): (u64, u32),
        sums: &[Option<V>],
    ) {
        let (line, mut sums) = ((sums.len() as u32, step), sums.iter());
        self.each_element((address, output.size()), line, Access::Write, |cell| {
            finish(
                scaling,
                output,
                *sums.next().expect("a sum for each cell"),
                cell,
            );
        });
    }
}

/// Adds a row times a matrix to a row of sums, in the order of k. A sum with no terms yet is `None`.
pub(super) fn add_row<V: Value>(sums: &mut [Option<V>], row: &[V], matrix: &[V]) {
    for (&x, line) in row.iter().zip(matrix.chunks_exact(sums.len().max(1))) {
        for (sum, &y) in sums.iter_mut().zip(line) {
            *sum = Some(sum.unwrap_or_default() + x * y);
        }
    }
}

fn mixed<V: Value>(launch: &mut Launch<'_, '_>, input: Input) {
    let scaling = launch.arg::<Scaling>(0);
    let [input, output] = elements(input, &scaling);
    for mut product in launch.table::<Product>(1, launch.grid()[0] as usize) {
        if scaling.alpha == Scaling::ZERO {
            product.shape.mnk[2] = 0;
        }
        let ([m, n, k], strides) = (product.shape.mnk, product.shape.strides);
        let [a, b] =
            [0, 1].map(|it| launch.factor::<V>(product.addresses[it], input, &product.shape, it));
        for row in 0..m {
            let mut sums = vec![None; n as usize];
            add_row(&mut sums, &a[row as usize * k as usize..][..k as usize], &b);
            let start =
                product.addresses[2] + u64::from(row) * u64::from(strides[2][0]) * output.size();
            launch.finish_row(&scaling, output, (start, strides[2][1]), &sums);
        }
    }
}

fn repack(launch: &mut Launch<'_, '_>) {
    for job in launch.table::<Repack>(0, launch.grid()[0] as usize) {
        let ([matrices, lines, len], size) = (job.extents, u64::from(job.element_bytes));
        for (matrix, line) in (0..matrices).flat_map(|it| (0..lines).map(move |line| (it, line))) {
            let mut visit = |place: Place, access, visit: &mut dyn FnMut(&mut [u8])| {
                let [between, down, across] = place.steps;
                let elements =
                    u64::from(matrix) * u64::from(between) + u64::from(line) * u64::from(down);
                launch.each_element(
                    (place.address + elements * size, size),
                    (len, across),
                    access,
                    visit,
                );
            };
            let mut bytes = Vec::new();
            visit(job.from, Access::Read, &mut |element| {
                bytes.extend_from_slice(element)
            });
            let mut elements = bytes.chunks_exact(size as usize);
            visit(job.to, Access::Write, &mut |element| {
                element.copy_from_slice(elements.next().expect("both lines are as long"));
                if job.conjugates != 0 {
                    *element.last_mut().expect("the sign of the imaginary part") ^= 0x80;
                }
            });
        }
    }
}

fn write_tables(launch: &mut Launch<'_, '_>) {
    let Tables {
        address,
        first,
        levels,
        element_bytes,
    } = launch.arg(0);
    let (count, threads) = (
        levels.count(),
        u64::from(launch.grid()[0]) * u64::from(launch.block()[0]),
    );
    assert!(threads >= count, "too few threads");
    let table = |it: usize| {
        (0..count).map(move |index| first[it] + levels.locate(index)[it] * element_bytes[it])
    };
    launch.write(address, &Vec::from_iter((0..3).flat_map(table)));
}
