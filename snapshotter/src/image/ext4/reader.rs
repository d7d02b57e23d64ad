//! Reads the superblock and the group descriptors of any ext2, ext3 or ext4 filesystem, trusting none of it.

use std::ops::Range;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros};

use super::damage::damaged;
use super::features::{
    HAS_JOURNAL, KNOWN_INCOMPAT, KNOWN_RO_COMPAT, META_BG, MMP, NEEDS_RECOVERY, SIXTY_FOUR_BIT,
    SPARSE_SUPER, SPARSE_SUPER2,
};
use super::geometry::{DESCRIPTOR_BYTES, has_superblock};
use super::groups::{Descriptor, FLAG_NO_BLOCK_BITMAP, FLAG_NO_INODE_BITMAP};
use super::inode::{BASE_BYTES, FIRST_FREE_INODE};
use super::superblock::{BOOT_SECTOR_BYTES, MAGIC, STATE_CLEAN, Superblock};
use crate::image::device::Device;

/// A block has from 1 KiB to 64 KiB.
const MAX_LOG_BLOCK_SIZE: u32 = 6;
/// `mke2fs` makes no smaller groups.
const MIN_BLOCKS_PER_GROUP: u64 = 256;
/// This many groups of 1 KiB blocks cover the largest disk.
const MAX_GROUPS: u64 = 1 << 20;

/// What a long `struct ext4_group_desc` has after the short one.
#[derive(FromBytes)]
#[repr(C)]
struct DescriptorHigh {
    block_bitmap: U32,
    inode_bitmap: U32,
    inode_table: U32,
    free_blocks_count: U16,
}

/// A filesystem on a device. Its own block numbers count from its start, in its own size of block.
pub struct Reader {
    superblock: Superblock,
    /// Where it starts on the device.
    pub offset: u64,
    pub block_bytes: u64,
    pub blocks: u64,
    descriptor_bytes: u64,
}

/// What a descriptor says of its group.
pub struct GroupInfo {
    pub blocks: Range<u64>,
    /// A group that the filesystem has never used has no bitmap yet.
    pub has_bitmap: bool,
    pub has_inode_bitmap: bool,
    pub free_blocks: u64,
    pub block_bitmap: Range<u64>,
    pub inode_bitmap: Range<u64>,
    pub inode_table: Range<u64>,
}

impl GroupInfo {
    /// Its bitmaps and its inode table, which may lie in another group.
    pub fn tables(&self) -> [Range<u64>; 3] {
        [&self.block_bitmap, &self.inode_bitmap, &self.inode_table].map(Range::clone)
    }
}

impl Reader {
    /// Whether an ext4 superblock lies at the start of these bytes.
    pub fn is_present(device: &mut dyn Device, place: &Range<u64>) -> Result<bool> {
        Ok(read_superblock(device, place)?.is_some())
    }

    /// Opens the filesystem that lies in `place`, if there is one. Fails unless it is whole without its journal, as
    /// it is when it is unmounted, mounted read-only, or frozen.
    pub fn open_clean(device: &mut dyn Device, place: &Range<u64>) -> Result<Option<Self>> {
        let Some(superblock) = read_superblock(device, place)? else {
            return Ok(None);
        };
        let incompat = superblock.feature_incompat.get();
        if incompat & NEEDS_RECOVERY != 0 || superblock.state.get() & STATE_CLEAN == 0 {
            return Err(Code::Busy.error("the filesystem is mounted, or was not unmounted cleanly; unmount it or freeze it first"));
        }
        if superblock.state.get() != STATE_CLEAN {
            return Err(damaged("it has recorded errors"));
        }
        Self::new(superblock, place, KNOWN_INCOMPAT).map(Some)
    }

    /// Opens the filesystem that lies in `place` in order to read its files, whether or not it is in use.
    pub fn open(device: &mut dyn Device, place: &Range<u64>) -> Result<Self> {
        let superblock = read_superblock(device, place)?;
        let superblock = superblock.ok_or_else(|| damaged("it has no superblock"))?;
        let reader = Self::new(superblock, place, KNOWN_INCOMPAT | NEEDS_RECOVERY | MMP)?;

        let is_possible = reader.inode_bytes().is_power_of_two()
            && (BASE_BYTES as u64..=reader.block_bytes).contains(&reader.inode_bytes())
            && (1..=8 * reader.block_bytes).contains(&reader.inodes_per_group())
            && reader.groups() * reader.inodes_per_group() <= u32::MAX.into()
            && reader.groups() * reader.inodes_per_group() * reader.inode_bytes()
                <= reader.blocks * reader.block_bytes;
        if !is_possible {
            return Err(damaged(
                "the size or the number of its inodes is impossible",
            ));
        }
        Ok(reader)
    }

    fn new(superblock: Superblock, place: &Range<u64>, known_incompat: u32) -> Result<Self> {
        let incompat = superblock.feature_incompat.get();
        let has_moved_backups =
            incompat & META_BG != 0 && superblock.feature_compat.get() & SPARSE_SUPER2 != 0;
        if incompat & !known_incompat != 0
            || superblock.feature_ro_compat.get() & !KNOWN_RO_COMPAT != 0
            || has_moved_backups
        {
            return Err(Code::Unsupported.error(
                "the filesystem has a feature that snapblk does not know, such as bigalloc",
            ));
        }
        if superblock.log_block_size.get() > MAX_LOG_BLOCK_SIZE {
            return Err(damaged("its size of block is impossible"));
        }
        let mut reader = Self {
            offset: place.start,
            block_bytes: 1024 << superblock.log_block_size.get(),
            blocks: superblock.blocks_count_lo.into(),
            descriptor_bytes: DESCRIPTOR_BYTES as u64,
            superblock,
        };
        if reader.has_incompat(SIXTY_FOUR_BIT) {
            reader.blocks |= u64::from(reader.superblock.blocks_count_hi) << 32;
            reader.descriptor_bytes = reader.superblock.desc_size.into();
        }

        let is_possible = reader.blocks <= (place.end - place.start) / reader.block_bytes
            && reader.first_block() == u64::from(reader.block_bytes == 1024)
            && reader.first_block() < reader.blocks
            && (MIN_BLOCKS_PER_GROUP..=8 * reader.block_bytes).contains(&reader.blocks_per_group())
            && reader.groups() <= MAX_GROUPS
            && reader.descriptor_bytes.is_power_of_two()
            && (DESCRIPTOR_BYTES as u64..=1024).contains(&reader.descriptor_bytes);
        if !is_possible {
            return Err(damaged("its sizes do not fit each other, or its partition"));
        }
        Ok(reader)
    }

    pub fn groups(&self) -> u64 {
        (self.blocks - self.first_block()).div_ceil(self.blocks_per_group())
    }

    pub fn inodes_per_group(&self) -> u64 {
        self.superblock.inodes_per_group.into()
    }

    pub fn inode_bytes(&self) -> u64 {
        if self.is_first_revision() {
            return BASE_BYTES as u64;
        }
        self.superblock.inode_size.into()
    }

    /// The first inode after the root that a name may lead to.
    pub fn first_free_inode(&self) -> u32 {
        if self.is_first_revision() {
            return FIRST_FREE_INODE;
        }
        self.superblock.first_ino.get()
    }

    pub fn internal_inodes(&self) -> Vec<u32> {
        self.superblock.internal_inodes()
    }

    /// The journal's inode, if a mount would replay it. It is zero for a journal on another device.
    pub fn journal_to_replay(&self) -> Option<u32> {
        let is_replayed = self.has_journal() && self.has_incompat(NEEDS_RECOVERY);
        is_replayed.then(|| self.superblock.journal_inum.get())
    }

    /// Whether its bitmaps and link counts agree with its files, once any journal has been replayed.
    pub fn is_consistent(&self) -> bool {
        let state = self.superblock.state.get();
        state == STATE_CLEAN || (state == 0 && self.has_journal())
    }

    /// The blocks of the descriptors, the superblock, and the superblock's copies, which a first mount rewrites.
    pub fn header_blocks(&self) -> Result<Vec<u64>> {
        let mut blocks = vec![self.first_block()];
        if self.superblock.feature_compat.get() & SPARSE_SUPER2 == 0 {
            let with_copy = (1..self.groups()).filter(|&group| has_superblock(group as u32));
            blocks.extend(with_copy.map(|group| self.blocks_of_group(group).start));
        }
        let per_block = index(self.block_bytes / self.descriptor_bytes);
        for group in (0..self.groups()).step_by(per_block) {
            blocks.push((self.descriptor_offset(group)? - self.offset) / self.block_bytes);
        }
        Ok(blocks)
    }

    /// Where some of its blocks lie on the device.
    pub fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        self.offset + blocks.start * self.block_bytes..self.offset + blocks.end * self.block_bytes
    }

    pub fn blocks_of_group(&self, group: u64) -> Range<u64> {
        let start = self.first_block() + group * self.blocks_per_group();
        start..self.blocks.min(start + self.blocks_per_group())
    }

    /// Reads the descriptors of these groups.
    pub fn read_groups(&self, device: &mut dyn Device, groups: &[u64]) -> Result<Vec<GroupInfo>> {
        let mut offsets = Vec::new();
        for &group in groups {
            offsets.push(self.descriptor_offset(group)?);
        }
        let descriptors = device.read_each(&offsets, index(self.descriptor_bytes))?;
        groups
            .iter()
            .zip(descriptors)
            .map(|(&group, bytes)| self.parse_descriptor(group, &bytes))
            .collect()
    }

    fn parse_descriptor(&self, group: u64, bytes: &[u8]) -> Result<GroupInfo> {
        let (low, rest) = Descriptor::read_from_prefix(bytes)
            .map_err(|_| damaged("a descriptor is too short"))?;
        let high = DescriptorHigh::read_from_prefix(rest)
            .map_or_else(|_| DescriptorHigh::new_zeroed(), |(high, _)| high);
        let table_bytes = self.inodes_per_group() * self.inode_bytes();

        let table = |low: U32, high: U32, blocks: u64| {
            let start = (u64::from(high) << 32) | u64::from(low);
            if start == 0 || start.saturating_add(blocks) > self.blocks {
                return Err(damaged("a group's tables lie outside it"));
            }
            Ok(start..start + blocks)
        };
        Ok(GroupInfo {
            blocks: self.blocks_of_group(group),
            has_bitmap: low.flags.get() & FLAG_NO_BLOCK_BITMAP == 0,
            has_inode_bitmap: low.flags.get() & FLAG_NO_INODE_BITMAP == 0,
            free_blocks: (u64::from(high.free_blocks_count) << 16)
                | u64::from(low.free_blocks_count),
            block_bitmap: table(low.block_bitmap, high.block_bitmap, 1)?,
            inode_bitmap: table(low.inode_bitmap, high.inode_bitmap, 1)?,
            inode_table: table(
                low.inode_table,
                high.inode_table,
                table_bytes.div_ceil(self.block_bytes),
            )?,
        })
    }

    fn descriptor_offset(&self, group: u64) -> Result<u64> {
        let per_block = self.block_bytes / self.descriptor_bytes;
        let table_block = group / per_block;
        let is_scattered =
            self.has_incompat(META_BG) && table_block >= self.superblock.first_meta_bg.into();

        let block = if is_scattered {
            // The block lies at the start of the first group that it describes, after any copy of the superblock.
            let first_group = table_block * per_block;
            let is_sparse = self.superblock.feature_ro_compat.get() & SPARSE_SUPER != 0;
            self.blocks_of_group(first_group).start
                + u64::from(!is_sparse || has_superblock(first_group as u32))
        } else {
            self.first_block() + 1 + table_block
        };
        if block >= self.blocks {
            return Err(damaged("its descriptors lie outside it"));
        }
        Ok(self.bytes_of(&(block..block + 1)).start + group % per_block * self.descriptor_bytes)
    }

    fn is_first_revision(&self) -> bool {
        self.superblock.rev_level.get() == 0
    }

    fn has_journal(&self) -> bool {
        self.superblock.feature_compat.get() & HAS_JOURNAL != 0
    }

    fn has_incompat(&self, feature: u32) -> bool {
        self.superblock.feature_incompat.get() & feature != 0
    }

    fn first_block(&self) -> u64 {
        self.superblock.first_data_block.into()
    }

    fn blocks_per_group(&self) -> u64 {
        self.superblock.blocks_per_group.into()
    }
}

fn read_superblock(device: &mut dyn Device, place: &Range<u64>) -> Result<Option<Superblock>> {
    let offset = place.start + BOOT_SECTOR_BYTES as u64;
    if offset + size_of::<Superblock>() as u64 > place.end {
        return Ok(None);
    }
    let bytes = device.read(offset, size_of::<Superblock>())?;
    Ok(Superblock::read_from_bytes(&bytes)
        .ok()
        .filter(|superblock| superblock.magic.get() == MAGIC))
}
