//! Keeping a stream's waits apart from the work that other threads put on it.
//!
//! CUDA's manual lets threads share a stream. But driver 580 forgets some of the waits that it gets while
//! another thread launches a graph on that stream, or puts a host function or a prefetch on the legacy
//! one. Later work then runs too early. So a wait is made alone, in case other calls do the same on other
//! drivers. So are those three, in case another call makes a wait of its own.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, RwLock, Weak};

use cuda_sys::driver::{CU_STREAM_LEGACY, CUcontext, CUstream};

use crate::sync::lock;

/// A driver stream's lock. It is held across one call of NVIDIA's libraries, or a few waits.
pub(crate) struct StreamLock(Arc<RwLock<()>>);

impl StreamLock {
    /// The lock that all wrappers of this stream share, on every platform.
    pub(crate) fn of(context: CUcontext, stream: CUstream) -> Self {
        type Locks = HashMap<(usize, usize), Weak<RwLock<()>>>;
        static LOCKS: LazyLock<Mutex<Locks>> = LazyLock::new(Mutex::default);

        // Null is the legacy stream too.
        let key = (context.addr(), stream.addr().max(CU_STREAM_LEGACY.addr()));
        let mut locks = lock(&LOCKS);
        if locks.len() == locks.capacity() {
            locks.retain(|_, it| it.strong_count() > 0);
        }
        let known = locks.entry(key).or_default();
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        Self(shared)
    }

    #[inline]
    pub(crate) fn shared(&self) -> impl Sized {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn alone(&self) -> impl Sized {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// As [`call!`](crate::error::call), for a function that puts something on the stream of `$core`. With
/// `alone:` first, no other such call of ours on that stream overlaps it.
macro_rules! enqueue {
    (alone: $($rest:tt)*) => { enqueue!(@alone, $($rest)*) };
    (@$how:ident, $core:expr, $table:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let guard = $core.lock.$how();
        let status = $table.$function($($argument),*);
        // Making an error can take long, while the process exits.
        drop(guard);
        $crate::error::check(stringify!($function), status)
    }};
    ($($rest:tt)*) => { enqueue!(@shared, $($rest)*) };
}
pub(crate) use enqueue;
