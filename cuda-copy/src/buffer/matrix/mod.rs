//! Matrices: views of a slice with rows, columns and strides.

mod batch;
mod layout;
mod mat_mut;
mod mat_ref;
mod strides;

pub(crate) use batch::Spacing;
pub use batch::{Matrices, MatricesMut};
pub(crate) use layout::{Layout, Lines};
pub use mat_mut::MatMut;
pub use mat_ref::MatRef;
