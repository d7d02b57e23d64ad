//! Makes the filesystem's journal, which starts out empty.

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, Block};
// Unlike the rest of ext4, the journal is big-endian.
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::identity::Identity;
use super::inode::{FileType, Inode};
use super::mapping::Mapping;
use super::volume::Volume;
use crate::image::node::Attributes;

pub const MAGIC: u32 = 0xc03b_3998;
pub const BLOCK_TYPE_SUPERBLOCK_V2: u32 = 4;

/// The journal takes one block in this many, within the two limits below.
const DISK_BLOCKS_PER_JOURNAL_BLOCK: u32 = 64;
/// This is 4 MiB, the least that the kernel accepts.
const MIN_BLOCKS: u32 = 1 << 10;
/// This is 128 MiB.
const MAX_BLOCKS: u32 = 1 << 15;

/// The start of `struct journal_superblock_s`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JournalSuperblock {
    pub magic: U32,
    pub blocktype: U32,
    header_sequence: U32,
    pub blocksize: U32,
    /// The length of the journal in blocks.
    pub maxlen: U32,
    /// The first block that is for the log.
    pub first: U32,
    /// The number of the first transaction.
    pub sequence: U32,
    /// Where the log starts. Zero says that there is nothing to replay.
    pub start: U32,
    errno: U32,
    feature_compat: U32,
    pub feature_incompat: U32,
    feature_ro_compat: U32,
    pub uuid: [u8; 16],
    nr_users: U32,
    _before_fast_commits: [u8; 16],
    /// How many blocks at the journal's end are for fast commits.
    pub num_fc_blks: U32,
}

/// Allocates the journal, and returns its inode. All but its first block stays a hole in the layer.
///
/// Where the journal would take more than half of the disk, the filesystem goes without one if its files
/// leave no room, as with `mkfs.ext4`.
pub fn create(volume: &mut Volume, identity: &Identity) -> Result<Option<Inode>> {
    let share = volume.geometry.blocks / DISK_BLOCKS_PER_JOURNAL_BLOCK;
    let end = Block(share.clamp(MIN_BLOCKS, MAX_BLOCKS));
    let is_optional = volume.geometry.blocks < 2 * MIN_BLOCKS;
    if is_optional && !volume.has_room(end.0) {
        return Ok(None);
    }

    let mut mapping = Mapping::default();
    mapping.write(Block(0), &first_block(end.0, identity), volume)?;
    let mut next = Block(1);
    while next < end {
        let on_disk = mapping.allocate(next, end - next, volume)?;
        next = next + on_disk.blocks();
    }

    let attributes = Attributes {
        mode: 0o600,
        ..Attributes::default()
    };
    let mut inode = Inode::new(FileType::Regular, &attributes, 1);
    mapping.attach(&mut inode, end.offset(), volume)?;
    Ok(Some(inode))
}

fn first_block(journal_blocks: u32, identity: &Identity) -> [u8; BLOCK_BYTES] {
    let superblock = JournalSuperblock {
        magic: U32::new(MAGIC),
        blocktype: U32::new(BLOCK_TYPE_SUPERBLOCK_V2),
        blocksize: U32::new(BLOCK_BYTES as u32),
        maxlen: U32::new(journal_blocks),
        first: U32::new(1),
        sequence: U32::new(1),
        uuid: identity.uuid,
        nr_users: U32::new(1),
        ..JournalSuperblock::new_zeroed()
    };

    let mut block = [0; BLOCK_BYTES];
    block[..size_of_val(&superblock)].copy_from_slice(superblock.as_bytes());
    block
}
