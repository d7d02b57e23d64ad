//! Hints: the blocks that a boot or a resume read, in order, so that the next cold start can fetch
//! them ahead of the guest.
//!
//! Hints name blocks of the disk, not frames, so they still apply after a merge, and mostly apply
//! to a later snapshot. They only save time, so a file that is missing, torn or wrong does no harm.
//!
//! ```text
//!  0  preamble
//! 64  for each extent, its first block and its number of blocks
//!     the BLAKE3 of all that comes before
//! ```

use std::fs::{self, File};
use std::io::Read;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::host::root::Root;
use crate::model::block::{Block, Extent};
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::id::RecordId;
use crate::model::limits::MAX_BLOCKS;
pub use crate::model::part::RecordPart;

/// The most extents in one list.
pub const MAX_EXTENTS: usize = 6144;
/// The most blocks in one list, which make 1 GiB.
const MAX_HINTED_BLOCKS: u32 = 1 << 18;
/// The length of the longest list, as it is stored.
pub const MAX_BYTES: u64 =
    (PREAMBLE_BYTES + MAX_EXTENTS * size_of::<Entry>() + blake3::OUT_LEN) as u64;

/// One extent, as it is stored.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Entry {
    start: U32,
    blocks: U32,
}

/// Extents in the order in which they were first read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    extents: Vec<Extent>,
}

impl Hints {
    /// Makes a list from pairs of a first block and a count. Whatever exceeds a limit is cut off.
    pub fn new(reads: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut extents = Vec::new();
        let mut blocks_left = MAX_HINTED_BLOCKS;
        for (start, blocks) in reads.into_iter().take(MAX_EXTENTS) {
            let blocks_to_end = MAX_BLOCKS.saturating_sub(start);
            let blocks = blocks.min(blocks_to_end).min(blocks_left);
            if blocks > 0 {
                extents.push(Extent::new(Block(start), blocks));
                blocks_left -= blocks;
            }
        }
        Self { extents }
    }

    /// The extents.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Whether these hints should replace `known`. They must cover a quarter more, so that a fleet
    /// settles on one list after a few boots.
    pub fn improve_on(&self, known: &Self) -> bool {
        let known_blocks = known.blocks();
        self.blocks() > known_blocks + known_blocks / 4
    }

    fn blocks(&self) -> u32 {
        self.extents.iter().map(|extent| extent.blocks()).sum()
    }

    /// The list as it is stored, both in a root and in a store.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = format::HINTS.preamble().to_vec();
        for extent in &self.extents {
            let entry = Entry {
                start: U32::new(extent.start.0),
                blocks: U32::new(extent.blocks()),
            };
            bytes.extend_from_slice(entry.as_bytes());
        }
        let checksum = blake3::hash(&bytes);
        bytes.extend_from_slice(checksum.as_bytes());
        bytes
    }

    /// Reads what [`Self::encode`] wrote, trusting none of it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (checked, checksum) = bytes.split_last_chunk()?;
        if blake3::hash(checked) != *checksum {
            return None;
        }

        let body = format::HINTS.after_preamble(checked).ok()?;
        let (entries, _rest) = <[Entry]>::ref_from_prefix(body).ok()?;
        let reads = entries
            .iter()
            .map(|entry| (entry.start.get(), entry.blocks.get()));
        Some(Self::new(reads))
    }

    /// Reads the hints of a snapshot, or of a disk's last boot.
    pub fn load(root: &Root, record_part: impl Into<RecordPart>) -> Option<Self> {
        let file = File::open(root.hints_of(record_part)).ok()?;
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        Self::decode(&bytes)
    }

    /// Writes the hints to the root. Failures are ignored, since hints only save time.
    pub fn save(&self, root: &Root, record_part: impl Into<RecordPart>) {
        let path = root.hints_of(record_part);
        // The file must be a new one, since another record may have a hard link to the old one.
        let _ = fs::remove_file(&path);
        if fs::create_dir_all(root.hints()).is_ok() {
            let _ = fs::write(path, self.encode());
        }
    }
}

/// Gives a part of a new record the hints of the first of `sources` that has any for that part.
pub fn inherit(
    root: &Root,
    heir: impl Into<RecordPart>,
    sources: impl IntoIterator<Item = RecordId>,
) {
    let heir = heir.into();
    let RecordPart(_, part) = heir;
    for source in sources {
        let linked = fs::hard_link(root.hints_of(RecordPart(source, part)), root.hints_of(heir));
        if linked.is_ok() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_keep_their_order_and_stay_within_the_limits_whatever_they_are_made_of() {
        let hints = Hints::new([(9, 2), (u32::MAX, 5), (1, 0), (0, u32::MAX), (4, 4)]);
        assert_eq!(
            hints.extents(),
            [
                Extent::new(Block(9), 2),
                Extent::new(Block(0), MAX_HINTED_BLOCKS - 2)
            ]
        );
        let bytes = hints.encode();
        assert_eq!(Hints::decode(&bytes), Some(hints));
        assert!((0..bytes.len()).all(|cut| Hints::decode(&bytes[..cut]).is_none()));
    }
}
