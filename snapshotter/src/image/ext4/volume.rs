//! Hands out a filesystem's blocks in order, and notes which of them each layer gets.

use std::fs::File;

use snapblk_cache::host::medium;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Block, Extent, nonzero_runs};
use snapblk_cache::{Code, Error, Result};

use super::geometry::{BLOCKS_PER_GROUP, Geometry};

/// The error for a filesystem that is too small. It is the writer's only usage error.
pub fn full() -> Error {
    Code::Usage.error("its files do not fit in the disk")
}

pub struct Volume {
    pub geometry: Geometry,
    /// No block before this one is handed out again, even if it has been freed.
    next_block: Block,
    /// The data file of the layer that is being written. Without one, the writes are only noted.
    file: Option<File>,
    written: Vec<Extent>,
    allocated: Vec<Extent>,
}

impl Volume {
    pub fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            next_block: Block(0),
            file: None,
            written: Vec::new(),
            allocated: Vec::new(),
        }
    }

    /// Sends later writes to `file`, which must read as zeroes.
    pub fn begin_layer(&mut self, file: File) {
        self.file = Some(file);
    }

    /// Returns the blocks that have been written since the last call, in no order.
    pub fn end_layer(&mut self) -> Vec<Extent> {
        self.file = None;
        std::mem::take(&mut self.written)
    }

    /// The block after the last that has been allocated.
    pub fn next_block(&self) -> Block {
        self.next_block
    }

    /// Whether this many more blocks can be allocated.
    pub fn has_room(&self, blocks: u32) -> bool {
        let mut room = 0;
        for number in self.next_block.0 / BLOCKS_PER_GROUP..self.geometry.groups {
            let data = self.geometry.group(number).data;
            room += data.starting_at(self.next_block.min(data.end)).blocks();
            if room >= blocks {
                return true;
            }
        }
        false
    }

    /// Allocates `blocks` blocks in a row, or as many as are left in the current group.
    pub fn allocate(&mut self, blocks: u32) -> Result<Extent> {
        if self.next_block.0 >= self.geometry.blocks {
            return Err(full());
        }
        let group = self.geometry.group(self.next_block.0 / BLOCKS_PER_GROUP);
        let free = group.data.starting_at(self.next_block);
        let allocated = Extent::new(free.start, blocks.min(free.blocks()));
        self.next_block = allocated.end;
        block::append(&mut self.allocated, allocated);
        Ok(allocated)
    }

    /// Returns the blocks that have been allocated since the last call.
    pub fn take_allocated(&mut self) -> Vec<Extent> {
        std::mem::take(&mut self.allocated)
    }

    /// Allocates one block, writes `bytes` to it, and returns it.
    pub fn add_block(&mut self, bytes: &[u8; BLOCK_BYTES]) -> Result<Block> {
        let block = self.allocate(1)?.start;
        self.write(block, bytes)?;
        Ok(block)
    }

    /// Writes whole blocks, none of which this layer has yet. Blocks of zeroes stay holes.
    pub fn write(&mut self, start: Block, bytes: &[u8]) -> Result<()> {
        for run in nonzero_runs(start, bytes) {
            if let Some(file) = &self.file {
                let offset = (run.start - start) as usize * BLOCK_BYTES;
                medium::write(file, &bytes[offset..][..run.bytes()], run.start.offset())?;
            }
            self.note_written(run);
        }
        Ok(())
    }

    /// Counts blocks as written that the layer has from an earlier import.
    pub fn note_written(&mut self, extent: Extent) {
        block::append(&mut self.written, extent);
    }
}
