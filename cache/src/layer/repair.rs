//! Replaces or discards the files of a layer that is damaged.

use std::fs;
use std::io;

use super::file_names::{DAMAGED, DATA, DIGEST, EXTENTS, FILLED_MAP};
use super::folder::Layer;
use crate::model::error::if_present;
use crate::{Context, Result};

impl Layer {
    /// Replaces this layer's damaged files with those of `sound`, a sealed copy of the same blocks.
    pub fn replace_with(&self, sound: &Self) -> Result<()> {
        self.move_files_from(sound)
            .context(|| self.cannot("repair"))
    }

    fn move_files_from(&self, sound: &Self) -> Result<()> {
        let _lock = self.lock_data()?;
        let move_file = |name| fs::rename(sound.path.join(name), self.path.join(name));

        // The data goes first, so that the new extent list never describes an unchecked data file.
        move_file(DATA)?;
        self.folder.sync_all()?;

        move_file(EXTENTS)?;
        if_present(move_file(DIGEST))?;
        if_present(fs::remove_file(self.path.join(DAMAGED)))?;
        self.remove_maps()?;
        if_present(fs::remove_file(self.path.join(FILLED_MAP)))?;
        Ok(())
    }

    /// Deletes this host's copy of the layer, so that it is made or fetched again.
    pub fn discard(&self) -> Result<()> {
        self.remove_files().context(|| self.cannot("discard"))
    }

    fn remove_files(&self) -> io::Result<()> {
        let _lock = self.lock_data()?;
        // The data goes after its lists, so that no crash leaves a list of blocks that are gone.
        for name in [EXTENTS, FILLED_MAP, DATA, DAMAGED] {
            if_present(fs::remove_file(self.path.join(name)))?;
            self.folder.sync_all()?;
        }
        Ok(())
    }
}
