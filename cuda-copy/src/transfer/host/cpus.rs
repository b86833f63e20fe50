//! The CPUs that the process may use.
//!
//! Linux keeps an affinity mask for each thread, and a new thread inherits its maker's. A caller that
//! is pinned to one core must not decide for the workers, so they go by the main thread's mask.

use std::thread;

/// How many there are, within the control group's quota. At least 1.
pub(super) fn of_the_process() -> usize {
    let count = || thread::available_parallelism().map_or(1, usize::from);
    let asked = thread::Builder::new().spawn(move || {
        use_those_of_the_process();
        count()
    });
    asked
        .ok()
        .and_then(|thread| thread.join().ok())
        .unwrap_or_else(count)
}

/// Lets this thread run on all of them. If the system refuses, it keeps the ones it has.
#[cfg(target_os = "linux")]
pub(super) fn use_those_of_the_process() {
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: a set of zeros is valid, and each call gets its true size.
    unsafe {
        let mut set = std::mem::zeroed();
        if libc::sched_getaffinity(libc::getpid(), size, &mut set) == 0 {
            libc::sched_setaffinity(0, size, &set);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn use_those_of_the_process() {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_caller_does_not_narrow_the_count() {
        let all = thread::available_parallelism().unwrap().get();
        let pinned = thread::spawn(|| {
            // SAFETY: a set of zeros is valid, a CPU's number is within it, and the size is its own.
            unsafe {
                let mut set = std::mem::zeroed();
                libc::CPU_SET(libc::sched_getcpu().try_into().unwrap(), &mut set);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
            }
            (
                thread::available_parallelism().unwrap().get(),
                of_the_process(),
            )
        });
        assert_eq!(pinned.join().unwrap(), (1, all));
    }
}
