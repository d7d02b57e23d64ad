//! Fills a layer with frames from the store.
//!
//! Readers use a frame as soon as it has arrived, and a fill that was killed resumes. After a power
//! cut, the frames that came after the last checkpoint are fetched again. A fill that has every frame
//! ends in a seal.
//!
//! Several fillers may work on one layer, such as the daemon and a `pull`. They write the same
//! bytes, so they need the lock on the data file only to begin, to seal and to discard.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;

use super::arrivals::Arrivals;
use super::file_names::{FILLED_MAP, INDEX, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use crate::host::{lock, medium};
use crate::model::block;
use crate::model::error::if_present;
use crate::model::extents::Extents;
use crate::model::frames::Frames;
use crate::{Code, Context, Error, Result};

/// Reserving a shorter run costs more time than it saves.
const MIN_RESERVED_BLOCKS: u32 = 64;

/// A layer that is open for filling, by any number of threads.
#[derive(Debug)]
pub struct Fill {
    layer: Layer,
    /// The data file, which also carries the fillers' lock.
    data: File,
    arrivals: Arrivals,
}

impl Fill {
    /// Begins a fill, or joins one that another filler has begun. Returns `None` if the layer is
    /// already sealed, and so has nothing to fill.
    pub fn begin(layer: Layer, extents: &Extents, frames: &Frames) -> Result<Option<Self>> {
        let failed = || layer.cannot("fill");
        // A layer with an overlay's map is never filled, so that a store cannot write to a disk.
        if layer.state() == State::Open {
            let message = "the store names a layer that is a disk's overlay on this host";
            return Err(Code::Corrupt.error(message).within(failed()));
        }

        let data = layer.lock_data().context(failed)?;
        if layer.state() == State::Sealed {
            return Ok(None);
        }
        let arrivals = resume_or_restart(&layer, &data, extents, frames).context(failed)?;
        data.unlock().context(failed)?;

        Ok(Some(Self {
            layer,
            data,
            arrivals,
        }))
    }

    /// Lets frames be evicted while this fill is open. Its owner must expect any frame to go missing again.
    pub fn allow_frame_eviction(&mut self) -> Result<()> {
        let allowed = self
            .layer
            .allow_frame_eviction(&self.data, self.arrivals.file());
        allowed.context(|| self.layer.cannot("fill"))
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Which frames have arrived.
    pub fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    /// Allocates the space of frames that are about to arrive. A few large calls are faster than
    /// letting each write allocate its own blocks.
    pub fn reserve(&self, frames: Range<usize>) {
        let mut runs = Vec::new();
        for frame in frames {
            for extent in self.arrivals.frames.blocks_of(frame) {
                block::append(&mut runs, extent);
            }
        }

        for run in runs {
            if run.blocks() >= MIN_RESERVED_BLOCKS {
                // This only saves time. If anything is wrong, the write reports it.
                let _ = medium::allocate(&self.data, run);
            }
        }
    }

    /// Writes a frame's blocks, and then lets readers see them. The caller has checked their hash.
    pub fn publish(&self, frame: usize, packed: &[u8]) -> Result<()> {
        let failed = || self.layer.cannot("fill");
        // An eviction punches every frame that is marked as missing, which this one still is.
        let _no_eviction = self.layer.postpone_frame_eviction().context(failed)?;
        self.write_frame(frame, packed).context(failed)?;
        self.arrivals.mark_arrived(frame).context(failed)
    }

    fn write_frame(&self, frame: usize, mut packed: &[u8]) -> io::Result<()> {
        for extent in self.arrivals.frames.blocks_of(frame) {
            let Some((bytes, rest)) = packed.split_at_checked(extent.bytes()) else {
                return Err(io::ErrorKind::InvalidInput.into());
            };
            medium::write(&self.data, bytes, extent.start.offset())?;
            packed = rest;
        }
        Ok(())
    }

    /// Syncs and seals the layer, once every frame has arrived.
    pub fn seal(&self) -> Result<()> {
        self.locked(|| self.seal_locked())
            .context(|| self.layer.cannot("seal"))
    }

    /// Makes what has arrived durable: with a seal if that is every frame, and otherwise with a checkpoint.
    pub fn finish(&self) -> Result<()> {
        if self.arrivals.missing_bytes()? == 0 {
            return self.seal();
        }
        self.locked(|| self.checkpoint_locked())
            .context(|| self.layer.cannot("sync"))
    }

    /// Runs `step` under the fillers' lock, unless another filler has sealed the layer.
    fn locked(&self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        self.data.lock()?;
        let result = if self.layer.state() == State::Sealed {
            Ok(())
        } else {
            step()
        };
        self.data.unlock()?;
        result
    }

    fn seal_locked(&self) -> Result<()> {
        if self.arrivals.missing_bytes()? > 0 || self.was_discarded()? {
            return Err(must_fetch_again());
        }
        self.sync_data()?;
        let pending = File::open(self.layer.path.join(PENDING_EXTENTS))?;
        self.layer.publish_extents(&pending)
    }

    fn checkpoint_locked(&self) -> Result<()> {
        if self.was_discarded()? {
            return Err(must_fetch_again());
        }
        let extents = read_pending_extents(&self.layer)?.ok_or_else(must_fetch_again)?;
        self.arrivals.checkpoint(&extents, || {
            for name in [PENDING_EXTENTS, INDEX] {
                if let Some(file) = if_present(File::open(self.layer.path.join(name)))? {
                    medium::sync(&file)?;
                }
            }
            self.sync_data()
        })
    }

    fn sync_data(&self) -> Result<()> {
        if let Err(error) = medium::sync(&self.data) {
            // The kernel may now drop the pages that it could not write, so no frame can be
            // trusted.
            self.arrivals.clear()?;
            return Err(error.into());
        }
        Ok(self.layer.sync_folders()?)
    }

    /// Whether its files have been deleted. Those that are in the layer's folder then belong to another fill.
    pub fn was_discarded(&self) -> io::Result<bool> {
        Ok(!lock::is_still_at(&self.data, &self.layer.data_path())?)
    }
}

fn must_fetch_again() -> Error {
    Code::Failed.error("some of its frames must be fetched again")
}

/// Opens the map of an earlier fill if it can be trusted, and otherwise starts from nothing. The
/// caller holds the lock on `data`.
fn resume_or_restart(
    layer: &Layer,
    data: &File,
    extents: &Extents,
    frames: &Frames,
) -> Result<Arrivals> {
    let map = layer.create_file(FILLED_MAP)?;
    restore_checkpoint_locked(layer, data, &map)?;
    let data_bytes = extents.data_end().offset();
    let earlier_extents = read_pending_extents(layer)?;
    let can_resume = Arrivals::is_trusted(&map)? && data.metadata()?.len() >= data_bytes;

    let has_same_extents = match earlier_extents {
        Some(earlier) if can_resume => earlier == *extents,
        _ => {
            layer.mark_unrecorded()?;
            // Nobody trusts an empty map, so no reader uses the files until it is formatted.
            map.set_len(0)?;
            layer.write_pending_extents(extents)?;
            data.set_len(data_bytes)?;
            Arrivals::format(&map, frames)?;
            true
        }
    };

    let arrivals = Arrivals::open(map, extents)?;
    if !has_same_extents || arrivals.frames != *frames {
        let message = "this copy of it has other extents or frames than the copy that was begun";
        return Err(Code::Corrupt.error(message));
    }
    Ok(arrivals)
}

/// Returns whether the map is trusted afterwards. The caller holds the lock on `data`.
fn restore_checkpoint_locked(layer: &Layer, data: &File, map: &File) -> Result<bool> {
    if Arrivals::is_trusted(map)? {
        return Ok(true);
    }
    match read_pending_extents(layer)? {
        Some(extents) if data.metadata()?.len() >= extents.data_end().offset() => {
            Arrivals::restore(map.try_clone()?, &extents)
        }
        _ => Ok(false),
    }
}

/// The extent list that an earlier fill wrote, unless it is missing or torn.
fn read_pending_extents(layer: &Layer) -> io::Result<Option<Extents>> {
    let Some(bytes) = if_present(fs::read(layer.path.join(PENDING_EXTENTS)))? else {
        return Ok(None);
    };
    Ok(Extents::from_file(&bytes).ok())
}

impl Layer {
    /// Brings back the frames that a checkpoint made durable in an earlier boot. Returns whether the map of
    /// frames is trusted afterwards.
    pub(super) fn restore_checkpoint(&self) -> Result<bool> {
        let data = self.lock_data()?;
        let map = File::options()
            .read(true)
            .write(true)
            .open(self.path.join(FILLED_MAP));
        match if_present(map)? {
            Some(map) => restore_checkpoint_locked(self, &data, &map),
            None => Ok(false),
        }
    }

    /// Keeps the index of the layer's object until the layer is sealed, so that nobody has to fetch
    /// it again.
    pub fn keep_index(&self, bytes: &[u8]) {
        if let Ok(file) = self.create_file(INDEX) {
            // An index that could not be kept is fetched again.
            let _ = medium::overwrite(&file, bytes);
        }
    }

    /// The index that [`Self::keep_index`] kept, unless it is longer than `max_bytes`. It may be
    /// torn, so the caller checks its hash.
    pub fn kept_index(&self, max_bytes: u64) -> Option<Vec<u8>> {
        let file = File::open(self.path.join(INDEX)).ok()?;
        let mut bytes = Vec::new();
        file.take(max_bytes + 1).read_to_end(&mut bytes).ok()?;
        if bytes.len() as u64 > max_bytes {
            return None;
        }
        Some(bytes)
    }
}
