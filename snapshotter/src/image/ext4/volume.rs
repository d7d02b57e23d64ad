//! Hands out a filesystem's blocks and inodes in order, and notes which blocks have been written.

use std::fs::File;

use snapblk_cache::host::medium;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Block, Extent, nonzero_runs};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::{Error, Result};
use zerocopy::IntoBytes;

use super::geometry::{BLOCKS_PER_GROUP, Geometry, Group};
use super::inode::{INODE_BYTES, Inode};

/// How many of a group's inodes are in use, and how many of those are folders.
#[derive(Clone, Copy, Default)]
pub struct InodeUsage {
    pub inodes: u32,
    pub folders: u32,
}

pub struct Volume<'a> {
    file: &'a File,
    geometry: Geometry,
    /// Every block before this one is in use. From it on, only the groups' own tables are.
    next_block: Block,
    /// The group that the next inode goes in, unless its table is full.
    inode_group: u32,
    /// The inodes of that group so far, which have not been written yet.
    inode_table: Vec<u8>,
    /// By the number of the group.
    inode_usage: Vec<InodeUsage>,
    written: Vec<Extent>,
    error_when_full: Error,
}

impl<'a> Volume<'a> {
    /// `file` must read as zeroes.
    pub fn new(file: &'a File, geometry: Geometry, error_when_full: Error) -> Self {
        Self {
            file,
            geometry,
            next_block: Block(0),
            inode_group: 0,
            inode_table: Vec::new(),
            inode_usage: vec![InodeUsage::default(); geometry.groups as usize],
            written: Vec::new(),
            error_when_full,
        }
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    pub fn inode_usage(&self, group: u32) -> InodeUsage {
        self.inode_usage[group as usize]
    }

    pub fn free_blocks(&self, group: &Group) -> u32 {
        let first_free = self.next_block.min(group.data.end);
        group.data.starting_at(first_free).blocks()
    }

    /// Allocates `blocks` blocks in a row, or as many as are left in the current group.
    pub fn allocate(&mut self, blocks: u32) -> Result<Extent> {
        if self.next_block.0 >= self.geometry.blocks {
            return Err(self.error_when_full.clone());
        }
        let group = self.geometry.group(self.next_block.0 / BLOCKS_PER_GROUP);
        let free = group.data.starting_at(self.next_block);
        let allocated = Extent::new(free.start, blocks.min(free.blocks()));
        self.next_block = allocated.end;
        Ok(allocated)
    }

    /// Allocates one block, writes `bytes` to it, and returns it.
    pub fn add_block(&mut self, bytes: &[u8; BLOCK_BYTES]) -> Result<Block> {
        let block = self.allocate(1)?.start;
        self.write(block, bytes)?;
        Ok(block)
    }

    /// Gives `inode` the next number.
    pub fn add_inode(&mut self, inode: &Inode) -> Result<()> {
        let full_table_bytes = self.geometry.inodes_per_group as usize * INODE_BYTES;
        if self.inode_table.len() == full_table_bytes {
            if self.inode_group + 1 == self.geometry.groups {
                return Err(self.error_when_full.clone());
            }
            self.write_inode_table()?;
            self.inode_group += 1;
        }

        self.inode_table.extend_from_slice(inode.as_bytes());
        let usage = &mut self.inode_usage[self.inode_group as usize];
        usage.inodes += 1;
        if inode.is_folder() {
            usage.folders += 1;
        }
        Ok(())
    }

    /// Writes whole blocks, none of which has been written before. Blocks of zeroes stay holes.
    pub fn write(&mut self, start: Block, bytes: &[u8]) -> Result<()> {
        for run in nonzero_runs(start, bytes) {
            let offset = (run.start - start) as usize * BLOCK_BYTES;
            let part = &bytes[offset..][..run.bytes()];
            medium::write(self.file, part, run.start.offset())?;
            block::append(&mut self.written, run);
        }
        Ok(())
    }

    /// Writes the last inodes, and returns all the blocks that are not zero.
    pub fn finish(mut self) -> Result<Extents> {
        self.write_inode_table()?;

        self.written.sort_unstable_by_key(|run| run.start);
        let mut extents = Extents::default();
        for run in self.written {
            extents.push(run, Content::Data);
        }
        Ok(extents)
    }

    fn write_inode_table(&mut self) -> Result<()> {
        let mut table = std::mem::take(&mut self.inode_table);
        table.resize(table.len().next_multiple_of(BLOCK_BYTES), 0);
        let group = self.geometry.group(self.inode_group);
        self.write(group.inode_table, &table)
    }
}
