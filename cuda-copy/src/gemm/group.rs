//! Products of one shape, and where they are.

use std::collections::HashMap;

use cuda_copy_kernels::gemm::{Levels, Product, Shape};
use smallvec::SmallVec;

use crate::gemm::cublas::GemmShape;
use crate::{GemmElement, Output};

/// The addresses of A, B and C.
pub(super) type Addresses = [u64; 3];

/// In a batch of many shapes, most lists are this short.
pub(super) type List = SmallVec<[Addresses; 2]>;

/// The size of an element of A, B and C.
pub(super) type ElementBytes = [u64; 3];

/// Not every kernel keeps a stride in 64 bits.
pub(super) const LONGEST_STEP: u64 = i32::MAX as u64;

/// The products of a batch whose C is not empty.
#[derive(Debug)]
pub(super) enum Description {
    Nothing,
    Uniform(Group),
    Mixed(Vec<Product>),
}

/// One or more products of one shape, whose C is not empty.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Group {
    pub(super) shape: Shape,
    pub(super) places: Places,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Places {
    /// Each matrix is `steps` elements after the one before. A lone product has steps of 0.
    Even {
        first: Addresses,
        steps: [u32; 3],
        count: usize,
    },
    /// Two levels of two or more each, which are not evenly spaced together.
    Nested {
        first: Addresses,
        levels: Levels,
    },
    Listed(List),
}

#[inline]
pub(super) fn plain<I: GemmElement, O: Output<I>>(shape: GemmShape<I, O>) -> Shape {
    Shape {
        mnk: shape.mnk(),
        strides: shape.strides(),
        conjugates: shape.conjugates(),
    }
}

/// The bytes from one product's matrices to the next's, modulo 2⁶⁴.
#[inline]
pub(super) fn distances([x, y]: &[Addresses; 2]) -> [u64; 3] {
    [
        y[0].wrapping_sub(x[0]),
        y[1].wrapping_sub(x[1]),
        y[2].wrapping_sub(x[2]),
    ]
}

/// The same in elements, if they are whole ones, and if a kernel can step that far.
pub(super) fn steps(pair: &[Addresses; 2], sizes: ElementBytes) -> Option<[u32; 3]> {
    let bytes = distances(pair);
    let is_whole = (0..3).all(|it| bytes[it] & (sizes[it] - 1) == 0);
    short([0, 1, 2].map(|it| bytes[it] >> sizes[it].trailing_zeros())).filter(|_| is_whole)
}

/// `steps`, if a kernel can step that far.
#[inline]
pub(super) fn short(steps: [u64; 3]) -> Option<[u32; 3]> {
    (steps.iter().all(|&it| it <= LONGEST_STEP)).then(|| steps.map(|it| it as u32))
}

/// How many products at the start of `list` are evenly spaced.
pub(super) fn even_len(list: &[Addresses]) -> usize {
    let mut all = list.array_windows().map(distances);
    let Some([x, y, z]) = all.next() else {
        return list.len();
    };
    2 + all
        .take_while(|[a, b, c]| (a ^ x) | (b ^ y) | (c ^ z) == 0)
        .count()
}

impl Group {
    /// Each product as a group of its own. This one is left empty.
    pub(super) fn take_singles(
        &mut self,
        sizes: ElementBytes,
    ) -> impl Iterator<Item = Self> + use<> {
        let (shape, list) = (self.shape, std::mem::take(self.places.make_list(sizes)));
        (list.into_iter().map(Places::one)).map(move |places| Self { shape, places })
    }
}

impl Places {
    pub(super) fn one(first: Addresses) -> Self {
        Self::Even {
            first,
            steps: [0; 3],
            count: 1,
        }
    }

    /// `count` products, each `steps` elements after the one before.
    #[inline]
    pub(super) fn spaced(
        first: Addresses,
        steps: [u64; 3],
        count: usize,
        sizes: ElementBytes,
    ) -> Self {
        match short(steps) {
            Some(steps) => Self::Even {
                first,
                steps,
                count,
            },
            None => Self::Listed(along(first, steps, count, sizes).collect()),
        }
    }

    /// Two or more products, in one level if they are evenly spaced. Otherwise the inner is that along which the matrices
    /// of C are closer.
    #[inline]
    pub(super) fn of_levels(first: Addresses, mut levels: Levels, sizes: ElementBytes) -> Self {
        let rank = |steps: &[u64; 3]| (short(*steps).is_none(), steps[2]);
        if levels.counts[0] > 1 && rank(&levels.steps[0]) < rank(&levels.steps[1]) {
            levels = levels.turned();
        }
        let Levels {
            counts: [outer, inner],
            steps,
        } = levels;
        if outer > 1 && steps[0] != steps[1].map(|it| it * inner) {
            return Self::Nested { first, levels };
        }
        Self::spaced(first, steps[1], levels.count() as usize, sizes)
    }

    /// The first product, and where the others are. A list gives no addresses, and steps of 0.
    #[inline]
    pub(super) fn levels(&self) -> (Addresses, Levels) {
        match *self {
            Self::Even {
                first,
                steps,
                count,
            } => (first, Levels::flat(count as u64, steps)),
            Self::Nested { first, levels } => (first, levels),
            Self::Listed(ref list) => ([0; 3], Levels::flat(list.len() as u64, [0; 3])),
        }
    }

    /// One or more products, as evenly spaced if they are.
    pub(super) fn of(list: List, sizes: ElementBytes) -> Self {
        let (first, count) = (list[0], list.len());
        match list.first_chunk().map(|pair| steps(pair, sizes)) {
            None => Self::one(first),
            Some(Some(steps)) if even_len(&list) == count => Self::Even {
                first,
                steps,
                count,
            },
            Some(_) => Self::Listed(list),
        }
    }

    pub(super) fn count(&self) -> usize {
        match self {
            Self::Even { count, .. } => *count,
            Self::Nested { levels, .. } => levels.count() as usize,
            Self::Listed(list) => list.len(),
        }
    }

    /// For each operand, a number with the alignment of its least aligned matrix.
    pub(super) fn bits(&self, sizes: ElementBytes) -> Addresses {
        match self {
            Self::Listed(list) => {
                (list.iter()).fold([0; 3], |[a, b, c], [x, y, z]| [a | x, b | y, c | z])
            }
            spaced => {
                let (first, Levels { steps, .. }) = spaced.levels();
                std::array::from_fn(|it| first[it] | ((steps[0][it] | steps[1][it]) * sizes[it]))
            }
        }
    }

    /// Lists the products, if they are not listed already.
    pub(super) fn make_list(&mut self, sizes: ElementBytes) -> &mut List {
        if !matches!(self, Self::Listed(_)) {
            let (first, Levels { counts, steps }) = self.levels();
            let mut list = List::with_capacity(self.count());
            for first in along(first, steps[0], counts[0] as usize, sizes) {
                list.extend(along(first, steps[1], counts[1] as usize, sizes));
            }
            *self = Self::Listed(list);
        }
        match self {
            Self::Listed(list) => list,
            _ => unreachable!("the products were just listed"),
        }
    }
}

/// `first`, and the others of `count` products that are `steps` elements apart.
pub(super) fn along(
    first: Addresses,
    steps: [u64; 3],
    count: usize,
    sizes: ElementBytes,
) -> impl ExactSizeIterator<Item = Addresses> {
    (0..count).map(move |index| {
        std::array::from_fn(|it| first[it] + index as u64 * steps[it] * sizes[it])
    })
}

/// Products by shape, in order of first appearance.
pub(super) fn by_shape(products: &[Product], sizes: ElementBytes) -> Vec<Group> {
    let (mut lists, mut positions) = (
        Vec::<(Shape, List)>::with_capacity(products.len().min(256)),
        HashMap::with_capacity(products.len().min(256)),
    );
    for run in products.chunk_by(|a, b| a.shape == b.shape) {
        let position = *positions.entry(run[0].shape).or_insert_with(|| {
            lists.push((run[0].shape, List::new()));
            lists.len() - 1
        });
        (lists[position].1).extend(run.iter().map(|product| product.addresses));
    }
    let group = |(shape, list)| Group {
        shape,
        places: Places::of(list, sizes),
    };
    lists.into_iter().map(group).collect()
}
