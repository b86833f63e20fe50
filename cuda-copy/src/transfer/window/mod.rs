//! Copies of a box with strides: pitched ones, and arrays.
//!
//! The driver's two-dimensional copy takes about a nanosecond for each row, and a call for each layer. It keeps the
//! boxes for which that is little. Of the others, only dense bytes cross the link:
//!
//! | The strides are | They are followed by |
//! |---|---|
//! | on the device | the strided kernel |
//! | in pageable memory | the workers, as they fill or drain staging |
//! | in pinned memory | a host function, through staging. An upload with narrow gaps sends those too, and needs none. A small box goes by the kernel |

#[cfg(feature = "ndarray")]
mod arrays;
mod between_buffers;
mod choice;
mod extent;
mod geometry;
mod kernel;
mod pageable;
mod pitched;

pub use self::extent::{Extent, Pitch};
pub(super) use self::geometry::{Axis, DST, SRC, Stack, Window};
