//! The three files of an overlay: making them, checking them, and recovering them after a reboot.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::durable::DurableFile;
use super::live::LiveFile;
use crate::host::medium;
use crate::model::block::Block;
use crate::model::extents::Extents;
use crate::model::extents::block_map::BlockMap;
use crate::{Code, Result};

/// The open files of an overlay.
#[derive(Debug)]
pub struct OverlayFiles {
    pub(super) data: File,
    pub(super) live: LiveFile,
    pub(super) durable: DurableFile,
}

impl OverlayFiles {
    /// Takes the data file, the live map and the durable map, in that order.
    pub fn new([data, live, durable]: [File; 3]) -> Self {
        Self {
            data,
            live: LiveFile { file: live },
            durable: DurableFile { file: durable },
        }
    }

    /// The descriptors, in the order of [`Self::new`].
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [
            self.data.as_fd(),
            self.live.file.as_fd(),
            self.durable.file.as_fd(),
        ]
    }

    /// Duplicates the descriptors. The files are not opened again.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new([
            self.data.try_clone()?,
            self.live.file.try_clone()?,
            self.durable.file.try_clone()?,
        ]))
    }

    /// Makes empty files into a durable, empty overlay that ends at `end`.
    pub fn format(&self, end: Block) -> Result<()> {
        self.data.set_len(end.offset())?;
        self.durable.format(end)?;
        self.live.rebuild(end, &BlockMap::default())?;

        // Syncing the map commits the filesystem's journal. In this order, that one commit covers
        // the data file too.
        medium::sync(&self.durable.file)?;
        medium::sync(&self.data)?;
        Ok(())
    }

    /// Rebuilds the live map from the durable one, unless the page cache has survived.
    /// The caller holds the disk's writer lock.
    pub fn recover(&self) -> Result<()> {
        let end = self.checked_end()?;
        if self.live.is_trusted()? {
            return Ok(());
        }
        let map = self.durable.load()?;
        self.finish_write_from_before_reboot(end)?;
        self.live.rebuild(end, &map)
    }

    /// Repairs the sector that a kill tore, if no writer came between that kill and the reboot.
    fn finish_write_from_before_reboot(&self, end: Block) -> io::Result<()> {
        let Some(write) = self.live.interrupted_write()? else {
            return Ok(());
        };
        if write.block >= end || write.epoch < self.durable.epoch()? {
            return Ok(());
        }

        for sector in &write.intact_sectors {
            medium::write(&self.data, &sector.bytes, sector.offset)?;
        }
        medium::sync(&self.data)?;

        // The rebuild is not synced, so another power cut can bring this slot back. Ending its
        // epoch keeps it from being applied twice.
        self.durable.write_epoch(write.epoch.saturating_add(1))?;
        medium::sync(&self.durable.file)
    }

    /// Reads both maps, and fails if either is damaged or a sync has failed.
    pub fn check(&self) -> Result<()> {
        self.checked_end()?;
        self.durable.load()?;
        if self.live.is_trusted()? {
            self.live.load()?;
            self.live
                .check_no_sync_failed()
                .map_err(|error| Code::Corrupt.error(error.to_string()))?;
        }
        Ok(())
    }

    /// Where the overlay ends. Fails if the data file does not reach that far.
    fn checked_end(&self) -> Result<Block> {
        let end = self.durable.end()?;
        if self.data.metadata()?.len() < end.offset() {
            return Err(Code::Corrupt.error("its data file is truncated"));
        }
        Ok(end)
    }

    /// Repeats a sync that a dead writer was in the middle of.
    ///
    /// The writer may have been told of a failure and died before it could record it. The kernel
    /// reports the failure again to files that were opened before it, and separately from the
    /// writer's. So call this on such files.
    pub fn repeat_interrupted_sync(&self) -> io::Result<()> {
        // A read that fails says nothing of the data, and one sync too many does no harm.
        if self.live.was_syncing().unwrap_or(true) {
            self.live.sync_recording_failure(&self.data)?;
            self.live.sync_recording_failure(&self.durable.file)?;
        }
        Ok(())
    }

    /// Whether it holds no block.
    pub fn is_unwritten(&self) -> Result<bool> {
        Ok(self.blocks()?.extents().all().is_empty())
    }

    /// Fails if a failed sync has been recorded.
    pub fn check_no_sync_failed(&self) -> io::Result<()> {
        self.live.check_no_sync_failed()
    }

    /// The blocks that a recovery would find, read without recovering.
    pub fn held_extents(&self) -> Result<Extents> {
        let map = if self.live.is_trusted()? {
            self.live.load()?
        } else {
            self.durable.load()?
        };
        Ok(map.extents())
    }

    /// The live map as it is now.
    pub fn blocks(&self) -> Result<BlockMap> {
        self.live.load()
    }
}
