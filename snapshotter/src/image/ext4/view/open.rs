//! An open filesystem, and its inodes.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use rangemap::RangeSet;
use snapblk_cache::Result;
use snapblk_cache::model::block::index;

use super::budget::Budget;
use super::locate::locate;
use super::replayed::{LoggedBlock, Replayed};
use crate::image::device::Device;
use crate::image::ext4::damage::damaged;
use crate::image::ext4::inode::{BASE_BYTES, FileType, Inode, ROOT_INODE};
use crate::image::ext4::reader::{GroupInfo, Reader};
use crate::image::ext4::xattr;

/// How many bytes of blocks are in memory at a time.
const BATCH_BYTES: u64 = 4 << 20;
const DESCRIPTOR_BATCH: usize = 4096;
/// A file's blocks have numbers of 32 bits.
const MAX_FILE_BLOCKS: u64 = 1 << 32;

pub struct View<'a> {
    pub(super) device: Replayed<'a>,
    pub(super) reader: Reader,
    pub(super) groups: Vec<GroupInfo>,
    /// The inodes whose blocks have been found, and those blocks.
    pub(super) mapped_inodes: HashSet<u32>,
    pub(super) claimed_blocks: RangeSet<u64>,
    place: Range<u64>,
    budget: Budget,
}

/// An inode that is in use.
#[derive(Clone)]
pub struct OpenInode {
    pub number: u32,
    pub file_type: FileType,
    pub fields: Inode,
    /// It is empty unless it has extended attributes.
    pub(super) xattr_space: Box<[u8]>,
}

impl OpenInode {
    pub fn is_folder(&self) -> bool {
        self.file_type == FileType::Folder
    }

    /// Returns `None` if the inode is not in use.
    fn decode(number: u32, bytes: &[u8]) -> Option<Self> {
        let (fields, space) = Inode::decode(bytes);
        if fields.links() == 0 {
            return None;
        }
        Some(Self {
            number,
            file_type: fields.file_type()?,
            fields,
            xattr_space: if xattr::is_in_use(space) {
                space.into()
            } else {
                Box::default()
            },
        })
    }
}

impl<'a> View<'a> {
    pub(super) fn without_journal(
        disk: &'a mut dyn Device,
        size_bytes: u64,
        limit_bytes: usize,
    ) -> Result<Self> {
        let place = locate(disk, size_bytes)?;
        let logged = BTreeMap::new();
        Self::load(Replayed { disk, logged }, place, Budget::new(limit_bytes))
    }

    /// The journal may have a newer superblock and newer descriptors, so they are read again.
    pub(super) fn reopen_with(mut self, logged: BTreeMap<u64, LoggedBlock>) -> Result<Self> {
        let block_bytes = self.reader.block_bytes;
        self.device.logged = logged;
        let view = Self::load(self.device, self.place, self.budget)?;
        if view.reader.block_bytes != block_bytes {
            return Err(damaged("its journal changes its size of block"));
        }
        Ok(view)
    }

    fn load(mut device: Replayed<'a>, place: Range<u64>, mut budget: Budget) -> Result<Self> {
        let reader = Reader::open(&mut device, &place)?;
        budget.spend(index(reader.groups()) * size_of::<GroupInfo>())?;
        let mut groups = Vec::new();
        for batch in Vec::from_iter(0..reader.groups()).chunks(DESCRIPTOR_BATCH) {
            groups.extend(reader.read_groups(&mut device, batch)?);
        }
        Ok(Self {
            device,
            reader,
            groups,
            mapped_inodes: HashSet::new(),
            claimed_blocks: RangeSet::new(),
            place,
            budget,
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.reader.blocks * self.reader.block_bytes
    }

    /// Counts memory that this filesystem makes us take, and fails once that is too much.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.budget.spend(bytes)
    }

    pub fn root(&mut self) -> Result<OpenInode> {
        let root = self.inode(ROOT_INODE)?;
        if !root.is_folder() {
            return Err(damaged("its root is no folder"));
        }
        Ok(root)
    }

    pub fn inode(&mut self, number: u32) -> Result<OpenInode> {
        Ok(self.inodes(&[number])?.swap_remove(0))
    }

    /// Reads inodes that must be in use.
    pub fn inodes(&mut self, numbers: &[u32]) -> Result<Vec<OpenInode>> {
        let kept_bytes = size_of::<OpenInode>() + index(self.reader.inode_bytes()) - BASE_BYTES;
        self.spend(numbers.len() * kept_bytes)?;

        let mut inodes = Vec::with_capacity(numbers.len());
        for inode in self.inodes_if_used(numbers)? {
            let inode = inode.ok_or_else(|| damaged("it refers to an inode that is not in use"))?;
            if inode.fields.size_bytes() > MAX_FILE_BLOCKS * self.reader.block_bytes {
                return Err(damaged("a file has an impossible size"));
            }
            inodes.push(inode);
        }
        Ok(inodes)
    }

    /// Gives `None` for an inode that is not in use, or that the filesystem is too small to have.
    pub(super) fn inodes_if_used(&mut self, numbers: &[u32]) -> Result<Vec<Option<OpenInode>>> {
        let mut by_block: BTreeMap<u64, Vec<(usize, usize)>> = BTreeMap::new();
        for (position, &number) in numbers.iter().enumerate() {
            if let Some((block, offset)) = self.place_of_inode(number) {
                by_block.entry(block).or_default().push((position, offset));
            }
        }

        let inode_bytes = index(self.reader.inode_bytes());
        let blocks = Vec::from_iter(by_block.keys().copied());
        let mut inodes = vec![None; numbers.len()];
        self.visit_blocks(&blocks, |_, at, bytes| {
            for &(position, offset) in &by_block[&blocks[at]] {
                inodes[position] =
                    OpenInode::decode(numbers[position], &bytes[offset..][..inode_bytes]);
            }
            Ok(())
        })?;
        Ok(inodes)
    }

    /// The block that has an inode, and the inode's offset in it.
    pub(super) fn place_of_inode(&self, number: u32) -> Option<(u64, usize)> {
        let ordinal = u64::from(number.checked_sub(1)?);
        let group = self
            .groups
            .get(index(ordinal / self.reader.inodes_per_group()))?;
        let offset = ordinal % self.reader.inodes_per_group() * self.reader.inode_bytes();
        let block = group.inode_table.start + offset / self.reader.block_bytes;
        Some((block, index(offset % self.reader.block_bytes)))
    }

    /// Fetches some blocks together, and calls `visit` with the position and the bytes of each.
    pub(super) fn visit_blocks(
        &mut self,
        blocks: &[u64],
        mut visit: impl FnMut(&mut Self, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let block_bytes = self.reader.block_bytes;
        let batch_blocks = index(BATCH_BYTES / block_bytes);
        let mut ranges = Vec::new();
        for &block in blocks {
            self.check_inside(&(block..block + 1))?;
            ranges.push(self.reader.bytes_of(&(block..block + 1)));
        }
        if ranges.len() > batch_blocks {
            self.device.prefetch(&ranges)?;
        }

        let mut position = 0;
        for batch in ranges.chunks(batch_blocks) {
            let offsets = Vec::from_iter(batch.iter().map(|range| range.start));
            for bytes in self.device.read_each(&offsets, index(block_bytes))? {
                visit(self, position, &bytes)?;
                position += 1;
            }
        }
        Ok(())
    }

    pub(super) fn check_inside(&self, blocks: &Range<u64>) -> Result<()> {
        if blocks.is_empty() || blocks.end > self.reader.blocks {
            return Err(damaged("a file has blocks outside it, or an empty extent"));
        }
        Ok(())
    }

    /// How many blocks it would have if it filled its partition.
    pub(super) fn device_blocks(&self) -> u64 {
        (self.place.end - self.place.start) / self.reader.block_bytes
    }
}
