//! The index of a VHS: which blocks each frame holds, where it lies, and what it must hash to.

use std::ops::Range;

use snapblk_cache::layer::Digest;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::extents::{ENTRY_BYTES, Extents, ListKind};
use snapblk_cache::model::format;
use snapblk_cache::model::frames::{Frames, MAX_FRAME_BLOCKS, MAX_FRAMES};
use snapblk_cache::model::limits::{MAX_EXTENTS, check_disk_size};
use snapblk_cache::{Code, Error, Result};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{FOOTER_BYTES, Footer, FrameEntry, Header, IndexHeader, Skippable};

/// The length of the longest index.
pub const MAX_INDEX_BYTES: usize = index_bytes(MAX_EXTENTS * ENTRY_BYTES, MAX_FRAMES as usize);

const fn index_bytes(extent_bytes: usize, frames: usize) -> usize {
    size_of::<IndexHeader>() + extent_bytes + frames * size_of::<FrameEntry>() + FOOTER_BYTES
}

#[derive(Debug, PartialEq, Eq)]
pub struct Index {
    /// The size of the disk that the layer was taken from.
    pub size_bytes: u64,
    pub extents: Extents,
    /// How the data blocks are divided into frames.
    pub frames: Frames,
    stored: Vec<StoredFrame>,
}

#[derive(Debug, PartialEq, Eq)]
struct StoredFrame {
    /// Where the frame ends in the object.
    end: u64,
    /// The hash of its blocks.
    hash: blake3::Hash,
}

impl Index {
    /// An index whose frames are still to be added. Each is to have `frame_blocks` blocks, or else
    /// a number that suits the layer's size.
    pub(super) fn plan(size_bytes: u64, extents: Extents, frame_blocks: Option<u32>) -> Self {
        Self {
            size_bytes,
            frames: Frames::new(&extents, frame_blocks),
            extents,
            stored: Vec::new(),
        }
    }

    /// Records the next frame.
    pub(super) fn add_frame(&mut self, stored_bytes: usize, hash: blake3::Hash) {
        let end = self.offset() + stored_bytes as u64;
        self.stored.push(StoredFrame { end, hash });
    }

    /// The length of a frame in the object.
    pub fn stored_bytes(&self, frame: usize) -> u64 {
        self.stored[frame].end - self.start_of(frame)
    }

    /// Where some frames lie in the object.
    pub fn place_of(&self, frames: Range<usize>) -> Range<u64> {
        self.start_of(frames.start)..self.start_of(frames.end)
    }

    pub fn hash_of(&self, frame: usize) -> blake3::Hash {
        self.stored[frame].hash
    }

    /// The digest of the layer's data, which is the hash of its frames' hashes.
    pub fn digest(&self) -> Digest {
        let mut hasher = blake3::Hasher::new();
        for frame in &self.stored {
            hasher.update(frame.hash.as_bytes());
        }
        Digest {
            frame_blocks: self.frames.frame_blocks(),
            hash: hasher.finalize(),
        }
    }

    /// Where the index itself lies in the object, which is right after the last frame.
    pub fn offset(&self) -> u64 {
        self.start_of(self.stored.len())
    }

    /// Where the index lies in a VHS of this length, which `read_at` reads.
    pub fn locate(
        length: u64,
        read_at: impl FnOnce(&mut [u8], u64) -> Result<()>,
    ) -> Result<Range<u64>> {
        let not_a_vhs =
            || Code::Corrupt.error("it does not end as a VHS does; it may have been cut short");
        let footer_offset = length
            .checked_sub(FOOTER_BYTES as u64)
            .ok_or_else(not_a_vhs)?;
        let mut footer = [0; FOOTER_BYTES];
        read_at(&mut footer, footer_offset)?;

        let footer: Footer = zerocopy::transmute!(footer);
        let start = footer.index_offset.get();
        if start >= length || length - start > MAX_INDEX_BYTES as u64 {
            return Err(not_a_vhs());
        }
        Ok(start..length)
    }

    /// The greatest length that the whole object can have.
    pub(super) fn max_object_bytes(&self) -> u64 {
        let frames = self.frames.count();
        let frame_bytes = frames * self.max_stored_frame_bytes();
        let extent_bytes = self.extents.entry_count() * self.extents.kind().entry_bytes();
        let index_bytes = index_bytes(extent_bytes, frames);
        (size_of::<Header>() + frame_bytes + index_bytes) as u64
    }

    /// Returns the index as it is stored, and its hash.
    pub(super) fn encode(&self) -> Result<(Vec<u8>, blake3::Hash)> {
        // This fails if there are too many extents, and so the counts below are in range.
        let mut extent_entries = Vec::new();
        self.extents.encode_entries(&mut extent_entries)?;

        let header = IndexHeader {
            skippable: Skippable::new(index_bytes(extent_entries.len(), self.stored.len())),
            preamble: self.extents.kind().preamble(format::VHS_INDEX),
            size_bytes: U64::new(self.size_bytes),
            frame_blocks: U32::new(self.frames.frame_blocks()),
            extent_count: bounded(self.extents.entry_count() as u64),
        };
        let mut bytes = [header.as_bytes(), &extent_entries].concat();
        for frame in 0..self.stored.len() {
            let entry = FrameEntry {
                stored_bytes: bounded(self.stored_bytes(frame)),
                hash: self.hash_of(frame).into(),
            };
            bytes.extend(entry.as_bytes());
        }

        // The footer is written a field at a time, because its hash covers its offset.
        bytes.extend(U64::new(self.offset()).as_bytes());
        let hash = blake3::hash(&bytes);
        bytes.extend(hash.as_bytes());
        Ok((bytes, hash))
    }

    /// Reads the index that lies at `offset` of its object, trusting none of it. Also returns its
    /// hash.
    pub fn decode(bytes: &[u8], offset: u64) -> Result<(Self, blake3::Hash)> {
        let Some(parts) = Parts::split(bytes) else {
            return Err(damaged("is not where it should be"));
        };
        let hash = blake3::hash(&bytes[..bytes.len() - blake3::OUT_LEN]);
        if hash != parts.footer.index_hash {
            return Err(damaged("does not match its hash"));
        }
        let kind = ListKind::after_preamble(format::VHS_INDEX, &parts.header.preamble)?;

        let size_bytes = parts.header.size_bytes.get();
        let frame_blocks = parts.header.frame_blocks.get();
        let extent_bytes = parts.header.extent_count.get() as usize * kind.entry_bytes();
        if extent_bytes > parts.entries.len()
            || !(1..=MAX_FRAME_BLOCKS).contains(&frame_blocks)
            || check_disk_size(size_bytes).is_err()
        {
            return Err(damaged("has a size or a count that is out of range"));
        }

        let (extent_entries, frame_entries) = parts.entries.split_at(extent_bytes);
        let extents = Extents::decode_entries(kind, extent_entries)?;
        let mut index = Self::plan(size_bytes, extents, Some(frame_blocks));
        index.decode_frames(frame_entries)?;
        if index.offset() != offset {
            return Err(damaged("has frames that do not end where it starts"));
        }
        Ok((index, hash))
    }

    /// Adds the frames that a stored index lists, which must be the ones that its extents need.
    fn decode_frames(&mut self, entries: &[u8]) -> Result<()> {
        let mismatch = || damaged("has extents that fit neither its disk nor its frames");
        let entries = <[FrameEntry]>::ref_from_bytes(entries).map_err(|_| mismatch())?;
        if self.extents.end() > Block::at_or_after(self.size_bytes)
            || self.frames.count() > MAX_FRAMES as usize
            || self.frames.count() != entries.len()
        {
            return Err(mismatch());
        }

        let max_stored_bytes = self.max_stored_frame_bytes();
        for entry in entries {
            let stored_bytes = entry.stored_bytes.get() as usize;
            if stored_bytes == 0 || stored_bytes > max_stored_bytes {
                return Err(damaged("has a frame of an impossible length"));
            }
            self.add_frame(stored_bytes, entry.hash.into());
        }
        Ok(())
    }

    /// Where a frame starts in the object. `frame` may be one past the last.
    fn start_of(&self, frame: usize) -> u64 {
        if frame == 0 {
            size_of::<Header>() as u64
        } else {
            self.stored[frame - 1].end
        }
    }

    fn max_stored_frame_bytes(&self) -> usize {
        zstd::zstd_safe::compress_bound(self.frames.frame_bytes())
    }
}

/// A stored index, none of whose fields has been checked but the magic number.
struct Parts<'a> {
    header: &'a IndexHeader,
    /// The entries of the extents, and then those of the frames.
    entries: &'a [u8],
    footer: &'a Footer,
}

impl<'a> Parts<'a> {
    fn split(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = IndexHeader::ref_from_prefix(bytes).ok()?;
        let (entries, footer) = Footer::ref_from_suffix(rest).ok()?;
        if !header.skippable.has_our_magic() {
            return None;
        }
        Some(Self {
            header,
            entries,
            footer,
        })
    }
}

fn bounded(number: u64) -> U32 {
    U32::new(u32::try_from(number).expect("the limits keep counts and frames below 4 GiB"))
}

fn damaged(why: &str) -> Error {
    Code::Corrupt.error(format!("its index {why}"))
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
