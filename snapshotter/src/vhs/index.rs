//! The index of a VHS: which blocks each frame holds, where it lies, and what it must hash to.

use std::ops::Range;

use snapblk_cache::layer::Digest;
use snapblk_cache::model::block::{Block, index};
use snapblk_cache::model::extents::{ENTRY_BYTES, Extents};
use snapblk_cache::model::format::{self, PREAMBLE_BYTES, u32_at, u64_at};
use snapblk_cache::model::frames::{Frames, MAX_FRAME_BLOCKS, MAX_FRAMES};
use snapblk_cache::model::limits::{MAX_EXTENTS, check_disk_size};
use snapblk_cache::{Code, Result};

use super::{HEADER_BYTES, SKIPPABLE_HEAD_BYTES, SKIPPABLE_MAGIC, skippable_head};

const FIELDS_BYTES: usize = 16;
const FRAME_ENTRY_BYTES: usize = 4 + blake3::OUT_LEN;

/// The index's own offset and its hash, which end the object.
pub const FOOTER_BYTES: usize = 8 + blake3::OUT_LEN;
/// The length of the longest index.
pub const MAX_INDEX_BYTES: usize = length(MAX_EXTENTS, MAX_FRAMES as usize);

const fn length(extents: usize, frames: usize) -> usize {
    SKIPPABLE_HEAD_BYTES
        + PREAMBLE_BYTES
        + FIELDS_BYTES
        + extents * ENTRY_BYTES
        + frames * FRAME_ENTRY_BYTES
        + FOOTER_BYTES
}

#[derive(Debug, PartialEq, Eq)]
pub struct Index {
    /// The size of the disk that the layer was taken from.
    pub size_bytes: u64,
    pub extents: Extents,
    pub frames: Frames,
    /// For each frame, where it ends in the object, and the hash of its blocks.
    stored: Vec<(u64, blake3::Hash)>,
}

impl Index {
    /// An index that has no frames yet. They have `frame_blocks` each, or else what suits the layer's size.
    pub(super) fn plan(size_bytes: u64, extents: Extents, frame_blocks: Option<u32>) -> Self {
        Self {
            size_bytes,
            frames: Frames::new(&extents, frame_blocks),
            extents,
            stored: Vec::new(),
        }
    }

    /// The length of a frame in the object.
    pub fn stored_bytes(&self, frame: usize) -> u64 {
        let place = self.place_of(frame..frame + 1);
        place.end - place.start
    }

    /// Where some frames lie in the object.
    pub fn place_of(&self, frames: Range<usize>) -> Range<u64> {
        let start_of = |frame: usize| {
            frame
                .checked_sub(1)
                .map_or(HEADER_BYTES as u64, |before| self.stored[before].0)
        };
        start_of(frames.start)..start_of(frames.end)
    }

    pub fn hash_of(&self, frame: usize) -> blake3::Hash {
        self.stored[frame].1
    }

    /// The digest of the layer's data.
    pub fn digest(&self) -> Digest {
        let mut hasher = blake3::Hasher::new();
        self.stored
            .iter()
            .for_each(|(_, hash)| _ = hasher.update(hash.as_bytes()));
        Digest {
            frame_blocks: self.frames.frame_blocks(),
            hash: hasher.finalize(),
        }
    }

    /// Where the index itself lies: after the last frame.
    pub fn offset(&self) -> u64 {
        self.place_of(0..self.stored.len()).end
    }

    pub(super) fn add_frame(&mut self, stored_bytes: usize, hash: blake3::Hash) {
        self.stored
            .push((self.offset() + stored_bytes as u64, hash));
    }

    /// The length of the object, at most.
    pub(super) fn object_bound(&self) -> u64 {
        let frames = self.frames.count();
        (HEADER_BYTES
            + frames * zstd::zstd_safe::compress_bound(self.frames.frame_bytes())
            + length(self.extents.all().len(), frames)) as u64
    }

    /// The index as it is stored, and its hash.
    pub(super) fn encode(&self) -> Result<(Vec<u8>, blake3::Hash)> {
        let count = self.extents.all().len();
        let mut bytes = skippable_head(
            length(count.min(MAX_EXTENTS), self.stored.len()) - SKIPPABLE_HEAD_BYTES,
        );
        bytes.extend(format::VHS_INDEX.preamble());
        bytes.extend(self.size_bytes.to_le_bytes());
        bytes.extend(self.frames.frame_blocks().to_le_bytes());
        bytes.extend(&count.to_le_bytes()[..4]);
        self.extents.encode_entries(&mut bytes)?;
        for frame in 0..self.stored.len() {
            bytes.extend(&self.stored_bytes(frame).to_le_bytes()[..4]);
            bytes.extend(self.hash_of(frame).as_bytes());
        }
        bytes.extend(self.offset().to_le_bytes());
        let hash = blake3::hash(&bytes);
        bytes.extend(hash.as_bytes());
        Ok((bytes, hash))
    }

    /// Where the index starts, according to the object's last [`FOOTER_BYTES`].
    pub fn offset_in(footer: &[u8; FOOTER_BYTES]) -> u64 {
        u64_at(footer, 0)
    }

    /// Reads the index that lies at `offset` of its object, trusting none of it. Also returns its hash.
    pub fn decode(bytes: &[u8], offset: u64) -> Result<(Self, blake3::Hash)> {
        let damaged = |why| Code::Corrupt.error(format!("its index {why}"));
        if bytes.len() < length(0, 0) || u32_at(bytes, 0) != SKIPPABLE_MAGIC {
            return Err(damaged("is not where it should be"));
        }
        let (hashed, expected) = bytes.split_at(bytes.len() - blake3::OUT_LEN);
        let hash = blake3::hash(hashed);
        if hash != *expected {
            return Err(damaged("does not match its hash"));
        }
        let fields = format::VHS_INDEX
            .after_preamble(&bytes[SKIPPABLE_HEAD_BYTES..bytes.len() - FOOTER_BYTES])?;
        let (size_bytes, frame_blocks, count) = (
            u64_at(fields, 0),
            u32_at(fields, 8),
            u32_at(fields, 12) as usize,
        );
        let lists = fields[FIELDS_BYTES..].split_at_checked(count * ENTRY_BYTES);
        let (Some((extents, frames)), 1..=MAX_FRAME_BLOCKS, Ok(())) =
            (lists, frame_blocks, check_disk_size(size_bytes))
        else {
            return Err(damaged("has a size or a count that is out of range"));
        };
        let mut decoded = Self::plan(
            size_bytes,
            Extents::decode_entries(extents)?,
            Some(frame_blocks),
        );
        let frame_count = decoded.frames.count();
        if decoded.extents.end() > Block::at_or_after(size_bytes)
            || frame_count > MAX_FRAMES as usize
            || frames.len() != frame_count * FRAME_ENTRY_BYTES
        {
            return Err(damaged(
                "has extents that fit neither its disk nor its frames",
            ));
        }
        let longest = zstd::zstd_safe::compress_bound(decoded.frames.frame_bytes());
        for entry in frames.chunks_exact(FRAME_ENTRY_BYTES) {
            let stored_bytes = index(u32_at(entry, 0).into());
            if stored_bytes == 0 || stored_bytes > longest {
                return Err(damaged("has a frame of an impossible length"));
            }
            decoded.add_frame(
                stored_bytes,
                blake3::Hash::from_bytes(std::array::from_fn(|at| entry[4 + at])),
            );
        }
        if decoded.offset() != offset {
            return Err(damaged("has frames that do not end where it starts"));
        }
        Ok((decoded, hash))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use snapblk_cache::model::block::Extent;
    use snapblk_cache::model::extents::Content;
    use snapblk_cache::model::limits::{MAX_BLOCKS, MAX_DISK_BYTES};

    use super::*;

    fn any_index() -> impl Strategy<Value = Index> {
        vec((0..5u32, 1..150u32, any::<bool>()), 0..12).prop_map(|pieces| {
            let mut extents = Extents::default();
            for (gap, blocks, zero) in pieces {
                extents.push(
                    Extent::new(extents.end() + gap, blocks),
                    if zero { Content::Zero } else { Content::Data },
                );
            }
            let mut index = Index::plan(1 << 30, extents, None);
            (0..index.frames.count())
                .for_each(|frame| index.add_frame(frame + 1, blake3::hash(&frame.to_le_bytes())));
            index
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_frames_hold_every_data_block_once_and_in_order(index in any_index()) {
            let framed = (0..index.frames.count()).flat_map(|frame| index.frames.blocks_of(frame));
            let blocks = |extent: Extent| extent.start.0..extent.end.0;
            prop_assert!(framed.flat_map(blocks).eq(index.extents.of(Content::Data).flat_map(blocks)));
            let (bytes, hash) = index.encode().unwrap();
            prop_assert_eq!(Index::decode(&bytes, index.offset()).unwrap(), (index, hash));
        }

        #[test]
        fn a_forged_index_with_a_good_hash_never_panics(index in any_index(), at in 0..999usize, byte in any::<u8>()) {
            let (mut bytes, _) = index.encode().unwrap();
            bytes.truncate(bytes.len() - blake3::OUT_LEN);
            let at = at % bytes.len();
            bytes[at] = byte;
            bytes.extend(blake3::hash(&bytes).as_bytes());
            if let Ok((forged, _)) = Index::decode(&bytes, index.offset()) {
                let inside = |extent: &Extent| extent.end <= Block::at_or_after(forged.size_bytes);
                prop_assert!((0..forged.frames.count()).all(|frame| forged.frames.blocks_of(frame).iter().all(inside)));
            }
        }
    }

    #[test]
    fn a_full_disk_of_the_largest_size_stays_within_what_a_reader_accepts() {
        let mut extents = Extents::default();
        extents.push(Extent::new(Block(0), MAX_BLOCKS), Content::Data);
        let index = Index::plan(MAX_DISK_BYTES, extents, None);
        assert_eq!(
            (index.frames.count(), index.frames.frame_blocks()),
            (MAX_FRAMES as usize, MAX_FRAME_BLOCKS)
        );
        assert_eq!(
            index.frames.blocks_of(MAX_FRAMES as usize - 1)[0].end,
            Block(MAX_BLOCKS)
        );
    }
}
