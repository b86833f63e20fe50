//! Where a table gets its function addresses, and how those functions find their state.

use std::{
    cell::Cell,
    ffi::{CStr, c_void},
    ptr::{self, NonNull},
};

use crate::Library;

/// A source of function addresses that stands in for NVIDIA's libraries.
///
/// Give one to [`Libraries::from_resolver`](crate::Libraries::from_resolver), whose safety section
/// says what it must uphold.
///
/// ```
/// use std::ffi::{CStr, c_int, c_void};
/// use std::{ptr::NonNull, sync::Arc};
///
/// use cuda_sys::{Libraries, Library, Resolver, current_instance, driver::CUresult};
///
/// /// A driver that knows only its version.
/// struct Version(c_int);
///
/// unsafe extern "C" fn get_version(out: *mut c_int) -> CUresult {
///     // SAFETY: the token is the resolver, and the caller gives room for an integer.
///     unsafe { *out = (*current_instance().cast::<Version>()).0 };
///     CUresult::CUDA_SUCCESS
/// }
///
/// impl Resolver for Version {
///     fn resolve(&self, _: Library, symbol: &CStr) -> Option<NonNull<c_void>> {
///         NonNull::new(get_version as *mut c_void).filter(|_| symbol == c"cuDriverGetVersion")
///     }
///
///     fn name(&self) -> Option<&'static str> {
///         Some("the mock")
///     }
///
///     fn instance(&self) -> *const c_void {
///         std::ptr::from_ref(self).cast()
///     }
/// }
///
/// let mut found = 0;
/// // SAFETY: the one function has its symbol's signature, and writes one integer.
/// unsafe { Libraries::from_resolver(Arc::new(Version(12_080))).driver()?.cuDriverGetVersion(&mut found) }?;
/// assert_eq!(found, 12_080);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Resolver: Send + Sync + 'static {
    /// Called when `library` is first asked for, and again on later requests until it succeeds.
    /// It must not ask for the same library itself.
    ///
    /// # Errors
    ///
    /// The reason why the library is unavailable, which becomes a [`LoadError`](crate::LoadError).
    fn open(&self, library: Library) -> Result<(), String> {
        let _ = library;
        Ok(())
    }

    /// The address of the function that `library` exports as `symbol`, if there is one. A table
    /// remembers the answer, whichever it is.
    fn resolve(&self, library: Library, symbol: &CStr) -> Option<NonNull<c_void>>;

    /// What the error for a missing function calls this source, such as "the simulator". With
    /// `None`, it speaks of the loaded library and advises installing another.
    fn name(&self) -> Option<&'static str> {
        None
    }

    /// A token for [`current_instance`] to return during each call of a resolved function, or null
    /// if they need none. It is read once for each library, after [`open`](Self::open).
    fn instance(&self) -> *const c_void {
        ptr::null()
    }
}

thread_local! {
    // With no destructor, this stays usable while the thread's other locals are dropped.
    static INSTANCE: Cell<*const c_void> = const { Cell::new(ptr::null()) };
}

/// The [`Resolver::instance`] token of the innermost call on this thread that has one, or null
/// outside any. C functions carry no state, so this is how a resolver's functions find theirs.
/// Never blocks.
#[inline]
pub fn current_instance() -> *const c_void {
    INSTANCE.get()
}

/// Makes a token current, and puts the previous one back on drop.
pub(crate) struct InstanceScope(*const c_void);

impl InstanceScope {
    #[inline]
    pub(crate) fn enter(instance: *const c_void) -> Self {
        Self(INSTANCE.replace(instance))
    }
}

impl Drop for InstanceScope {
    #[inline]
    fn drop(&mut self) {
        INSTANCE.set(self.0);
    }
}
