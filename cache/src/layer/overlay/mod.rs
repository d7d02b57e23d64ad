//! The writable top of a disk: a sparse data file, and a map of the blocks that it holds.
//!
//! The map exists twice. The live copy is set after a block's data is written and before the request
//! completes, and it outlives the process. The durable copy is written by flushes, and it outlives
//! the host.

mod durable;
pub mod live;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem};

use vm_memory::VolatileSlice;

use self::durable::{DurableFile, Pages};
use self::live::{LiveFile, LiveMap};
use crate::host::medium;
use crate::model::block::{self, Block, Extent};
use crate::model::error::is_out_of_space;
use crate::model::extents::Content;
use crate::model::extents::block_map::BlockMap;
use crate::sys::copy::BlockStream;
use crate::sys::sigbus::Fault;
use crate::{Code, Result};

/// Past this many zeroed extents between two flushes, further ones keep their space.
const MAX_PENDING_HOLES: usize = 1 << 16;

/// The open files of an overlay.
#[derive(Debug)]
pub struct OverlayFiles {
    data: File,
    live: LiveFile,
    durable: DurableFile,
}

impl OverlayFiles {
    /// From the data file, the live map and the durable map, in that order.
    pub fn new([data, live, durable]: [File; 3]) -> Self {
        Self {
            data,
            live: LiveFile(live),
            durable: DurableFile(durable),
        }
    }

    /// The descriptors, in the order of [`Self::new`].
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [
            self.data.as_fd(),
            self.live.0.as_fd(),
            self.durable.0.as_fd(),
        ]
    }

    /// Second descriptors of the same opens.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new([
            self.data.try_clone()?,
            self.live.0.try_clone()?,
            self.durable.0.try_clone()?,
        ]))
    }

    /// Makes empty files into a durable, empty overlay that ends at `end`.
    pub fn format(&self, end: Block) -> Result<()> {
        self.data.set_len(end.offset())?;
        self.durable.format(end)?;
        self.live.rebuild(end, &BlockMap::default(), &[])?;
        // The map's sync takes a commit of the filesystem's journal, and in this order that does for both.
        medium::sync(&self.durable.0)?;
        Ok(medium::sync(&self.data)?)
    }

    /// Rebuilds the live map from the durable one, unless the page cache has survived.
    /// The caller holds the disk's writer lock.
    pub fn recover(&self) -> Result<()> {
        let end = self.end()?;
        if !self.live.is_trusted()? {
            let (map, pages) = self.durable.load()?;
            self.finish_write_from_before_reboot(end)?;
            self.live.rebuild(end, &map, &pages)?;
        }
        Ok(())
    }

    /// Repairs the sector that a kill tore, if no writer came between that kill and the reboot.
    fn finish_write_from_before_reboot(&self, end: Block) -> io::Result<()> {
        let Some(write) = self.live.interrupted_write()? else {
            return Ok(());
        };
        if write.block >= end || write.epoch < self.durable.epoch()? {
            return Ok(());
        }
        for (offset, sector) in &write.intact_sectors {
            medium::write(&self.data, sector, *offset)?;
        }
        medium::sync(&self.data)?;
        // The rebuild is not synced, so another power cut can bring this slot back.
        self.durable.write_epoch(write.epoch.saturating_add(1))?;
        medium::sync(&self.durable.0)
    }

    /// Reads both maps, and fails if either is damaged or a sync has failed.
    pub fn check(&self) -> Result<()> {
        self.end()?;
        self.durable.load()?;
        if self.live.is_trusted()? {
            self.live.load()?;
            self.live
                .check_no_sync_failed()
                .map_err(|error| Code::Corrupt.error(error.to_string()))?;
        }
        Ok(())
    }

    fn end(&self) -> Result<Block> {
        let end = self.durable.end()?;
        if self.data.metadata()?.len() < end.offset() {
            return Err(Code::Corrupt.error("its data file is truncated"));
        }
        Ok(end)
    }

    /// Repeats a sync that a dead writer was in the middle of.
    ///
    /// The writer may have been told of a failure and died before it could latch it. Descriptors that
    /// were opened earlier, and apart from the writer's, are told again.
    pub fn witness_interrupted_sync(&self) -> io::Result<()> {
        // A read that fails says nothing of the data, and a sync too many does no harm.
        if self.live.was_syncing().unwrap_or(true) {
            self.live.sync_latching(&self.data)?;
            self.live.sync_latching(&self.durable.0)?;
        }
        Ok(())
    }

    /// Whether it holds no block.
    pub fn is_unwritten(&self) -> Result<bool> {
        Ok(self.blocks()?.extents().all().is_empty())
    }

    /// Fails if a failed sync has been latched.
    pub fn check_no_sync_failed(&self) -> io::Result<()> {
        self.live.check_no_sync_failed()
    }

    /// The blocks that a recovery would find, read without recovering.
    pub fn held_extents(&self) -> Result<crate::model::extents::Extents> {
        let (map, _) = if self.live.is_trusted()? {
            self.live.load()?
        } else {
            self.durable.load()?
        };
        Ok(map.extents())
    }

    /// The live map as it is now.
    pub fn blocks(&self) -> Result<BlockMap> {
        self.live.load().map(|(map, _)| map)
    }
}

/// The one writer of an overlay.
#[derive(Debug)]
pub struct Overlay {
    files: Arc<OverlayFiles>,
    map: LiveMap,
    /// Map pages that may differ from their durable copies.
    changed: BTreeSet<u32>,
    /// Whether anything was written since the last capture.
    dirty: bool,
    /// The epoch that mapped writes belong to now.
    epoch: u64,
    /// Whether the next flush must end that epoch, since the device may hold the redo slot of an earlier write.
    must_end_epoch: bool,
    /// Blocks that held data and were zeroed since the last capture.
    holes: Vec<Extent>,
    /// Whether a sync has failed, even if latching that in the live file failed too.
    failed: bool,
}

impl Overlay {
    /// Takes over from the last writer of recovered files.
    pub fn attach(files: OverlayFiles) -> Result<Self> {
        files.live.finish_redo(&files.data)?;
        // The kernel's readahead would gather blocks and holes into large folios, and a mapped store
        // allocates its whole folio.
        rustix::fs::fadvise(&files.data, 0, None, rustix::fs::Advice::Random)?;
        let (map, pages) = LiveMap::attach(&files.live)?;
        // Nothing says what the last writer had flushed, so every page counts as changed.
        let (dirty, changed) = (!pages.is_empty(), pages.into_iter().collect());
        let failed = files.live.has_sync_failed()?;
        let epoch = files.durable.epoch()?.max(files.live.last_epoch()?);
        let files = Arc::new(files);
        Ok(Self {
            files,
            map,
            changed,
            dirty,
            epoch,
            must_end_epoch: dirty,
            holes: Vec::new(),
            failed,
        })
    }

    /// Has no mapped write of ours finished after a reboot. This is for an overlay that is also flushed by a
    /// release which ends no epochs, and so would leave a stale redo slot valid.
    pub fn limit_redo_to_this_boot(&mut self) {
        self.map.limit_redo_to_this_boot();
    }

    /// Whether a sync has failed. The kernel may then have dropped any block that was not yet flushed.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Notes a failed sync that another process has seen.
    pub fn fail(&mut self) {
        self.failed = true;
    }

    /// The data file. After writing to it, call [`Self::set`] or [`Self::overwrote`].
    pub fn data(&self) -> &File {
        &self.files.data
    }

    /// What the overlay holds.
    #[inline]
    pub fn blocks(&self) -> &BlockMap {
        self.map.blocks()
    }

    /// Whether a flush has anything to do.
    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    /// Notes a write to blocks that already held data.
    #[inline]
    pub fn overwrote(&mut self) {
        self.dirty = true;
    }

    /// Sets blocks to zero, or to the data that was just written for them.
    #[inline]
    pub fn set(&mut self, extent: Extent, content: Content) -> io::Result<()> {
        self.dirty = true;
        if content == Content::Zero {
            for (run, held) in self.map.blocks().runs(extent) {
                if held == Some(Content::Data) && self.holes.len() < MAX_PENDING_HOLES {
                    block::append(&mut self.holes, run);
                }
            }
        }
        self.map.set(&self.files.live, extent, content, |page| {
            _ = self.changed.insert(page)
        })
    }

    /// Overwrites a data block through its mapping: see [`LiveMap::store_block`].
    #[inline]
    pub fn store_block(
        &mut self,
        block: Block,
        target: &mut BlockStream<'_>,
        fill: impl FnOnce(VolatileSlice<'_>),
    ) -> io::Result<std::result::Result<(), Fault>> {
        self.dirty = true;
        self.must_end_epoch = true;
        self.map
            .store_block(&self.files.live, block, self.epoch, target, fill)
    }

    /// Starts a flush. Captures are committed one at a time, and each is handed back to
    /// [`Self::settle`] before the next is taken: an older one must never overwrite a newer one.
    pub fn capture(&mut self) -> Capture {
        let changed: Vec<u32> = mem::take(&mut self.changed).into_iter().collect();
        let holes = mem::take(&mut self.holes);
        let mut new_epoch = None;
        if mem::take(&mut self.must_end_epoch) {
            self.epoch = self.epoch.saturating_add(1);
            new_epoch = Some(self.epoch);
        }
        Capture {
            new_epoch,
            files: Arc::clone(&self.files),
            pages: Pages::capture(self.blocks(), &changed),
            changed,
            failed: self.failed,
            dirty: mem::take(&mut self.dirty),
            holes: self.still_zero(&holes).collect(),
        }
    }

    /// Ends a flush. Only writing the map can fail, for want of space, in a way that is worth another try.
    pub fn settle(&mut self, capture: Capture, result: &io::Result<()>) {
        self.failed |= result.as_ref().is_err_and(|error| !is_out_of_space(error));
        if result.is_ok() {
            // Both copies of the map say zero here, and no write can run beside us. A hole that
            // cannot be punched only costs space.
            self.still_zero(&capture.holes)
                .for_each(|hole| _ = medium::punch(self.data(), hole));
        } else {
            self.changed.extend(capture.changed);
            self.dirty |= capture.dirty;
            self.must_end_epoch |= capture.new_epoch.is_some();
        }
    }

    /// Flushes on this thread.
    pub fn flush(&mut self) -> io::Result<()> {
        let capture = self.capture();
        let result = capture.commit();
        self.settle(capture, &result);
        result
    }

    /// Makes the data durable, for a seal, whose extent list takes the place of the map.
    pub fn sync_data(&self) -> io::Result<()> {
        if self.dirty {
            self.files.live.sync_latching(self.data())
        } else {
            self.files.live.check_no_sync_failed()
        }
    }

    fn still_zero<'a>(&'a self, extents: &'a [Extent]) -> impl Iterator<Item = Extent> + 'a {
        let runs = extents
            .iter()
            .flat_map(|&extent| self.blocks().runs(extent));
        runs.filter(|run| run.1 == Some(Content::Zero))
            .map(|run| run.0)
    }
}

/// The work of one flush, which any thread may do while writes go on.
#[derive(Debug)]
pub struct Capture {
    files: Arc<OverlayFiles>,
    pages: Pages,
    new_epoch: Option<u64>,
    changed: Vec<u32>,
    failed: bool,
    dirty: bool,
    holes: Vec<Extent>,
}

impl Capture {
    /// Makes every write that completed before the capture durable.
    ///
    /// The data goes first: a bit that reached the disk before its block would turn the parent's
    /// contents into zeroes after a power cut.
    pub fn commit(&self) -> io::Result<()> {
        let OverlayFiles {
            data,
            live,
            durable,
        } = &*self.files;
        if self.failed {
            return live
                .check_no_sync_failed()
                .and(Err(io::Error::other("an earlier sync failed")));
        }
        if !self.dirty {
            return live.check_no_sync_failed();
        }
        live.sync_latching(data)?;
        if let Some(epoch) = self.new_epoch {
            durable.write_epoch(epoch)?;
        }
        if !self.pages.is_empty() || self.new_epoch.is_some() {
            durable.write(&self.pages)?;
            live.sync_latching(&durable.0)?;
        }
        Ok(())
    }
}
