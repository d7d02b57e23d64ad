//! Copying blocks that the CPU's caches do not hold.

#![allow(unsafe_code)]

use vm_memory::VolatileSlice;

/// Copies past the CPU's caches, which spares reading each line of `target` only to overwrite it.
/// Call [`settle`] before telling anyone that the copy is done.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn stream(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};

    let (from, to) =
        (source.ptr_guard().as_ptr().cast::<__m128i>(), target.ptr_guard_mut().as_ptr().cast::<__m128i>());
    if source.len() != target.len() || !source.len().is_multiple_of(64) || !to.is_aligned() {
        return portable_stream(source, target);
    }
    for line in (0..source.len() / 16).step_by(4) {
        for at in line..line + 4 {
            // SAFETY: both slices hold the 16 bytes at `at`, `to` is aligned, and x86-64 always has SSE2.
            unsafe { _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))) };
        }
    }
}

/// Orders earlier calls of [`stream`] before any later store.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn settle() {
    // SAFETY: x86-64 always has SSE.
    unsafe { std::arch::x86_64::_mm_sfence() };
}

/// Starts to load the first bytes of `soon`, and with them the address of its page. It never waits or faults.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn prefetch(soon: VolatileSlice<'_>) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    // SAFETY: x86-64 always has SSE, and the instruction takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(soon.ptr_guard().as_ptr().cast()) };
}

/// The portable twin leaves that to the copy.
#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch(_: VolatileSlice<'_>) {}

#[cfg(not(target_arch = "x86_64"))]
pub use self::portable_stream as stream;

/// The portable twin has nothing to wait for.
#[cfg(not(target_arch = "x86_64"))]
pub fn settle() {}

/// The twin of [`stream`] for any CPU.
#[inline]
pub fn portable_stream(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    source.copy_to_volatile_slice(target);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_twins_copy_the_same_at_any_alignment() {
        let mut source: Vec<u8> = (0..=250).cycle().take(4096).collect();
        for (copy, shift) in
            [stream, portable_stream].into_iter().flat_map(|copy| (0..16).map(move |shift| (copy, shift)))
        {
            let mut target = vec![0; 4096 + 16];
            copy(source.as_mut_slice().into(), (&mut target[shift..][..4096]).into());
            settle();
            assert_eq!(target[shift..][..4096], source);
            assert!(target[shift + 4096..].iter().all(|&byte| byte == 0));
        }
    }
}
