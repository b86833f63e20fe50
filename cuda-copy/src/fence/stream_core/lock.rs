//! Keeping a stream's waits apart from the work that other threads put on it.
//!
//! CUDA's manual lets threads share a stream. But driver 580 forgets some of the waits that it gets while
//! another thread launches a graph on that stream, or puts a host function or a prefetch on the legacy
//! one. Later work then runs too early. So a wait is made alone, in case other calls do the same on other
//! drivers. So are those three, in case another call makes a wait of its own.
//!
//! That protects a stream of ours. An adopted one has users that take no lock of ours, and needs a relay.

use std::sync::{PoisonError, RwLock};

/// A stream's lock. It is held across one call of NVIDIA's libraries, or a few waits.
#[derive(Default)]
pub(crate) struct StreamLock(RwLock<()>);

impl StreamLock {
    #[inline]
    pub(crate) fn shared(&self) -> impl Sized {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn alone(&self) -> impl Sized {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// As [`call!`](crate::support::call), for a function that puts something on the stream of `$core`. With
/// `alone:` first, no other such call of ours on that stream overlaps it.
macro_rules! enqueue {
    (alone: $($rest:tt)*) => { enqueue!(@alone, $($rest)*) };
    (@$how:ident, $core:expr, $table:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let guard = $core.lock.$how();
        let status = $table.$function($($argument),*);
        // Making an error can take long, while the process exits.
        drop(guard);
        cuda_rt::error::check(stringify!($function), status)
    }};
    ($($rest:tt)*) => { enqueue!(@shared, $($rest)*) };
}
pub(crate) use enqueue;
