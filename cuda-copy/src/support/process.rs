//! Facts about the process: its pages, and who watches it.

use std::sync::LazyLock;

/// Whether compute-sanitizer has started the process. It sets this variable to find its way in.
pub(crate) fn is_sanitized() -> bool {
    static IS: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some());
    *IS
}

/// The bytes in a page of the host's memory.
pub(crate) fn page_size() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        #[cfg(target_os = "linux")]
        // SAFETY: the call has no terms.
        if let Ok(bytes) = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }) {
            return bytes;
        }
        4096
    });
    *BYTES
}
