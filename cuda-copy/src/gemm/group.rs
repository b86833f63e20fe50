//! Products of one shape, and where they are.

use std::collections::HashMap;

use cuda_copy_kernels::gemm::{Product, Shape};
use smallvec::SmallVec;

use crate::gemm::cublas::GemmShape;
use crate::{Element, Output};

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
    Listed(List),
}

#[inline]
pub(super) fn plain<I: Element, O: Output<I>>(shape: GemmShape<I, O>) -> Shape {
    Shape {
        mnk: shape.mnk(),
        strides: shape.strides(),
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

/// The same in elements, if a kernel can step that far. Each matrix is aligned to its elements.
pub(super) fn steps(pair: &[Addresses; 2], sizes: ElementBytes) -> Option<[u32; 3]> {
    let bytes = distances(pair);
    let step = |operand: usize| {
        let elements = bytes[operand] >> sizes[operand].trailing_zeros();
        (elements <= LONGEST_STEP).then_some(elements as u32)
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
            Self::Listed(list) => list.len(),
        }
    }

    /// For each operand, a number with the alignment of its least aligned matrix.
    pub(super) fn bits(&self, sizes: ElementBytes) -> Addresses {
        match self {
            Self::Even { first, steps, .. } => {
                std::array::from_fn(|it| first[it] | (u64::from(steps[it]) * sizes[it]))
            }
            Self::Listed(list) => {
                (list.iter()).fold([0; 3], |[a, b, c], [x, y, z]| [a | x, b | y, c | z])
            }
        }
    }

    /// Lists the products, if they are not listed already.
    pub(super) fn make_list(&mut self, sizes: ElementBytes) -> &mut List {
        if let Self::Even {
            first,
            steps,
            count,
        } = *self
        {
            let distances = std::array::from_fn(|i| u64::from(steps[i]) * sizes[i]);
            *self = Self::Listed(list(first, distances, count));
        }
        match self {
            Self::Listed(list) => list,
            Self::Even { .. } => unreachable!("the products were just listed"),
        }
    }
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
