//! Copying blocks that the CPU's caches do not hold.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, compiler_fence};

use vm_memory::VolatileSlice;

use crate::model::block::BLOCK_BYTES;

const SECTOR: usize = 512;
/// The sectors of a block.
pub const BLOCK_SECTORS: usize = BLOCK_BYTES / SECTOR;

/// One for each word of a sector. They are aligned so that no vector of them spans two cache lines.
#[repr(align(64))]
struct Keys([u64; SECTOR / 8]);

static CHECKSUM_KEYS: Keys = {
    let mut keys = [0; _];
    let mut key = 0u64;
    let mut at = 0;
    while at < keys.len() {
        key = key
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        keys[at] = key;
        at += 1;
    }
    Keys(keys)
};

/// Tells a sector from another, or from a mix of two, but for a chance of about 2⁻³². It is no defence against a forger.
///
/// This is NH, the inner hash of UMAC: a few vector instructions for 32 bytes, which a CRC is not on every CPU.
#[inline(always)]
pub fn sector_checksum(sector: VolatileSlice<'_>, seed: u64) -> u64 {
    assert_eq!(sector.len(), SECTOR);
    let words = sector.ptr_guard().as_ptr().cast::<u64>();
    let mut sum = seed;
    for (at, key) in CHECKSUM_KEYS.0.iter().enumerate() {
        // SAFETY: the sector has a word for each key, and any bits are a valid number.
        let word = u64::from_le(unsafe { words.add(at).read_unaligned() }).wrapping_add(*key);
        sum = sum.wrapping_add((word & 0xffff_ffff) * (word >> 32));
    }
    sum
}

/// Like [`stream`] for one block, but gives `note` the number and the checksum of each sector before it is copied.
///
/// Sector by sector, the sums are worked out while the copy waits for memory. In a pass of their own they would
/// add a sixth to a write.
#[inline]
pub fn stream_block(
    source: VolatileSlice<'_>,
    target: VolatileSlice<'_>,
    seed: u64,
    note: impl FnMut(usize, u64),
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has AVX2.
        return unsafe { stream_sectors_with_avx2(source, target, seed, note) };
    }
    stream_sectors(source, target, seed, note, stream);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream_sectors_with_avx2(
    source: VolatileSlice<'_>,
    target: VolatileSlice<'_>,
    seed: u64,
    note: impl FnMut(usize, u64),
) {
    stream_sectors(source, target, seed, note, |from, to| {
        stream_with_avx2(from, to)
    });
}

/// The twin of [`stream`] for use between AVX instructions. Many CPUs stall at each change from those to SSE.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn stream_with_avx2(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};

    let from = source.ptr_guard().as_ptr().cast::<__m256i>();
    let to = target.ptr_guard_mut().as_ptr().cast::<__m256i>();
    if source.len() != target.len() || !source.len().is_multiple_of(64) || !to.is_aligned() {
        return portable_stream(source, target);
    }
    for at in 0..source.len() / 32 {
        // SAFETY: both slices hold the 32 bytes at `at`, and `to` is aligned.
        unsafe { _mm256_stream_si256(to.add(at), _mm256_loadu_si256(from.add(at))) };
    }
}

#[inline(always)]
fn stream_sectors(
    source: VolatileSlice<'_>,
    target: VolatileSlice<'_>,
    seed: u64,
    mut note: impl FnMut(usize, u64),
    copy: impl Fn(VolatileSlice<'_>, VolatileSlice<'_>),
) {
    // This lets the compiler drop the checks in the loop.
    assert!(source.len() == BLOCK_BYTES && target.len() == BLOCK_BYTES);
    for sector in 0..BLOCK_SECTORS {
        let from = source
            .subslice(sector * SECTOR, SECTOR)
            .expect("the source is a block");
        let to = target
            .subslice(sector * SECTOR, SECTOR)
            .expect("the target is a block");
        note(sector, sector_checksum(from, seed));
        // A kill takes effect between two instructions, so only their order in the program matters.
        compiler_fence(Ordering::SeqCst);
        copy(from, to);
    }
}

/// Copies past the CPU's caches, which spares reading each line of `target` only to overwrite it.
/// Call [`settle`] before telling anyone that the copy is done.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn stream(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};

    let (from, to) = (
        source.ptr_guard().as_ptr().cast::<__m128i>(),
        target.ptr_guard_mut().as_ptr().cast::<__m128i>(),
    );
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
    fn a_checksum_is_the_same_with_any_instructions_and_notices_any_bit_and_the_seed() {
        let mut block: Vec<u8> = (0..=250).cycle().take(BLOCK_BYTES).collect();
        let mut room = vec![0; BLOCK_BYTES + 64];
        let aligned = room.as_ptr().align_offset(64);
        let target = &mut room[aligned..][..BLOCK_BYTES];
        let mut noted = Vec::new();
        stream_block(block.as_mut_slice().into(), target.into(), 7, |_, sum| {
            noted.push(sum)
        });
        settle();
        assert_eq!(target, block);
        let sums = block
            .chunks_mut(SECTOR)
            .map(|sector| sector_checksum(sector.into(), 7));
        assert_eq!(noted, Vec::from_iter(sums));

        let sector = &mut block[..SECTOR];
        assert_ne!(sector_checksum(sector.into(), 8), noted[0]);
        for bit in 0..SECTOR * 8 {
            sector[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(sector_checksum(sector.into(), 7), noted[0], "bit {bit}");
            sector[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn both_twins_copy_the_same_at_any_alignment() {
        let mut source: Vec<u8> = (0..=250).cycle().take(4096).collect();
        for (copy, shift) in [stream, portable_stream]
            .into_iter()
            .flat_map(|copy| (0..16).map(move |shift| (copy, shift)))
        {
            let mut target = vec![0; 4096 + 16];
            copy(
                source.as_mut_slice().into(),
                (&mut target[shift..][..4096]).into(),
            );
            settle();
            assert_eq!(target[shift..][..4096], source);
            assert!(target[shift + 4096..].iter().all(|&byte| byte == 0));
        }
    }
}
