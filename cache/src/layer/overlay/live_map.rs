//! The writer's view of the live file: a mapping, so that a write needs no system call for it.

use std::io;
use std::sync::atomic::Ordering;

use vm_memory::{AtomicAccess, ByteValued, Bytes, VolatileMemory, VolatileSlice};

use super::live::{
    LiveFile, PAGES_AT, REDO_BLOCK_AT, REDO_CHECKSUMS_AT, REDO_EPOCH_AT, REDO_SLOT_AT,
    checksum_seed,
};
use crate::Result;
use crate::host::medium;
use crate::model::block::{BLOCK_BYTES, Block, Extent, index};
use crate::model::extents::Content;
use crate::model::extents::block_map::{BlockMap, PAGE_BYTES, Update};
use crate::sys::copy::{BLOCK_SECTORS, BlockStream};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::{Fault, guarded};

/// The one writer of a live file.
#[derive(Debug)]
pub struct LiveMap {
    mapping: Mapping,
    /// A private copy of the map. Lookups read this, because it cannot fault.
    blocks: BlockMap,
    /// Whether the redo slot gets checksums that match, so that it counts after a reboot.
    redo_outlives_boot: bool,
    /// Whether the redo slot is still marked as in use, because the store that clears the mark
    /// failed. That can happen on a full copy-on-write filesystem.
    has_stale_mark: bool,
}

impl LiveMap {
    /// Takes over from the file's last writer.
    pub fn attach(live: &LiveFile) -> Result<Self> {
        let blocks = live.load()?;
        let bytes = index(live.file.metadata()?.len());
        let mapping = Mapping::new(&live.file, 0, bytes, true)?;
        Ok(Self {
            mapping,
            blocks,
            redo_outlives_boot: true,
            has_stale_mark: false,
        })
    }

    /// Makes the redo slot count only while the file is trusted.
    pub fn limit_redo_to_this_boot(&mut self) {
        self.redo_outlives_boot = false;
    }

    #[inline]
    pub fn blocks(&self) -> &BlockMap {
        &self.blocks
    }

    /// Sets the blocks of `extent`, and calls `page_changed` for each word that it stores.
    #[inline]
    pub fn set(
        &mut self,
        live: &LiveFile,
        mut extent: Extent,
        content: Content,
        mut page_changed: impl FnMut(u32),
    ) -> io::Result<()> {
        while !extent.is_empty() {
            let update = self.blocks.first_update(extent, content);
            self.publish(live, update)?;
            self.blocks.apply(update);
            page_changed(update.page());
            extent.start = update.end;
        }
        Ok(())
    }

    /// Stores one word of the map in the file.
    #[inline]
    fn publish(&self, live: &LiveFile, update: Update) -> io::Result<()> {
        if !self.blocks.has_page(update.page()) {
            // Once written, the page is in memory and has its space, so stores to it do not fault.
            live.add_page(update.page(), &[0; PAGE_BYTES])?;
        }
        let offset = PAGES_AT + update.word as usize * size_of::<u64>();
        self.store(live, update.bits.to_le(), offset)
    }

    /// Stores one number in the file, atomically.
    #[inline]
    fn store<T: AtomicAccess + ByteValued>(
        &self,
        live: &LiveFile,
        value: T,
        offset: usize,
    ) -> io::Result<()> {
        #[cfg(test)]
        super::tests::take_room_for_a_store()?;

        match guarded(|| self.mapping.slice().store(value, offset, Ordering::Release)) {
            Ok(stored) => stored.map_err(io::Error::other),
            // A store through the mapping faults on a full disk. The system call then says why.
            Err(Fault) => medium::write(&live.file, value.as_slice(), offset as u64),
        }
    }

    /// Overwrites `block`, which is the next block of `target`, with what `fill` puts into the redo
    /// slot.
    ///
    /// `kill -9` can stop a copy in the middle of a sector. The slot holds the whole block before
    /// the copy starts, and the next writer finishes the job. After a fault, the block may be torn:
    /// write it again by system call.
    #[inline]
    pub fn store_block(
        &mut self,
        live: &LiveFile,
        block: Block,
        epoch: u64,
        target: &mut BlockStream<'_>,
        fill: impl FnOnce(VolatileSlice<'_>),
    ) -> io::Result<std::result::Result<(), Fault>> {
        // Under a stale mark, this block's data would pass for that of the marked block.
        self.clear_stale_mark(live)?;

        let mapped = self.mapping.slice();
        let slot = mapped
            .subslice(REDO_SLOT_AT, BLOCK_BYTES)
            .map_err(io::Error::other)?;
        if let Err(fault) = guarded(|| fill(slot)) {
            return Ok(Err(fault));
        }

        let checksums = mapped
            .get_array_ref::<u64>(REDO_CHECKSUMS_AT, BLOCK_SECTORS)
            .map_err(io::Error::other)?;
        let record_checksum = move |sector, sum: u64| checksums.store(sector, sum.to_le());
        let mut seed = checksum_seed(block, epoch);
        if !self.redo_outlives_boot {
            // A wrong seed makes every checksum fail, so no recovery after a reboot uses this slot.
            seed = !seed;
        }

        // The slot is marked as in use from just before the copy until just after it.
        self.store(live, epoch.to_le(), REDO_EPOCH_AT)?;
        self.store(live, (block.0 + 1).to_le(), REDO_BLOCK_AT)?;
        let copied = guarded(|| target.copy_next(slot, seed, record_checksum));
        self.clear_mark(live)?;
        Ok(copied)
    }

    /// Clears the mark that a failed [`Self::store_block`] has left, if any. While it stays, the
    /// next writer would copy the slot over whatever has been written to its block since.
    #[inline]
    pub fn clear_stale_mark(&mut self, live: &LiveFile) -> io::Result<()> {
        if self.has_stale_mark {
            self.clear_mark(live)?;
        }
        Ok(())
    }

    #[inline]
    fn clear_mark(&mut self, live: &LiveFile) -> io::Result<()> {
        let cleared = self.store(live, 0u32, REDO_BLOCK_AT);
        self.has_stale_mark = cleared.is_err();
        cleared
    }
}
