//! A request's data: segments of someone else's memory, seen as one run of bytes.

use snapblk_cache::model::block::{BLOCK_BYTES, ZERO_BLOCK};
use vm_memory::{VolatileMemory, VolatileSlice};

/// A range of bytes within a list of segments.
///
/// The memory can change or fail at any moment, so touch it only inside `sigbus::guarded`.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    segments: &'a [VolatileSlice<'a>],
    /// How far into the first segment it starts.
    skip: usize,
    bytes: usize,
}

impl<'a> Buffer<'a> {
    /// All of `segments`.
    #[inline]
    pub fn new(segments: &'a [VolatileSlice<'a>]) -> Self {
        Self {
            segments,
            skip: 0,
            bytes: segments.iter().map(VolatileSlice::len).sum(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Cuts off and returns the first `bytes`, or all that there is.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Self {
        let front = Self {
            bytes: bytes.min(self.bytes),
            ..*self
        };

        self.bytes -= front.bytes;
        self.skip += front.bytes;
        while let [first, rest @ ..] = self.segments
            && self.skip >= first.len()
        {
            self.skip -= first.len();
            self.segments = rest;
        }
        front
    }

    /// Its contiguous parts, in order.
    #[inline]
    pub fn parts(self) -> impl Iterator<Item = VolatileSlice<'a>> {
        let mut skip = self.skip;
        let mut remaining = self.bytes;
        self.segments.iter().map_while(move |segment| {
            if remaining == 0 {
                return None;
            }
            let bytes = remaining.min(segment.len() - skip);
            let part = segment.subslice(skip, bytes).ok()?;
            skip = 0;
            remaining -= bytes;
            Some(part)
        })
    }

    /// Fills it from `source`, which is at least as long.
    #[inline]
    pub fn copy_from(self, source: VolatileSlice<'_>) {
        self.for_each_part_with(source, |part, source| source.copy_to_volatile_slice(part));
    }

    /// Copies it to `target`, which is at least as long.
    #[inline]
    pub fn copy_to(self, target: VolatileSlice<'_>) {
        self.for_each_part_with(target, |part, target| part.copy_to_volatile_slice(target));
    }

    /// Calls `copy` with each part, and with the bytes of `other` from the same offset on.
    #[inline]
    fn for_each_part_with(
        self,
        other: VolatileSlice<'_>,
        copy: impl Fn(VolatileSlice<'_>, VolatileSlice<'_>),
    ) {
        let mut offset = 0;
        for part in self.parts() {
            let Ok(rest) = other.offset(offset) else {
                return;
            };
            copy(part, rest);
            offset += part.len();
        }
    }

    /// Fills it with zeroes.
    pub fn zero(mut self) {
        while self.bytes > 0 {
            let block = self.take(BLOCK_BYTES);
            for part in block.parts() {
                part.copy_from(&ZERO_BLOCK);
            }
        }
    }

    /// Whether a buffer of one block holds only zeroes.
    #[inline]
    pub fn is_zero_block(self) -> bool {
        // For most data, the first word gives the answer.
        if let Some(segment) = self.segments.first()
            && let Ok(first_word) = segment.get_ref::<u64>(self.skip)
            && first_word.load() != 0
        {
            return false;
        }
        self.is_all_zero()
    }

    /// This is not inlined, so that its block stays out of the stack frame of every write.
    #[inline(never)]
    fn is_all_zero(self) -> bool {
        let mut block = [0; BLOCK_BYTES];
        self.copy_to(block.as_mut_slice().into());
        block == ZERO_BLOCK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cross_segments_without_losing_a_byte() {
        let mut bytes: Vec<u8> = (0..20).collect();
        let (a, rest) = bytes.split_at_mut(3);
        let (b, c) = rest.split_at_mut(10);
        let segments = [a.into(), b.into(), c.into()];
        for cut in 0..=20 {
            let (mut buffer, mut seen) = (Buffer::new(&segments), [0xff; 20]);
            let (front, back) = seen.split_at_mut(cut);
            buffer.take(cut).copy_to(front.into());
            buffer.copy_to(back.into());
            assert_eq!(seen.to_vec(), (0..20).collect::<Vec<u8>>(), "cut at {cut}");
        }
    }

    #[test]
    fn a_block_is_zero_only_if_its_last_byte_is_too() {
        let mut block = [0; BLOCK_BYTES];
        assert!(Buffer::new(&[block.as_mut_slice().into()]).is_zero_block());
        block[BLOCK_BYTES - 1] = 1;
        assert!(!Buffer::new(&[block.as_mut_slice().into()]).is_zero_block());
    }
}
