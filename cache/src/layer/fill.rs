//! Filling a layer with frames from the store.
//!
//! Readers use a frame as soon as it has arrived, and a killed fill resumes. Nothing is synced until the
//! end, so after a power cut the frames are fetched again. Several fillers may work on one layer, such as
//! the daemon and a `pull`: they write the same bytes, and take turns only to start, to seal and to discard.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;

use super::arrivals::Arrivals;
use super::file_names::{FILLED_MAP, INDEX, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use crate::host::medium;
use crate::model::error::if_present;
use crate::model::extents::Extents;
use crate::model::frames::Frames;
use crate::{Code, Context, Result};

/// For a shorter run, the call costs more than it saves.
const LEAST_RESERVED_BLOCKS: u32 = 64;

/// A layer that is open for filling, by any number of threads.
#[derive(Debug)]
pub struct Fill {
    layer: Layer,
    /// Also carries the lock under which fillers take turns.
    data: File,
    arrivals: Arrivals,
}

impl Fill {
    /// Goes on from where any other filler has come. Returns the layer itself if it is sealed.
    pub fn begin(
        layer: Layer,
        extents: &Extents,
        frames: &Frames,
    ) -> Result<std::result::Result<Self, Layer>> {
        let doing = layer.doing("fill");
        Self::try_start(layer, extents, frames).context(|| doing)
    }

    fn try_start(
        layer: Layer,
        extents: &Extents,
        frames: &Frames,
    ) -> Result<std::result::Result<Self, Layer>> {
        // Only a layer without an overlay's map is ever filled, so the store cannot write to a disk.
        if layer.state() == State::Open {
            return Err(Code::Corrupt
                .error("the store names a layer that is a disk's overlay on this host"));
        }
        let data = layer.take_turn()?;
        if layer.state() == State::Sealed {
            return Ok(Err(layer));
        }
        let (filled, end) = (layer.create_file(FILLED_MAP)?, extents.data_end().offset());
        let begun = if_present(fs::read(layer.path.join(PENDING_EXTENTS)))?;
        let begun = begun.and_then(|bytes| Extents::from_file(&bytes).ok());
        let begun = if Arrivals::is_trusted(&filled)? && data.metadata()?.len() >= end {
            begun
        } else {
            None
        };
        if begun.is_none() {
            layer.mark_unrecorded()?;
            filled.set_len(0)?;
            layer.write_extents(extents)?;
            data.set_len(end)?;
            Arrivals::format(&filled, frames)?;
        }
        let arrivals = Arrivals::open(filled, extents)?;
        if arrivals.frames != *frames || begun.is_some_and(|begun| begun != *extents) {
            return Err(Code::Corrupt
                .error("this copy of it is laid out otherwise than the one that was begun"));
        }
        data.unlock()?;
        Ok(Ok(Self {
            layer,
            data,
            arrivals,
        }))
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Which frames have arrived.
    pub fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    /// Allocates the space of frames that are about to arrive, in a few calls and not one block at a time.
    pub fn reserve(&self, frames: Range<usize>) {
        let mut runs = Vec::new();
        let extents = frames.flat_map(|frame| self.arrivals.frames.blocks_of(frame));
        extents.for_each(|extent| crate::model::block::append(&mut runs, extent));
        // It only saves time: a write says what is wrong, if anything is.
        runs.into_iter()
            .filter(|run| run.blocks() >= LEAST_RESERVED_BLOCKS)
            .for_each(|run| _ = medium::allocate(&self.data, run));
    }

    /// Writes a frame's blocks, and then lets readers see them. The caller has checked their hash.
    pub fn publish(&self, frame: usize, mut packed: &[u8]) -> Result<()> {
        let mut publish = || {
            for extent in self.arrivals.frames.blocks_of(frame) {
                let bytes = packed
                    .split_off(..extent.bytes())
                    .ok_or(io::ErrorKind::InvalidInput)?;
                medium::write(&self.data, bytes, extent.start.offset())?;
            }
            self.arrivals.set(frame)
        };
        publish().context(|| self.layer.doing("fill"))
    }

    /// Syncs and seals a layer of which every frame has arrived.
    pub fn seal(&self) -> Result<()> {
        self.data.lock()?;
        let sealed = if self.layer.state() == State::Sealed {
            Ok(())
        } else {
            self.seal_locked()
        };
        self.data.unlock()?;
        sealed.context(|| self.layer.doing("seal"))
    }

    fn seal_locked(&self) -> Result<()> {
        // After `discard`, the names in the folder are those of another fill.
        if self.arrivals.missing_bytes()? > 0
            || !crate::host::lock::is_still_at(&self.data, &self.layer.data_path())?
        {
            return Err(Code::Failed.error("some of its frames must be fetched again"));
        }
        if let Err(error) = medium::sync(&self.data) {
            // The kernel may now drop the pages that it could not write, so none of them counts.
            return Err(self.arrivals.clear().err().unwrap_or(error).into());
        }
        self.layer.sync_folders()?;
        self.layer
            .publish(&File::open(self.layer.path.join(PENDING_EXTENTS))?)
    }
}

impl Layer {
    /// The index that an earlier step of the fill kept, unless it is longer than `max_bytes`. It may be torn.
    pub fn kept_index(&self, max_bytes: u64) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.path.join(INDEX))
            .ok()?
            .take(max_bytes + 1)
            .read_to_end(&mut bytes)
            .ok()?;
        (bytes.len() as u64 <= max_bytes).then_some(bytes)
    }

    /// Keeps the layer's index until it is sealed, if there is room, so that nobody fetches it again.
    pub fn keep_index(&self, bytes: &[u8]) {
        let keep = |file: File| {
            medium::write(&file, bytes, 0).and_then(|()| file.set_len(bytes.len() as u64))
        };
        let _ = self.create_file(INDEX).and_then(keep);
    }
}
