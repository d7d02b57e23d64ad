//! All the inodes of a filesystem, and which blocks of its tables have changed.

use std::collections::BTreeSet;

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use zerocopy::IntoBytes;

use super::geometry::{Geometry, INODES_PER_BLOCK};
use super::inode::{FIRST_FREE_INODE, Inode};
use super::volume::{self, Volume};

const PER_BLOCK: usize = INODES_PER_BLOCK as usize;

pub struct InodeTable {
    /// Inode 1 comes first. A number is never given out twice, even if its inode has been freed.
    inodes: Vec<Inode>,
    /// Counted through the tables of all the groups.
    changed_blocks: BTreeSet<usize>,
}

impl InodeTable {
    pub fn new() -> Self {
        Self {
            inodes: vec![Inode::unused(); FIRST_FREE_INODE as usize - 1],
            changed_blocks: BTreeSet::new(),
        }
    }

    /// How many numbers have been given out.
    pub fn count(&self) -> u64 {
        self.inodes.len() as u64
    }

    /// Gives out the next number.
    pub fn allocate(&mut self, geometry: Geometry) -> Result<u32> {
        if self.count() >= geometry.inodes() {
            return Err(volume::full());
        }
        self.inodes.push(Inode::unused());
        Ok(self.inodes.len() as u32)
    }

    pub fn get(&self, number: u32) -> &Inode {
        &self.inodes[number as usize - 1]
    }

    pub fn set(&mut self, number: u32, inode: Inode) {
        let index = number as usize - 1;
        self.inodes[index] = inode;
        self.changed_blocks.insert(index / PER_BLOCK);
    }

    /// The inodes of a group, up to the last that has been given out.
    pub fn of_group(&self, group: u32, geometry: Geometry) -> &[Inode] {
        let mut groups = self.inodes.chunks(geometry.inodes_per_group as usize);
        groups.nth(group as usize).unwrap_or_default()
    }

    /// Writes the blocks that have changed since the last call.
    pub fn write_changes(&mut self, volume: &mut Volume) -> Result<()> {
        for index in std::mem::take(&mut self.changed_blocks) {
            let inodes = self.inodes.chunks(PER_BLOCK).nth(index).unwrap_or_default();
            let mut bytes = [0; BLOCK_BYTES];
            bytes[..size_of_val(inodes)].copy_from_slice(inodes.as_bytes());
            volume.write(place_of(index, volume.geometry), &bytes)?;
        }
        Ok(())
    }

    /// The blocks of the tables that are not all zeroes.
    pub fn used_blocks(&self, geometry: Geometry) -> impl Iterator<Item = Extent> {
        self.inodes
            .chunks(PER_BLOCK)
            .enumerate()
            .filter(|(_, inodes)| inodes.iter().any(Inode::is_used))
            .map(move |(index, _)| Extent::new(place_of(index, geometry), 1))
    }
}

fn place_of(table_block: usize, geometry: Geometry) -> Block {
    let blocks_per_group = geometry.inodes_per_group / INODES_PER_BLOCK;
    let table_block = table_block as u32;
    geometry.group(table_block / blocks_per_group).inode_table + table_block % blocks_per_group
}
