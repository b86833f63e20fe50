//! The kinds of memory.

use std::fmt;

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    /// On the GPU. The host reaches it only through copies.
    Device,
    /// Page-locked host memory. The host can view it, and every GPU reaches it at the host's address.
    Pinned,
    /// Memory that the driver migrates to whoever touches it. The host can view it only where the
    /// device has concurrent managed access.
    Managed,
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::Pinned => "pinned host",
            Self::Managed => "managed",
        })
    }
}
