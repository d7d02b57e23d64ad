//! How a layer's data blocks are grouped into frames, the unit in which they are stored and fetched.

use std::ops::Range;

use crate::model::block::{BLOCK_BYTES, Block, Extent};
use crate::model::extents::{Content, Extents};

/// 256 KiB: small enough that a miss fetches little, large enough to compress well.
const USUAL_FRAME_BLOCKS: u32 = 64;
/// 8 MiB. Frames grow towards this only so that there are never more than [`MAX_FRAMES`].
pub const MAX_FRAME_BLOCKS: u32 = 2048;
/// The most frames in one layer.
pub const MAX_FRAMES: u32 = 1 << 20;

/// A layer's data blocks, packed in disk order and cut into equal frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frames {
    /// Each data extent, with the number of data blocks up to its end.
    packed: Vec<(Extent, u32)>,
    frame_blocks: u32,
}

impl Frames {
    /// Frames of `frame_blocks` each, or else of the size that suits the layer.
    pub fn new(extents: &Extents, frame_blocks: Option<u32>) -> Self {
        let packed = extents.of(Content::Data).scan(0, |blocks, extent| {
            *blocks += extent.blocks();
            Some((extent, *blocks))
        });
        let mut frames = Self {
            packed: packed.collect(),
            frame_blocks: 0,
        };
        let usual = frames
            .data_blocks()
            .div_ceil(MAX_FRAMES)
            .next_power_of_two()
            .max(USUAL_FRAME_BLOCKS);
        frames.frame_blocks = frame_blocks.unwrap_or(usual).clamp(1, MAX_FRAME_BLOCKS);
        frames
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.data_blocks().div_ceil(self.frame_blocks) as usize
    }

    /// The blocks in each but the last.
    pub fn frame_blocks(&self) -> u32 {
        self.frame_blocks
    }

    /// The length of a full frame's blocks.
    pub fn frame_bytes(&self) -> usize {
        self.frame_blocks as usize * BLOCK_BYTES
    }

    /// The blocks that a frame holds, in order.
    pub fn blocks_of(&self, frame: usize) -> Vec<Extent> {
        let mut at =
            u32::try_from(frame).map_or(u32::MAX, |frame| frame.saturating_mul(self.frame_blocks));
        let end = self.data_blocks().min(at.saturating_add(self.frame_blocks));
        let mut blocks = Vec::new();
        while at < end {
            let (extent, packed_end) =
                self.packed[self.packed.partition_point(|entry| entry.1 <= at)];
            let left = packed_end - at;
            blocks.push(Extent::new(Block(extent.end.0 - left), left.min(end - at)));
            at += left;
        }
        blocks
    }

    /// The frames that hold the data blocks within `extent`.
    pub fn holding(&self, extent: Extent) -> Range<usize> {
        match (
            self.blocks_before(extent.start),
            self.blocks_before(extent.end),
        ) {
            (first, end) if first < end => {
                (first / self.frame_blocks) as usize..end.div_ceil(self.frame_blocks) as usize
            }
            _ => 0..0,
        }
    }

    fn blocks_before(&self, block: Block) -> u32 {
        match self
            .packed
            .get(self.packed.partition_point(|entry| entry.0.end <= block))
        {
            Some((extent, packed_end)) => packed_end - extent.from(block).blocks(),
            None => self.data_blocks(),
        }
    }

    fn data_blocks(&self) -> u32 {
        self.packed.last().map_or(0, |last| last.1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_frames_that_hold_an_extent_are_those_with_a_block_in_it(
            pieces in prop::collection::vec((0..9u32, 1..20u32, any::<bool>()), 0..12),
            frame_blocks in 1..9u32,
            (start, blocks) in (0..200u32, 1..40u32),
        ) {
            let mut extents = Extents::default();
            for (gap, blocks, zero) in pieces {
                let content = if zero { Content::Zero } else { Content::Data };
                extents.push(Extent::new(extents.end() + gap, blocks), content);
            }
            let (frames, asked) = (Frames::new(&extents, Some(frame_blocks)), Extent::new(Block(start), blocks));
            let meets = |held: &Extent| !held.from(asked.start).until(asked.end).is_empty();
            let expected = (0..frames.count()).filter(|&frame| frames.blocks_of(frame).iter().any(meets));
            prop_assert_eq!(Vec::from_iter(frames.holding(asked)), Vec::from_iter(expected));
        }
    }
}
