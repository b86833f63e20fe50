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
    let step = |operand: usize| {
        let elements = bytes[operand] >> sizes[operand].trailing_zeros();
        (elements <= LONGEST_STEP && bytes[operand] & (sizes[operand] - 1) == 0)
            .then_some(elements as u32)
    };
    Some([step(0)?, step(1)?, step(2)?])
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

    /// `count` products that start with `pair`, and go on in the same way.
    pub(super) fn going_on(pair: &[Addresses; 2], count: usize, sizes: ElementBytes) -> Self {
        match steps(pair, sizes) {
            Some(steps) => Self::Even {
                first: pair[0],
                steps,
                count,
            },
            None => Self::Listed(list(pair[0], distances(pair), count)),
        }
    }

    /// Two or more products, in one level if they are evenly spaced. Otherwise the inner is that along which the matrices
    /// of C are closer.
    #[inline]
    pub(super) fn of_levels(first: Addresses, mut levels: Levels, sizes: ElementBytes) -> Self {
        let rank = |steps: &[u64; 3]| (steps.iter().any(|&it| it > LONGEST_STEP), steps[2]);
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
        let second = past(first, steps[1], sizes);
        Self::going_on(&[first, second], levels.count() as usize, sizes)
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
        match list.first_chunk() {
            None => Self::one(list[0]),
            Some(pair) if even_len(&list) == list.len() => Self::going_on(pair, list.len(), sizes),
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
            let (first, levels) = self.levels();
            *self = Self::Listed(
                (0..levels.count())
                    .map(|index| past(first, levels.locate(index), sizes))
                    .collect(),
            );
        }
        match self {
            Self::Listed(list) => list,
            _ => unreachable!("the products were just listed"),
        }
    }
}

/// The addresses that are so many `elements` past `first`.
#[inline]
pub(super) fn past(first: Addresses, elements: [u64; 3], sizes: ElementBytes) -> Addresses {
    std::array::from_fn(|it| first[it] + elements[it] * sizes[it])
}

fn list(first: Addresses, distances: [u64; 3], count: usize) -> List {
    let at = |index: u64| {
        let address =
            |operand: usize| first[operand].wrapping_add(index.wrapping_mul(distances[operand]));
        [address(0), address(1), address(2)]
    };
    (0..count as u64).map(at).collect()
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
