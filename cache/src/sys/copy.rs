//! Copies blocks into a mapping without pulling the target into the CPU's caches.
//!
//! An ordinary store first reads the cache line that it is about to overwrite. A streaming
//! (non-temporal) store does not, which makes it faster on cold memory. But streaming stores are
//! not ordered like others: the thread must run a fence before anything touches that memory again.
//! [`StreamTarget`] enforces that rule, and is the only way to make such stores.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, compiler_fence};

use vm_memory::VolatileSlice;

use super::mapping::Mapping;
use super::prefetch::Upcoming;
use crate::model::block::BLOCK_BYTES;

const SECTOR_BYTES: usize = 512;
/// The number of sectors in a block.
pub const BLOCK_SECTORS: usize = BLOCK_BYTES / SECTOR_BYTES;

/// A run of blocks in a mapping, which is about to be overwritten.
///
/// It borrows the mapping exclusively. So nothing can touch the blocks between a store and the
/// fence, and no source of a copy can overlap them.
#[derive(Debug)]
pub struct StreamTarget<'a> {
    blocks: VolatileSlice<'a>,
}

impl<'a> StreamTarget<'a> {
    /// Takes `bytes` of `mapping` from `offset`. Returns `None` if they reach past its end.
    #[inline]
    pub fn new(mapping: &'a mut Mapping, offset: usize, bytes: usize) -> Option<Self> {
        let blocks = mapping.slice().subslice(offset, bytes).ok()?;
        Some(Self { blocks })
    }

    /// Lets `write` overwrite the blocks in order, and then runs one fence for all of them.
    ///
    /// The fence also runs if `write` stops early or panics. It belongs to this function and not to
    /// a guard in the caller's hands, because safe code can leak a guard.
    ///
    /// The mapping cannot be reached until then:
    ///
    /// ```compile_fail,E0502
    /// # use snapblk_cache::sys::{copy::StreamTarget, mapping::Mapping};
    /// fn copy_onto_itself(mapping: &mut Mapping) {
    ///     let target = StreamTarget::new(mapping, 0, 4096).unwrap();
    ///     target.stream(|blocks| blocks.copy_next(mapping.slice(), 0, |_, _| {}));
    /// }
    /// ```
    #[inline]
    pub fn stream<T>(self, write: impl FnOnce(&mut BlockStream<'_>) -> T) -> T {
        let _fence = FenceOnDrop;
        write(&mut BlockStream {
            remaining: self.blocks,
            following: Upcoming::NOTHING,
        })
    }
}

/// The blocks of a [`StreamTarget`] that are still to be written. It cannot leave its thread,
/// since a fence orders only the stores of the thread that runs it.
#[derive(Debug)]
pub struct BlockStream<'a> {
    remaining: VolatileSlice<'a>,
    following: Upcoming,
}

impl BlockStream<'_> {
    /// Has the next copy prefetch the data of the one after it. Streaming stores leave the CPU free
    /// to load, so that data arrives at no cost.
    #[inline]
    pub fn set_following(&mut self, following: Upcoming) {
        self.following = following;
    }

    /// Copies `source` to the next block. Before each sector is copied, `record_checksum` gets its
    /// number and its [`sector_checksum`].
    ///
    /// Going sector by sector lets the CPU work out the checksums while the copy waits for memory.
    /// In a pass of their own they would add a sixth to the time of a write.
    ///
    /// # Panics
    ///
    /// If `source` is not one block long, or if the target has no block left.
    #[inline]
    pub fn copy_next(
        &mut self,
        source: VolatileSlice<'_>,
        seed: u64,
        mut record_checksum: impl FnMut(usize, u64),
    ) {
        let following = self.following;
        let before_sector = move |sector, checksum| {
            record_checksum(sector, checksum);
            following.prefetch(sector * SECTOR_BYTES..(sector + 1) * SECTOR_BYTES);
        };

        let (target, rest) = self
            .remaining
            .split_at(BLOCK_BYTES)
            .expect("the target has a block left");
        self.remaining = rest;

        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: this CPU has AVX2, and the reason below holds here too.
            return unsafe { stream_block_avx2(source, target, seed, before_sector) };
        }
        copy_by_sector(source, target, seed, before_sector, |from, to| {
            // SAFETY: a stream exists only inside `StreamTarget::stream`, which has the mapping to
            // itself until it has fenced on this thread. The stream has moved past `target`, and
            // each sector is copied once, so it does not touch these bytes again either.
            unsafe { stream_bytes(from, to) }
        });
    }
}

/// Orders this thread's earlier streaming stores before all of its later stores.
struct FenceOnDrop;

impl Drop for FenceOnDrop {
    #[inline]
    fn drop(&mut self) {
        // Other CPUs copy with ordinary stores, which need no fence.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: x86-64 always has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Checksums each sector of a block, and then gives it to `copy`.
#[inline(always)]
fn copy_by_sector(
    source: VolatileSlice<'_>,
    target: VolatileSlice<'_>,
    seed: u64,
    mut record_checksum: impl FnMut(usize, u64),
    copy: impl Fn(VolatileSlice<'_>, VolatileSlice<'_>),
) {
    // This lets the compiler drop the checks in the loop.
    assert!(source.len() == BLOCK_BYTES && target.len() == BLOCK_BYTES);
    for sector in 0..BLOCK_SECTORS {
        let from = source
            .subslice(sector * SECTOR_BYTES, SECTOR_BYTES)
            .expect("the source is a block");
        let to = target
            .subslice(sector * SECTOR_BYTES, SECTOR_BYTES)
            .expect("the target is a block");
        record_checksum(sector, sector_checksum(from, seed));
        // The checksum must be recorded before the sector changes. A kill takes effect between two
        // instructions, so only their order in the program matters.
        compiler_fence(Ordering::SeqCst);
        copy(from, to);
    }
}

/// Checksums and streams one block, with both compiled for AVX2.
///
/// # Safety
///
/// As for [`stream_bytes`], and the CPU must have AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_block_avx2(
    source: VolatileSlice<'_>,
    target: VolatileSlice<'_>,
    seed: u64,
    record_checksum: impl FnMut(usize, u64),
) {
    copy_by_sector(source, target, seed, record_checksum, |from, to| {
        // SAFETY: the caller's promise about the block covers each of its sectors.
        unsafe { stream_bytes_avx2(from, to) }
    });
}

/// Copies with streaming stores, or with ordinary ones if the length or the alignment is unfit.
///
/// # Safety
///
/// The slices must not overlap. This thread must drop a [`FenceOnDrop`] before anything touches
/// `target` again.
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn stream_bytes(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};

    let from = source.ptr_guard().as_ptr().cast::<__m128i>();
    let to = target.ptr_guard_mut().as_ptr().cast::<__m128i>();
    if source.len() != target.len() || !source.len().is_multiple_of(64) || !to.is_aligned() {
        return copy_portably(source, target);
    }
    // Four vectors make one cache line.
    for line in (0..source.len() / 16).step_by(4) {
        for at in line..line + 4 {
            // SAFETY: both slices hold the 16 bytes at `at`, `to` is aligned, x86-64 always has
            // SSE2, and the caller fences.
            unsafe { _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))) };
        }
    }
}

/// Other CPUs copy with ordinary stores.
///
/// # Safety
///
/// This needs nothing of its caller. It is unsafe only to match its twin for x86-64.
#[cfg(not(target_arch = "x86_64"))]
#[inline]
unsafe fn stream_bytes(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    copy_portably(source, target);
}

/// The twin of [`stream_bytes`] for use between AVX instructions. Many CPUs stall at each change
/// from those to SSE.
///
/// # Safety
///
/// As for [`stream_bytes`], and the CPU must have AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn stream_bytes_avx2(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};

    let from = source.ptr_guard().as_ptr().cast::<__m256i>();
    let to = target.ptr_guard_mut().as_ptr().cast::<__m256i>();
    if source.len() != target.len() || !source.len().is_multiple_of(64) || !to.is_aligned() {
        return copy_portably(source, target);
    }
    for at in 0..source.len() / 32 {
        // SAFETY: both slices hold the 32 bytes at `at`, `to` is aligned, and the caller fences.
        unsafe { _mm256_stream_si256(to.add(at), _mm256_loadu_si256(from.add(at))) };
    }
}

/// The twin of [`stream_bytes`] for any CPU and any alignment.
#[inline]
fn copy_portably(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    source.copy_to_volatile_slice(target);
}

/// One key for each word of a sector. They are aligned so that no vector of them spans two cache
/// lines.
#[repr(align(64))]
struct ChecksumKeys {
    words: [u64; SECTOR_BYTES / 8],
}

/// Fixed pseudo-random numbers. They are part of the live file's format.
static CHECKSUM_KEYS: ChecksumKeys = {
    let mut words = [0; _];
    let mut key = 0u64;
    let mut at = 0;
    while at < words.len() {
        key = key
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        words[at] = key;
        at += 1;
    }
    ChecksumKeys { words }
};

/// A checksum that tells a sector from another, or from a mix of two, except for a chance of about
/// 2⁻³². It is no defence against a forger.
///
/// This is NH, the inner hash of UMAC. It takes a few vector instructions for every 32 bytes, and a
/// CRC is not that cheap on every CPU.
#[inline(always)]
pub fn sector_checksum(sector: VolatileSlice<'_>, seed: u64) -> u64 {
    assert_eq!(sector.len(), SECTOR_BYTES);
    let words = sector.ptr_guard().as_ptr().cast::<u64>();
    let mut sum = seed;
    for (at, key) in CHECKSUM_KEYS.words.iter().enumerate() {
        // SAFETY: the sector has a word for each key, and any bits are a valid number.
        let word = u64::from_le(unsafe { words.add(at).read_unaligned() });
        let keyed = word.wrapping_add(*key);
        sum = sum.wrapping_add((keyed & 0xffff_ffff) * (keyed >> 32));
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zeroed_mapping(bytes: usize) -> Mapping {
        let file = tempfile::tempfile().unwrap();
        file.set_len(bytes as u64).unwrap();
        Mapping::new(&file, 0, bytes, true).unwrap()
    }

    fn contents(mapping: &Mapping) -> Vec<u8> {
        let mut bytes = vec![0; mapping.slice().len()];
        mapping.slice().copy_to(&mut bytes);
        bytes
    }

    #[test]
    fn a_checksum_is_the_same_with_any_instructions_and_notices_any_bit_and_the_seed() {
        let mut block: Vec<u8> = (0..=250).cycle().take(BLOCK_BYTES).collect();
        let mut mapping = zeroed_mapping(BLOCK_BYTES);
        let target = StreamTarget::new(&mut mapping, 0, BLOCK_BYTES).unwrap();
        let mut noted = Vec::new();
        target.stream(|blocks| {
            blocks.copy_next(block.as_mut_slice().into(), 7, |_, sum| noted.push(sum));
        });
        assert_eq!(contents(&mapping), block);
        let sums = block
            .chunks_mut(SECTOR_BYTES)
            .map(|sector| sector_checksum(sector.into(), 7));
        assert_eq!(noted, Vec::from_iter(sums));

        let sector = &mut block[..SECTOR_BYTES];
        assert_ne!(sector_checksum(sector.into(), 8), noted[0]);
        for bit in 0..SECTOR_BYTES * 8 {
            sector[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(sector_checksum(sector.into(), 7), noted[0], "bit {bit}");
            sector[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn both_twins_copy_the_same_at_any_alignment() {
        let mut source: Vec<u8> = (0..=250).cycle().take(4096).collect();
        let twins: [unsafe fn(VolatileSlice<'_>, VolatileSlice<'_>); 2] =
            [stream_bytes, copy_portably];
        for copy in twins {
            for shift in 0..16 {
                let mut target = vec![0; 4096 + 16];
                let shifted = &mut target[shift..][..4096];
                let fence = FenceOnDrop;
                // SAFETY: the two are separate vectors, and the fence follows at once.
                unsafe { copy(source.as_mut_slice().into(), shifted.into()) };
                drop(fence);
                assert_eq!(target[shift..][..4096], source);
                assert!(target[shift + 4096..].iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn a_stream_writes_its_blocks_in_order_and_nothing_else() {
        let mut mapping = zeroed_mapping(4 * BLOCK_BYTES);
        assert!(StreamTarget::new(&mut mapping, BLOCK_BYTES, 4 * BLOCK_BYTES).is_none());
        let target = StreamTarget::new(&mut mapping, BLOCK_BYTES, 3 * BLOCK_BYTES).unwrap();
        target.stream(|blocks| {
            for fill in [1, 2] {
                blocks.copy_next([fill; BLOCK_BYTES].as_mut_slice().into(), 0, |_, _| {});
            }
        });
        let expected = [0, 1, 2, 0].map(|fill| [fill; BLOCK_BYTES]).concat();
        assert!(contents(&mapping) == expected);
    }

    #[test]
    #[should_panic(expected = "the target has a block left")]
    fn a_stream_never_writes_past_its_target() {
        let mut mapping = zeroed_mapping(2 * BLOCK_BYTES);
        let target = StreamTarget::new(&mut mapping, 0, BLOCK_BYTES).unwrap();
        target.stream(|blocks| {
            for _ in 0..2 {
                blocks.copy_next([1; BLOCK_BYTES].as_mut_slice().into(), 0, |_, _| {});
            }
        });
    }
}
