//! For data that is not in the cache: the wide copy, at twice the speed of `memcpy`, and prefetching.

/// The bytes in a line of the cache.
pub(super) const LINE: usize = 64;

/// Copies `src` to `dst`, which is as long, with stores that bypass the cache. `EVICT` also
/// moves what was read from the core's own cache to the shared one, where the CPU can.
#[inline]
pub(crate) fn copy<const EVICT: bool>(dst: &mut [u8], src: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if dst.len() >= x86::SMALLEST && std::is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX.
        return unsafe { x86::copy::<EVICT>(dst, src) };
    }
    dst.copy_from_slice(src);
}

/// Starts fetching as many bytes as `bytes` has, a page further on. The CPU's own prefetcher stops at the
/// end of each page.
#[inline]
pub(crate) fn fetch_ahead(bytes: &[u8]) {
    fetch_from(bytes, 4096);
}

/// Starts fetching `bytes` into the cache.
#[inline]
pub(crate) fn fetch(bytes: &[u8]) {
    fetch_from(bytes, 0);
}

#[inline]
fn fetch_from(bytes: &[u8], offset: usize) {
    (bytes.chunks(LINE)).for_each(|line| fetch_line(line.as_ptr().wrapping_add(offset)));
}

/// Starts fetching the line at any address.
#[inline(always)]
pub(super) fn fetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::LINE;

    /// Below this, the closing fence costs more than the stores save.
    pub(super) const SMALLEST: usize = 2048;
    const PAGE: usize = 4096;
    /// The hardware prefetcher follows one stream in each page, so four pages go at once.
    const GROUP: usize = 4 * PAGE;

    #[target_feature(enable = "avx")]
    pub(super) fn copy<const EVICT: bool>(dst: &mut [u8], src: &[u8]) {
        assert_eq!(dst.len(), src.len());
        let start = dst.as_ptr().align_offset(LINE).min(dst.len());
        let end = start + (dst.len() - start) / LINE * LINE;
        dst[..start].copy_from_slice(&src[..start]);
        dst[end..].copy_from_slice(&src[end..]);

        let (to, from) = (dst.as_mut_ptr(), src.as_ptr());
        let line = |at: usize| {
            // SAFETY: every `at` below is `start` plus whole lines, and at least a line before `end`,
            // so both slices hold the line and `dst`'s is aligned. The fence below follows the stores.
            unsafe {
                let halves = [
                    _mm256_loadu_si256(from.add(at).cast()),
                    _mm256_loadu_si256(from.add(at + 32).cast()),
                ];
                _mm256_stream_si256(to.add(at).cast(), halves[0]);
                _mm256_stream_si256(to.add(at + 32).cast(), halves[1]);
            }
            if EVICT {
                // SAFETY: this is a hint with no visible effect, and a no-op on CPUs that lack it.
                unsafe {
                    std::arch::asm!("cldemote [{}]", in(reg) from.wrapping_add(at), options(nostack, readonly, preserves_flags))
                };
            }
        };
        let mut at = start;
        while end - at >= GROUP {
            // What lies past the end may be another column, or another thread's share.
            let ahead = GROUP.min(end - at - GROUP);
            for offset in (at..at + PAGE).step_by(2 * LINE) {
                for page in [offset, offset + PAGE, offset + 2 * PAGE, offset + 3 * PAGE] {
                    _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(page + ahead).cast());
                    _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(page + ahead + LINE).cast());
                    line(page);
                    line(page + LINE);
                }
            }
            at += GROUP;
        }
        (at..end).step_by(LINE).for_each(line);
        // Non-temporal stores are ordered by nothing else: not by a lock, nor by a driver call.
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_exactly_its_bytes_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let src: Vec<u8> = std::iter::repeat_with(|| random.u8(1..))
            .take(70_000)
            .collect();
        for _ in 0..300 {
            let (to, from, len) = (
                random.usize(..130),
                random.usize(..130),
                random.usize(..69_000),
            );
            let (mut dst, mut expected) = (vec![0; src.len()], vec![0; src.len()]);
            let copy = if random.bool() {
                super::copy::<true>
            } else {
                super::copy::<false>
            };
            copy(&mut dst[to..][..len], &src[from..][..len]);
            expected[to..][..len].copy_from_slice(&src[from..][..len]);
            assert!(dst == expected, "{len} bytes from {from} to {to}");
        }
    }
}
