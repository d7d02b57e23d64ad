//! Seals a layer, in this order:
//!
//! 1. The data is synced.
//! 2. The extent list is written as `extents.pending`, and synced.
//! 3. The list is renamed to `extents`, and the folder is synced.
//! 4. The maps of an overlay are removed. A fill keeps its map, which servers go on watching.

use std::fs::{self, File};

use super::file_names::{DURABLE_MAP, EXTENTS, INDEX, LIVE_MAP, PENDING_EXTENTS};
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
        let files = self.open_overlay()?;
        let overlay = Overlay::attach(files).context(|| self.cannot("open"))?;
        overlay.sync_data().context(|| self.cannot("sync"))?;
        self.seal_flushed(&overlay.blocks().extents())
    }

    /// Seals a new layer whose data file holds `extents`.
    pub fn seal_new(&self, data: &File, extents: &Extents) -> Result<()> {
        let failed = || self.cannot("sync");
        medium::sync(data).context(failed)?;
        self.sync_folders().context(failed)?;
        self.seal_flushed(extents)
    }

    /// Seals a layer whose data is already durable and holds `extents`.
    pub fn seal_flushed(&self, extents: &Extents) -> Result<()> {
        let sealed = self.write_and_publish_extents(extents);
        if sealed.is_err() {
            // Half a list could take the last free space from the guest. If it cannot be removed,
            // the next attempt overwrites it.
            let _ = fs::remove_file(self.path.join(PENDING_EXTENTS));
        }
        sealed.context(|| self.cannot("seal"))
    }

    /// Makes an overlay's seal durable, if the process that sealed it was killed after the rename.
    pub fn finish_seal(&self) -> Result<()> {
        let has_map = self.path.join(DURABLE_MAP).exists();
        if has_map && self.state() == State::Sealed {
            self.remove_maps().context(|| self.cannot("seal"))?;
        }
        Ok(())
    }

    fn write_and_publish_extents(&self, extents: &Extents) -> Result<()> {
        let pending = self.write_pending_extents(extents)?;
        self.publish_extents(&pending)
    }

    /// Writes the extent list under its temporary name, without syncing it.
    pub(super) fn write_pending_extents(&self, extents: &Extents) -> Result<File> {
        let file = self.create_file(PENDING_EXTENTS)?;
        medium::overwrite(&file, &extents.to_file()?)?;
        Ok(file)
    }

    /// Gives the extent list its final name, which seals the layer. The data must be durable.
    pub(super) fn publish_extents(&self, pending: &File) -> Result<()> {
        medium::sync(pending)?;
        fs::rename(self.path.join(PENDING_EXTENTS), self.path.join(EXTENTS))?;
        self.remove_maps()
    }

    /// Removes the files that a sealed layer no longer needs.
    pub(super) fn remove_maps(&self) -> Result<()> {
        // The name `extents` is made durable first, so a layer without maps is durably sealed.
        self.folder.sync_all()?;
        for name in [DURABLE_MAP, LIVE_MAP, INDEX] {
            if_present(fs::remove_file(self.path.join(name)))?;
        }
        Ok(())
    }
}
