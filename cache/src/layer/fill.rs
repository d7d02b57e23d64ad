//! Filling a layer with blocks from the store.
//!
//! A live map says which blocks have arrived, so readers can use them at once and a killed fill
//! resumes. Nothing is synced until the end: after a power cut the map is not trusted, and the blocks
//! are fetched again.

use std::fs::{self, File};
use std::io;
use std::sync::Mutex;

use super::{DATA, EXTENTS, FILLED_MAP, Layer, State};
use crate::block::Extent;
use crate::error::if_present;
use crate::extents::{Content, Extents};
use crate::overlay::block_map::BlockMap;
use crate::overlay::live::{LiveFile, LiveMap};
use crate::{Code, Context, Result, medium};

/// For a shorter run, the call costs more than it saves.
const LEAST_RESERVED_BLOCKS: u32 = 64;

/// The one filler of a layer. Its threads may write side by side.
#[derive(Debug)]
pub struct Fill {
    layer: Layer,
    /// Also carries the lock that keeps other fillers out.
    data: File,
    pending: File,
    filled: LiveFile,
    map: Mutex<LiveMap>,
}

impl Fill {
    /// Waits for any other filler, and goes on from where that one stopped. Returns the layer itself
    /// if it is sealed by then.
    pub fn start(layer: Layer, extents: &Extents) -> Result<std::result::Result<Self, Layer>> {
        let doing = layer.doing("fill");
        Self::try_start(layer, extents).context(|| doing)
    }

    fn try_start(layer: Layer, extents: &Extents) -> Result<std::result::Result<Self, Layer>> {
        if layer.state() == State::Open {
            return Err(Code::Corrupt.error("the store names a layer that is a disk's overlay on this host"));
        }
        let data = layer.create_file(DATA)?;
        data.lock()?;
        if layer.state() == State::Sealed {
            return Ok(Err(layer));
        }
        let filled = LiveFile(layer.create_file(FILLED_MAP)?);
        let pending = layer.write_extents(extents)?;
        let end = extents.data_end();
        if !filled.is_trusted()? || data.metadata()?.len() < end.offset() {
            filled.0.set_len(0)?;
            data.set_len(end.offset())?;
            filled.rebuild(end, &BlockMap::default(), &[])?;
        }
        let map = Mutex::new(LiveMap::attach(&filled)?.0);
        Ok(Ok(Self { layer, data, pending, filled, map }))
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Whether all of these blocks have arrived.
    pub fn has(&self, extents: &[Extent]) -> bool {
        let map = self.map.lock().expect("no holder of the map panics");
        extents.iter().all(|&extent| map.blocks().run(extent) == (Some(Content::Data), extent.end))
    }

    /// Allocates the space of blocks that are about to arrive, in a few calls and not one block at a time.
    pub fn reserve(&self, extents: impl Iterator<Item = Extent>) {
        let mut runs = Vec::new();
        extents.for_each(|extent| crate::block::append(&mut runs, extent));
        // It only saves time: a write says what is wrong, if anything is.
        runs.into_iter()
            .filter(|run| run.blocks() >= LEAST_RESERVED_BLOCKS)
            .for_each(|run| _ = medium::allocate(&self.data, run));
    }

    /// Writes `packed`, the blocks of `extents` one after another, and then lets readers see them.
    /// The caller has checked them against their hash.
    pub fn publish(&self, extents: &[Extent], mut packed: &[u8]) -> Result<()> {
        let mut publish = || {
            for extent in extents {
                let bytes = packed.split_off(..extent.bytes()).ok_or(io::ErrorKind::InvalidInput)?;
                medium::write(&self.data, bytes, extent.start.offset())?;
            }
            let mut map = self.map.lock().expect("no holder of the map panics");
            extents.iter().try_for_each(|&extent| map.set(&self.filled, extent, Content::Data, |_| ()))
        };
        publish().context(|| self.layer.doing("fill"))
    }

    /// Syncs and seals a layer of which every block has arrived.
    pub fn finish(self) -> Result<Layer> {
        if let Err(error) = medium::sync(&self.data) {
            // The kernel may now drop the pages that it could not write, so none of them counts.
            let _ = self.filled.0.set_len(0);
            return Err(error).context(|| self.layer.doing("sync"));
        }
        let seal = || {
            self.layer.sync_folders()?;
            self.layer.publish(&self.pending)
        };
        seal().context(|| self.layer.doing("seal"))?;
        Ok(self.layer)
    }
}

impl Layer {
    /// Forgets a damaged copy of a layer that the store has, so that it is fetched again.
    pub fn discard(&self) -> Result<()> {
        let discard = || {
            for name in [EXTENTS, FILLED_MAP, DATA] {
                if_present(fs::remove_file(self.path.join(name)))?;
                self.folder.sync_all()?;
            }
            io::Result::Ok(())
        };
        discard().context(|| self.doing("discard"))
    }
}
