//! References: blocks of a disk that lie at another place, in another layer of the same stack.
//!
//! A layer has either blocks or references. A reference leads straight to data, and never to another
//! reference, so there are no chains to follow and no cycles.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::model::block::{Block, Extent};
use crate::model::id::LayerId;
use crate::model::limits::{MAX_BLOCKS, MAX_REFERENCES};
use crate::{Code, Result};

/// The encoded length of one reference.
pub const REFERENCE_BYTES: usize = size_of::<Entry>();

/// Says that some blocks of a disk are the same as data that a *donor* layer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockReference {
    /// The blocks of the disk.
    pub extent: Extent,
    /// The layer that has their data.
    pub donor: LayerId,
    /// Where that data starts in the donor.
    pub donor_start: Block,
}

impl BlockReference {
    /// The blocks of the donor.
    pub fn in_donor(&self) -> Extent {
        Extent::new(self.donor_start, self.extent.blocks())
    }

    /// Whether `next` starts where this one ends, both on the disk and in the same donor.
    pub(super) fn is_continued_by(&self, next: &Self) -> bool {
        self.extent.end == next.extent.start
            && self.donor == next.donor
            && self.in_donor().end == next.donor_start
    }
}

/// One stored reference.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Entry {
    start: U32,
    blocks: U32,
    donor_start: U32,
    donor: [u8; 16],
}

pub(super) fn encode(references: &[BlockReference], out: &mut Vec<u8>) {
    for reference in references {
        let entry = Entry {
            start: U32::new(reference.extent.start.0),
            blocks: U32::new(reference.extent.blocks()),
            donor_start: U32::new(reference.donor_start.0),
            donor: reference.donor.to_bytes(),
        };
        out.extend_from_slice(entry.as_bytes());
    }
}

/// Reads what [`encode`] wrote, trusting none of it.
pub(super) fn decode(bytes: &[u8]) -> Result<Vec<BlockReference>> {
    let entries = match <[Entry]>::ref_from_bytes(bytes) {
        Ok(entries) if (1..=MAX_REFERENCES).contains(&entries.len()) => entries,
        _ => return Err(Code::Corrupt.error("its list of references has an impossible length")),
    };

    let mut references = Vec::with_capacity(entries.len());
    let mut previous_end = Block(0);
    for entry in entries {
        let start = Block(entry.start.get());
        let donor_start = Block(entry.donor_start.get());
        let blocks = entry.blocks.get();
        let room = MAX_BLOCKS.saturating_sub(start.max(donor_start).0);
        if start < previous_end || blocks == 0 || blocks > room {
            return Err(Code::Corrupt.error("its references are out of order or out of range"));
        }
        references.push(BlockReference {
            extent: Extent::new(start, blocks),
            donor: LayerId::from_bytes(entry.donor),
            donor_start,
        });
        previous_end = start + blocks;
    }
    Ok(references)
}
