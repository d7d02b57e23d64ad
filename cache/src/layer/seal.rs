//! Sealing a layer.

use std::fs::{self, File};

use super::file_names::{DURABLE_MAP, EXTENTS, FILLED_MAP, INDEX, LIVE_MAP, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use super::overlay::Overlay;
use crate::host::medium;
use crate::model::error::if_present;
use crate::model::extents::Extents;
use crate::{Context, Result};

impl Layer {
    /// Seals an overlay that nobody writes any more.
    pub fn seal_overlay(&self) -> Result<()> {
        let overlay = Overlay::attach(self.open_overlay()?).context(|| self.doing("open"))?;
        overlay.sync_data().context(|| self.doing("sync"))?;
        self.seal_flushed(&overlay.blocks().extents())
    }

    /// Seals a new layer whose data file holds `extents`.
    pub fn seal_new(&self, data: &File, extents: &Extents) -> Result<()> {
        medium::sync(data)
            .and_then(|()| self.sync_folders())
            .context(|| self.doing("sync"))?;
        self.seal_flushed(extents)
    }

    /// Seals an overlay whose data is durable and holds `extents`.
    pub fn seal_flushed(&self, extents: &Extents) -> Result<()> {
        let sealed = self
            .write_extents(extents)
            .and_then(|file| self.publish(&file));
        if sealed.is_err() {
            // Half a list could keep the last of the free space from the guest. One that stays is overwritten.
            let _ = fs::remove_file(self.path.join(PENDING_EXTENTS));
        }
        sealed.context(|| self.doing("seal"))
    }

    /// Makes durable the seal of an overlay, if whoever sealed it was killed in the last step.
    pub fn finish_seal(&self) -> Result<()> {
        let is_unfinished = self.path.join(DURABLE_MAP).exists() && self.state() == State::Sealed;
        if is_unfinished {
            self.drop_maps().context(|| self.doing("seal"))
        } else {
            Ok(())
        }
    }

    pub(super) fn write_extents(&self, extents: &Extents) -> Result<File> {
        let file = self.create_file(PENDING_EXTENTS)?;
        let bytes = extents.to_file()?;
        medium::write(&file, &bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        Ok(file)
    }

    pub(super) fn publish(&self, pending: &File) -> Result<()> {
        medium::sync(pending)?;
        fs::rename(self.path.join(PENDING_EXTENTS), self.path.join(EXTENTS))?;
        self.drop_maps()
    }

    /// The maps go only once the name `extents` is durable, so their absence says that it is.
    pub(super) fn drop_maps(&self) -> Result<()> {
        self.folder.sync_all()?;
        for name in [DURABLE_MAP, LIVE_MAP, FILLED_MAP, INDEX] {
            if_present(fs::remove_file(self.path.join(name)))?;
        }
        Ok(())
    }
}
