//! How a layer's data blocks are grouped into frames, the unit that is stored and fetched.
//!
//! The data blocks are *packed*: put in disk order, with the gaps between them left out. The packed
//! blocks are then cut into frames of equal length. With four blocks in a frame:
//!
//! ```text
//! on the disk   . A B C . . . D E . F .
//! packed        A B C D | E F
//!               frame 0 | frame 1
//! ```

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
    /// The layer's data extents, in order.
    packed: Vec<PackedExtent>,
    frame_blocks: u32,
}

/// A data extent, and its place among the packed blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PackedExtent {
    extent: Extent,
    /// The number of blocks in this extent and in all data extents before it.
    packed_end: u32,
}

impl Frames {
    /// Cuts a layer into frames of `frame_blocks` each. With `None`, chooses a length that suits
    /// the layer.
    pub fn new(extents: &Extents, frame_blocks: Option<u32>) -> Self {
        let mut packed = Vec::new();
        let mut data_blocks = 0;
        for extent in extents.of(Content::Data) {
            data_blocks += extent.blocks();
            packed.push(PackedExtent {
                extent,
                packed_end: data_blocks,
            });
        }

        let frame_blocks = frame_blocks.unwrap_or_else(|| choose_frame_blocks(data_blocks));
        Self {
            packed,
            frame_blocks: frame_blocks.clamp(1, MAX_FRAME_BLOCKS),
        }
    }

    /// The number of frames.
    pub fn count(&self) -> usize {
        self.data_blocks().div_ceil(self.frame_blocks) as usize
    }

    /// The number of blocks in a frame. The last frame may have fewer.
    pub fn frame_blocks(&self) -> u32 {
        self.frame_blocks
    }

    /// The length of a full frame, before compression.
    pub fn frame_bytes(&self) -> usize {
        self.frame_blocks as usize * BLOCK_BYTES
    }

    /// The length of one frame, before compression.
    pub fn bytes_of(&self, frame: usize) -> u64 {
        let all_bytes = Block(self.data_blocks()).offset();
        let frame_bytes = self.frame_bytes() as u64;
        frame_bytes.min(all_bytes.saturating_sub(frame as u64 * frame_bytes))
    }

    /// The blocks that a frame holds, in order. A frame past the last holds none.
    pub fn blocks_of(&self, frame: usize) -> Vec<Extent> {
        let frame = u32::try_from(frame).unwrap_or(u32::MAX);
        let frame_start = frame.saturating_mul(self.frame_blocks);
        let frame_end = frame_start
            .saturating_add(self.frame_blocks)
            .min(self.data_blocks());

        let mut extents = Vec::new();
        let mut position = frame_start;
        while position < frame_end {
            let found = self
                .packed
                .partition_point(|entry| entry.packed_end <= position);
            let entry = self.packed[found];
            let left_in_extent = entry.packed_end - position;
            let left_in_frame = frame_end - position;
            let start = Block(entry.extent.end.0 - left_in_extent);
            extents.push(Extent::new(start, left_in_extent.min(left_in_frame)));
            position = entry.packed_end;
        }
        extents
    }

    /// The frames that hold the data blocks within `extent`.
    pub fn holding(&self, extent: Extent) -> Range<usize> {
        let packed_start = self.data_blocks_before(extent.start);
        let packed_end = self.data_blocks_before(extent.end);
        if packed_start >= packed_end {
            return 0..0;
        }

        let first_frame = packed_start / self.frame_blocks;
        let end_frame = packed_end.div_ceil(self.frame_blocks);
        first_frame as usize..end_frame as usize
    }

    fn data_blocks_before(&self, block: Block) -> u32 {
        let found = self
            .packed
            .partition_point(|entry| entry.extent.end <= block);
        match self.packed.get(found) {
            Some(entry) => entry.packed_end - entry.extent.starting_at(block).blocks(),
            None => self.data_blocks(),
        }
    }

    fn data_blocks(&self) -> u32 {
        self.packed.last().map_or(0, |last| last.packed_end)
    }
}

/// The usual length of a frame, unless the layer would then have too many frames.
fn choose_frame_blocks(data_blocks: u32) -> u32 {
    let shortest_allowed = data_blocks.div_ceil(MAX_FRAMES).next_power_of_two();
    shortest_allowed.max(USUAL_FRAME_BLOCKS)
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
            let frames = Frames::new(&extents, Some(frame_blocks));
            let asked = Extent::new(Block(start), blocks);
            let meets = |held: &Extent| !held.starting_at(asked.start).until(asked.end).is_empty();
            let expected = (0..frames.count()).filter(|&frame| frames.blocks_of(frame).iter().any(meets));
            prop_assert_eq!(Vec::from_iter(frames.holding(asked)), Vec::from_iter(expected));
        }
    }
}
