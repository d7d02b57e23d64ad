//! Tells how large an ext4 filesystem is, from the start of its device alone.

use zerocopy::FromBytes;

use super::features::SIXTY_FOUR_BIT;
use super::superblock::{BOOT_SECTOR_BYTES, MAGIC, Superblock};

/// The size of a filesystem.
#[derive(Clone, Copy, Debug)]
pub struct Ext4Size {
    /// Its length.
    pub bytes: u64,
    /// The length of one of its blocks.
    pub block_bytes: u64,
}

impl Ext4Size {
    /// How much of the device [`Self::parse`] needs.
    pub const HEAD_BYTES: usize = BOOT_SECTOR_BYTES + size_of::<Superblock>();

    /// Returns `None` unless the device starts with an ext4 filesystem.
    pub fn parse(head: &[u8; Self::HEAD_BYTES]) -> Option<Self> {
        let superblock = Superblock::read_from_bytes(&head[BOOT_SECTOR_BYTES..]).ok()?;
        if superblock.magic.get() != MAGIC {
            return None;
        }
        let block_bytes = 1024u64.checked_shl(superblock.log_block_size.get())?;
        let mut blocks = u64::from(superblock.blocks_count_lo);
        if superblock.feature_incompat.get() & SIXTY_FOUR_BIT != 0 {
            blocks |= u64::from(superblock.blocks_count_hi) << 32;
        }
        let bytes = blocks.checked_mul(block_bytes)?;
        (bytes > 0).then_some(Self { bytes, block_bytes })
    }
}
