//! Hints: the blocks that a boot or a resume read, in order, so that the next cold one can fetch them ahead of the guest.
//!
//! They name blocks of the disk, not frames, so they still hold after a merge and mostly hold for a later
//! snapshot. They only save time: a file that is missing, torn or wrong costs nothing else.

use std::fs::{self, File};
use std::io::Read;

use crate::host::root::Root;
use crate::model::block::{Block, Extent};
use crate::model::format::{self, PREAMBLE_BYTES, u32_at};
use crate::model::id::RecordId;
use crate::model::limits::MAX_BLOCKS;
pub use crate::model::part::Subject;

const ENTRY_BYTES: usize = 8;
/// The most extents in one list.
pub const MAX_EXTENTS: usize = 6144;
/// 1 GiB.
const MAX_HINTED_BLOCKS: u32 = 1 << 18;
/// The length of the longest list, as it is stored.
pub const MAX_BYTES: u64 = (PREAMBLE_BYTES + MAX_EXTENTS * ENTRY_BYTES + blake3::OUT_LEN) as u64;

/// Extents in the order in which they were first read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints(Vec<Extent>);

impl Hints {
    /// From pairs of a first block and a count, as far as the limits allow.
    pub fn new(reads: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut left = MAX_HINTED_BLOCKS;
        let extents = reads.into_iter().take(MAX_EXTENTS).map(|(start, blocks)| {
            let start = start.min(MAX_BLOCKS);
            let extent = Extent::new(Block(start), blocks.min(left).min(MAX_BLOCKS - start));
            left -= extent.blocks();
            extent
        });
        Self(extents.filter(|extent| !extent.is_empty()).collect())
    }

    /// The extents.
    pub fn extents(&self) -> &[Extent] {
        &self.0
    }

    /// Whether they should replace `known`. The margin makes a fleet settle on one list after a few boots.
    pub fn improve_on(&self, known: &Self) -> bool {
        let blocks = |hints: &Self| hints.0.iter().map(|extent| extent.blocks()).sum::<u32>();
        blocks(self) > blocks(known) + blocks(known) / 4
    }

    /// A preamble, each extent's first block and length, and the BLAKE3 of all that.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = format::HINTS.preamble().to_vec();
        bytes.extend(
            self.0
                .iter()
                .flat_map(|extent| [extent.start.0, extent.blocks()])
                .flat_map(u32::to_le_bytes),
        );
        bytes.extend(blake3::hash(&bytes).as_bytes());
        bytes
    }

    /// Reads what [`Self::encode`] wrote, trusting none of it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (hashed, _) = bytes
            .split_last_chunk()
            .filter(|(hashed, hash)| blake3::hash(hashed) == **hash)?;
        let entries = format::HINTS
            .after_preamble(hashed)
            .ok()?
            .chunks_exact(ENTRY_BYTES);
        Some(Self::new(
            entries.map(|entry| (u32_at(entry, 0), u32_at(entry, 4))),
        ))
    }

    /// The hints of a snapshot, or of a disk's last boot.
    pub fn load(root: &Root, of: impl Into<Subject>) -> Option<Self> {
        let mut bytes = Vec::new();
        File::open(root.hints_of(of))
            .ok()?
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        Self::decode(&bytes)
    }

    /// Keeps them, if there is room.
    pub fn save(&self, root: &Root, of: impl Into<Subject>) {
        // A new file, since another record may have a link to the old one.
        let path = root.hints_of(of);
        let _ = fs::remove_file(&path);
        let _ = fs::create_dir_all(root.hints()).and_then(|()| fs::write(path, self.encode()));
    }
}

/// Gives a part of a new record the hints of the first of `from` that has any for it.
pub fn inherit(root: &Root, heir: impl Into<Subject>, from: impl IntoIterator<Item = RecordId>) {
    let heir @ Subject(_, part) = heir.into();
    from.into_iter().find(|&from| {
        fs::hard_link(root.hints_of(Subject(from, part)), root.hints_of(heir)).is_ok()
    });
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
