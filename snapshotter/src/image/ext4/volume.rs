//! Hands out a filesystem's blocks and inodes in order, and notes which blocks have been written.

use std::fs::File;

use snapblk_cache::host::medium;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Block, Extent, nonzero_runs};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::{Error, Result};

use super::geometry::{GROUP_BLOCKS, Geometry};
use super::inode::{INODE_BYTES, Inode};

pub struct Volume<'a> {
    pub geometry: Geometry,
    /// Every block before it is taken, and from it on only the groups' own tables are.
    pub next_block: Block,
    /// For each group that has any, how many inodes are taken, and how many of those by folders.
    pub inodes: Vec<(u32, u32)>,
    /// The part of the last such group's inode table that is taken.
    table: Vec<u8>,
    file: &'a File,
    written: Vec<Extent>,
    full: Error,
}

impl<'a> Volume<'a> {
    /// `file` reads as zeroes. `full` is the error for running out of blocks or inodes.
    pub fn new(file: &'a File, geometry: Geometry, full: Error) -> Self {
        let (inodes, table, written) = (vec![(0, 0)], Vec::new(), Vec::new());
        Self {
            geometry,
            next_block: Block(0),
            inodes,
            table,
            file,
            written,
            full,
        }
    }

    /// Takes `blocks` blocks in a row, or as many as are left in the group.
    pub fn allocate(&mut self, blocks: u32) -> Result<Extent> {
        if self.next_block.0 >= self.geometry.blocks {
            return Err(self.full.clone());
        }
        let free = self
            .geometry
            .group(self.next_block.0 / GROUP_BLOCKS)
            .data
            .from(self.next_block);
        let taken = Extent::new(free.start, blocks.min(free.blocks()));
        self.next_block = taken.end;
        Ok(taken)
    }

    pub fn add_block(&mut self, bytes: &[u8; BLOCK_BYTES]) -> Result<Block> {
        let block = self.allocate(1)?.start;
        self.write(block, bytes).map(|()| block)
    }

    /// Makes `inode` the one with the next number.
    pub fn add_inode(&mut self, inode: &Inode) -> Result<()> {
        if self.table.len() == self.geometry.group_inodes as usize * INODE_BYTES {
            if self.inodes.len() == self.geometry.groups as usize {
                return Err(self.full.clone());
            }
            self.write_table()?;
            self.inodes.push((0, 0));
        }
        let (taken, folders) = self.inodes.last_mut().expect("there is a first group");
        (*taken, *folders) = (*taken + 1, *folders + u32::from(inode.is_folder()));
        self.table.extend(inode.bytes());
        Ok(())
    }

    /// Writes whole blocks, none of which has been written before.
    pub fn write(&mut self, start: Block, bytes: &[u8]) -> Result<()> {
        for run in nonzero_runs(start, bytes) {
            let part = &bytes[(run.start - start) as usize * BLOCK_BYTES..][..run.bytes()];
            medium::write(self.file, part, run.start.offset())?;
            block::append(&mut self.written, run);
        }
        Ok(())
    }

    /// Returns the blocks that are not zero.
    pub fn close(mut self) -> Result<Extents> {
        self.write_table()?;
        self.written.sort_unstable_by_key(|run| run.start);
        let mut extents = Extents::default();
        self.written
            .iter()
            .for_each(|&run| extents.push(run, Content::Data));
        Ok(extents)
    }

    fn write_table(&mut self) -> Result<()> {
        let mut table = std::mem::take(&mut self.table);
        table.resize(table.len().next_multiple_of(BLOCK_BYTES), 0);
        self.write(
            self.geometry
                .group(self.inodes.len() as u32 - 1)
                .inode_table,
            &table,
        )
    }
}
