//! Starts to load memory into the CPU's cache before it is needed.

#![allow(unsafe_code)]

use std::ops::Range;

use vm_memory::VolatileSlice;

const CACHE_LINE_BYTES: usize = 64;

/// Memory that is about to be used. It can only be prefetched, which never faults, so this borrows nothing.
#[derive(Clone, Copy, Debug)]
pub struct Upcoming {
    start: *const u8,
    bytes: usize,
}

impl Upcoming {
    /// No memory at all.
    pub const NOTHING: Self = Self {
        start: std::ptr::null(),
        bytes: 0,
    };

    /// Starts to load its first bytes, and with them the address of their page.
    #[inline]
    pub fn prefetch_start(self) {
        self.prefetch(0..1);
    }

    /// Starts to load all of it.
    #[inline]
    pub fn prefetch_all(self) {
        self.prefetch(0..self.bytes);
    }

    /// Starts to load those bytes of the range that it has.
    #[inline]
    pub fn prefetch(self, range: Range<usize>) {
        for offset in (range.start..range.end.min(self.bytes)).step_by(CACHE_LINE_BYTES) {
            prefetch_line(self.start.wrapping_add(offset));
        }
    }
}

impl From<VolatileSlice<'_>> for Upcoming {
    #[inline]
    fn from(slice: VolatileSlice<'_>) -> Self {
        Self {
            start: slice.ptr_guard().as_ptr(),
            bytes: slice.len(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch_line(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    // SAFETY: x86-64 always has SSE, and the instruction takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
}

/// Does nothing on this CPU: the copy loads the bytes when it needs them.
#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: *const u8) {}
