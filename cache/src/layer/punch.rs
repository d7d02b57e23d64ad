//! Evicts single frames of a layer, in an order that lets no hole be read as zeroes:
//!
//! 1. The folder is locked exclusively, and every reader that remains is seen to watch the map of frames.
//! 2. A sealed layer durably becomes one that is being filled, since the name `extents` promises every block.
//! 3. The frames are durably marked as missing.
//! 4. The map's nonce changes, which voids every read that is under way.
//! 5. The frames are punched.
//!
//! A kill or a power cut between any two steps leaves a layer that claims at most the frames that it has.

use std::fs::{self, File};
use std::io;
use std::thread;
use std::time::Duration;

use super::arrivals::Arrivals;
use super::contents::Contents;
use super::file_names::{DURABLE_MAP, EXTENTS, FILLED_MAP, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use super::readers;
use crate::host::{lock, medium};
use crate::model::block::Extent;
use crate::model::extents::Extents;
use crate::model::frames::Frames;
use crate::{Context, Result};

/// Commands and the fill daemon hold the folder's lock for a moment at a time, so it is tried this often.
const LOCK_ATTEMPTS: u32 = 100;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(2);

/// A layer that nobody has open, except for those who would notice an eviction.
#[derive(Debug)]
pub struct EvictionLock {
    layer: Layer,
    /// The data file, which also carries the fillers' lock.
    data: File,
    extents: Extents,
    arrivals: Arrivals,
}

impl EvictionLock {
    /// Returns `None` if the layer has no frames, or is open in a process that relies on having all of them.
    pub fn try_take(layer: Layer) -> Result<Option<Self>> {
        let cannot_lock = layer.cannot("lock");
        Self::take_if_free(layer).context(|| cannot_lock)
    }

    fn take_if_free(layer: Layer) -> Result<Option<Self>> {
        // Without its extent list, a layer that still has an overlay's map would count as an overlay.
        if layer.path.join(DURABLE_MAP).exists() {
            return Ok(None);
        }
        // A sealed layer that has no map is not one that a server watches, so waiting would not free it.
        let has_map = layer.path.join(FILLED_MAP).exists();
        let attempts = if has_map { LOCK_ATTEMPTS } else { 1 };
        if !has_map && !is_unlocked_elsewhere(&layer)? {
            return Ok(None);
        }
        let Some(files) = layer.files_with_map()? else {
            return Ok(None);
        };

        // The fillers' lock goes first. It is held during syncs, and no reader should wait for those.
        let data = layer.lock_data()?;
        if !lock_folder_exclusively(&layer, attempts)? {
            return Ok(None);
        }

        let map_path = layer.path.join(FILLED_MAP);
        let Some(map) = &files.filled else {
            return Ok(None);
        };
        let is_current = lock::is_still_at(&files.data, &layer.data_path())?
            && lock::is_still_at(map, &map_path)?;
        if !is_current || !readers::all_watch(&data, map)? {
            return Ok(None);
        }

        let Contents { extents, .. } = files.load()?;
        let writable_map = File::options().read(true).write(true).open(map_path)?;
        Ok(Some(Self {
            arrivals: Arrivals::open(writable_map, &extents)?,
            layer,
            data,
            extents,
        }))
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// The blocks that the layer holds.
    pub fn extents(&self) -> &Extents {
        &self.extents
    }

    /// Which frames it has.
    pub fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    /// Evicts these frames. The caller has made sure that they can be fetched again.
    pub fn evict(&self, frames: &[usize]) -> Result<()> {
        let failed = || self.layer.cannot("evict frames of");
        if self.layer.state() == State::Sealed {
            self.unseal().context(failed)?;
        } else {
            // An earlier eviction may have been killed just after its rename.
            self.layer.folder.sync_all().context(failed)?;
        }
        self.arrivals.mark_evicted(frames).context(failed)?;
        self.punch_missing().context(failed)
    }

    fn unseal(&self) -> Result<()> {
        let folder = &self.layer.folder;
        // The checkpoint keeps the other frames through a power cut. A sealed layer's data is durable already.
        self.arrivals.checkpoint(&self.extents, || Ok(()))?;
        medium::sync(self.arrivals.file())?;
        folder.sync_all()?;

        let path = &self.layer.path;
        fs::rename(path.join(EXTENTS), path.join(PENDING_EXTENTS))?;
        Ok(folder.sync_all()?)
    }

    /// This covers every missing frame, and so also frees what a killed eviction or a reboot has left.
    fn punch_missing(&self) -> io::Result<()> {
        let frames = &self.arrivals.frames;
        let missing: Vec<usize> = self.arrivals.missing(0..frames.count())?.collect();
        for run in missing.chunk_by(|earlier, later| earlier + 1 == *later) {
            if let Some(span) = span_of(frames, run)
                && medium::may_have_data(&self.data, span)
            {
                medium::punch(&self.data, span)?;
            }
        }
        Ok(())
    }
}

/// From the first block of some consecutive frames to their last. The gaps within it are no part of the layer.
fn span_of(frames: &Frames, run: &[usize]) -> Option<Extent> {
    Some(Extent {
        start: frames.blocks_of(*run.first()?).first()?.start,
        end: frames.blocks_of(*run.last()?).last()?.end,
    })
}

/// Whether ours is the only lock on the folder. If so, it is a shared lock again afterwards.
fn is_unlocked_elsewhere(layer: &Layer) -> io::Result<bool> {
    if !lock_folder_exclusively(layer, 1)? {
        return Ok(false);
    }
    layer.folder.lock_shared()?;
    lock::is_still_at(&layer.folder, &layer.path)
}

/// Trades the layer's shared lock for the exclusive one. After a failure, it has neither.
fn lock_folder_exclusively(layer: &Layer, attempts: u32) -> io::Result<bool> {
    layer.folder.unlock()?;
    for attempt in 0..attempts {
        if attempt > 0 {
            thread::sleep(LOCK_RETRY_DELAY);
        }
        if lock::try_exclusive(&layer.folder)? {
            return lock::is_still_at(&layer.folder, &layer.path);
        }
    }
    Ok(false)
}
