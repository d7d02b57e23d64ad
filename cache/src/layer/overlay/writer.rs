//! The one writer of an overlay, and its flushes.
//!
//! A flush has three steps, so that writes can go on while it waits for the device:
//!
//! 1. [`Overlay::start_flush`] captures the pages of the map that have changed.
//! 2. [`Capture::commit`], on any thread, syncs the data, and then writes and syncs those pages.
//! 3. [`Overlay::finish_flush`] readies the zeroed blocks for [`Overlay::next_punch`], or takes the
//!    work back if the commit failed.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;
use std::{io, mem};

use rustix::fs::Advice;
use vm_memory::VolatileSlice;

use super::durable::{PageRange, capture_pages};
use super::files::OverlayFiles;
use super::holes::{Holes, Punch};
use super::live_map::LiveMap;
use crate::Result;
use crate::model::block::{Block, Extent};
use crate::model::error::is_out_of_space;
use crate::model::extents::Content;
use crate::model::extents::block_map::BlockMap;
use crate::sys::copy::BlockStream;
use crate::sys::sigbus::Fault;

/// The one writer of an overlay.
#[derive(Debug)]
pub struct Overlay {
    files: Arc<OverlayFiles>,
    map: LiveMap,
    /// Map pages that may differ from their durable copies.
    changed_pages: BTreeSet<u32>,
    /// Whether anything was written since the last capture.
    is_dirty: bool,
    /// The epoch that mapped writes belong to now.
    epoch: u64,
    /// Whether the next flush must end that epoch, since the device may hold the redo slot of an
    /// earlier write.
    must_end_epoch: bool,
    holes: Holes,
    /// Whether a sync has failed, even if recording that in the live file failed too.
    has_failed: bool,
}

impl Overlay {
    /// Takes over from the last writer of recovered files.
    pub fn attach(files: OverlayFiles) -> Result<Self> {
        files.live.finish_redo(&files.data)?;
        // The kernel's readahead would gather blocks and holes into large folios, and a mapped
        // store allocates its whole folio.
        rustix::fs::fadvise(&files.data, 0, None, Advice::Random)?;
        let map = LiveMap::attach(&files.live)?;

        // Nothing says what the last writer had flushed, so every page counts as changed.
        let changed_pages: BTreeSet<u32> = map.blocks().page_numbers().collect();
        let is_dirty = !changed_pages.is_empty();
        let has_failed = files.live.has_sync_failed()?;
        let epoch = files.durable.epoch()?.max(files.live.last_epoch()?);

        // Nor does anything say which holes it had punched.
        let mut holes = Holes::default();
        for extent in map.blocks().extents().of(Content::Zero) {
            holes.add_unflushed(extent);
        }
        Ok(Self {
            files: Arc::new(files),
            map,
            changed_pages,
            is_dirty,
            epoch,
            must_end_epoch: is_dirty,
            holes,
            has_failed,
        })
    }

    /// Keeps recovery after a reboot from finishing any mapped write of this writer.
    ///
    /// This is for an overlay that is also flushed by a release which ends no epochs. Such a flush
    /// would leave a stale redo slot valid.
    pub fn limit_redo_to_this_boot(&mut self) {
        self.map.limit_redo_to_this_boot();
    }

    /// Whether a sync has failed. The kernel may then have dropped any block not yet flushed.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Notes a failed sync that another process has seen.
    pub fn fail(&mut self) {
        self.has_failed = true;
    }

    /// The data file. Whoever writes to it calls [`Self::begin_write`] before, and [`Self::set`]
    /// afterwards for the blocks that are new.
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
        self.is_dirty
    }

    /// Notes that the data file is about to be written, so that the next flush syncs it. If this
    /// fails, the write must wait, because the next writer could undo it from the redo slot.
    #[inline]
    pub fn begin_write(&mut self) -> io::Result<()> {
        self.is_dirty = true;
        self.map.clear_stale_mark(&self.files.live)
    }

    /// Sets blocks to zero, or to the data that was just written for them.
    #[inline]
    pub fn set(&mut self, extent: Extent, content: Content) -> io::Result<()> {
        self.is_dirty = true;
        match content {
            Content::Zero => self.note_zeroed(extent),
            Content::Data => self.holes.cancel(extent),
        }
        self.map.set(&self.files.live, extent, content, |page| {
            self.changed_pages.insert(page);
        })
    }

    fn note_zeroed(&mut self, zeroed: Extent) {
        for (run, content) in self.map.blocks().runs(zeroed) {
            if content == Some(Content::Data) {
                self.holes.add_unflushed(run);
            }
        }
    }

    /// Overwrites `block`, which holds data and is the next block of `target`, with what `fill`
    /// puts into the redo slot.
    ///
    /// After a [`Fault`], the block may be torn: write it again by system call.
    #[inline]
    pub fn store_block(
        &mut self,
        block: Block,
        target: &mut BlockStream<'_>,
        fill: impl FnOnce(VolatileSlice<'_>),
    ) -> io::Result<std::result::Result<(), Fault>> {
        self.is_dirty = true;
        self.must_end_epoch = true;
        self.map
            .store_block(&self.files.live, block, self.epoch, target, fill)
    }

    /// Captures the work of a flush.
    ///
    /// Hand each capture back to [`Self::finish_flush`] before taking the next, because an older
    /// capture must never overwrite a newer one.
    pub fn start_flush(&mut self) -> Capture {
        let changed_pages = Vec::from_iter(mem::take(&mut self.changed_pages));
        let zeroed = self.holes.take_unflushed();
        let is_dirty = mem::take(&mut self.is_dirty);
        let cleared = self.map.clear_stale_mark(&self.files.live);

        let mut new_epoch = None;
        if self.must_end_epoch {
            self.must_end_epoch = false;
            self.epoch = self.epoch.saturating_add(1);
            new_epoch = Some(self.epoch);
        }

        Capture {
            files: Arc::clone(&self.files),
            pages: capture_pages(self.blocks(), &changed_pages),
            changed_pages,
            new_epoch,
            has_failed: self.has_failed,
            stale_mark_error: cleared.err().map(|error| error.kind()),
            is_dirty,
            holes: still_zero(self.blocks(), &zeroed).collect(),
        }
    }

    /// Ends a flush, given the result of its commit.
    pub fn finish_flush(&mut self, capture: Capture, result: &io::Result<()>) {
        if let Err(error) = result {
            // A flush that found no space can be tried again. Any other failure is final.
            if !is_out_of_space(error) {
                self.has_failed = true;
            }
            self.changed_pages.extend(capture.changed_pages);
            self.is_dirty |= capture.is_dirty;
            self.must_end_epoch |= capture.new_epoch.is_some();
            for hole in capture.holes {
                self.holes.add_unflushed(hole);
            }
            return;
        }

        for hole in still_zero(self.map.blocks(), &capture.holes) {
            self.holes.add_ready(hole);
        }
    }

    /// Whether a flush would let some space be freed.
    pub fn has_unflushed_holes(&self) -> bool {
        self.holes.has_unflushed()
    }

    /// Whether [`Self::next_punch`] has any holes.
    pub fn has_ready_holes(&self) -> bool {
        self.holes.has_ready()
    }

    /// Keeps these blocks from being punched, since they are about to be written.
    pub fn keep_space(&mut self, extent: Extent) {
        self.holes.cancel(extent);
    }

    /// Up to this many holes that can be punched now.
    pub fn next_punch(&mut self, max_extents: usize) -> Option<Punch> {
        let extents = self.holes.take_ready(max_extents);
        (!extents.is_empty()).then(|| Punch {
            files: Arc::clone(&self.files),
            extents,
        })
    }

    /// Punches every hole that can be punched, on this thread.
    pub fn punch_all(&mut self) {
        if let Some(punch) = self.next_punch(usize::MAX) {
            punch.run();
        }
    }

    /// Runs a whole flush on this thread.
    pub fn flush(&mut self) -> io::Result<()> {
        let capture = self.start_flush();
        let result = capture.commit();
        self.finish_flush(capture, &result);
        self.punch_all();
        result
    }

    /// Makes the data durable, but not the map. That is enough for a seal, whose extent list takes
    /// the place of the map.
    pub fn sync_data(&self) -> io::Result<()> {
        if self.is_dirty {
            self.files.live.sync_recording_failure(self.data())
        } else {
            self.files.live.check_no_sync_failed()
        }
    }
}

/// The parts of `extents` that the map calls zero now.
fn still_zero<'a>(map: &'a BlockMap, extents: &'a [Extent]) -> impl Iterator<Item = Extent> + 'a {
    extents
        .iter()
        .flat_map(|&extent| map.runs(extent))
        .filter(|(_, content)| *content == Some(Content::Zero))
        .map(|(run, _)| run)
}

/// The work of one flush, which any thread may do while writes go on.
#[derive(Debug)]
pub struct Capture {
    files: Arc<OverlayFiles>,
    /// Copies of the changed pages of the map.
    pages: Vec<PageRange>,
    changed_pages: Vec<u32>,
    /// The epoch that starts with this flush, if it ends one.
    new_epoch: Option<u64>,
    has_failed: bool,
    /// Why the redo slot is still marked as in use, if it is.
    stale_mark_error: Option<io::ErrorKind>,
    is_dirty: bool,
    /// Zeroed blocks whose space can be freed once the captured map is durable.
    holes: Vec<Extent>,
}

impl Capture {
    /// Makes every write that completed before the capture durable.
    pub fn commit(&self) -> io::Result<()> {
        let live = &self.files.live;
        let durable = &self.files.durable;
        if self.has_failed {
            // The live file has the better message, if the failure could be recorded there.
            live.check_no_sync_failed()?;
            return Err(io::Error::other("an earlier sync failed"));
        }
        if let Some(kind) = self.stale_mark_error {
            // The next writer would finish the slot's write, and could undo one that we flush.
            let message = format!("cannot clear the mark of the redo slot: {kind}");
            return Err(io::Error::new(kind, message));
        }
        if !self.is_dirty {
            return live.check_no_sync_failed();
        }

        // The data goes first: a bit that reached the disk before its block would turn the parent's
        // contents into zeroes after a power cut.
        live.sync_recording_failure(&self.files.data)?;

        if let Some(epoch) = self.new_epoch {
            durable.write_epoch(epoch)?;
        }
        if !self.pages.is_empty() || self.new_epoch.is_some() {
            durable.write_pages(&self.pages)?;
            live.sync_recording_failure(&durable.file)?;
        }
        Ok(())
    }
}
