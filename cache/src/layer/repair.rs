//! Replacing or discarding the files of a layer that is damaged.

use std::fs;
use std::io;

use super::file_names::{DATA, DIGEST, EXTENTS, FILLED_MAP};
use super::folder::Layer;
use crate::model::error::if_present;
use crate::{Context, Result};

impl Layer {
    /// Takes the files of `sound`, a sealed copy of the same blocks, in place of this layer's damaged ones.
    ///
    /// The data goes first, so that the extent list never speaks for a data file that was not checked.
    pub fn replace_with(&self, sound: &Self) -> Result<()> {
        let replace = || {
            let _turn = self.take_turn()?;
            let take = |name| fs::rename(sound.path.join(name), self.path.join(name));
            take(DATA)?;
            self.folder.sync_all()?;
            take(EXTENTS)?;
            if_present(take(DIGEST))?;
            self.drop_maps()
        };
        replace().context(|| self.doing("repair"))
    }

    /// Deletes this host's copy of the layer, so that it is made or fetched again.
    pub fn discard(&self) -> Result<()> {
        let discard = || {
            let _turn = self.take_turn()?;
            for name in [EXTENTS, FILLED_MAP, DATA] {
                if_present(fs::remove_file(self.path.join(name)))?;
                self.folder.sync_all()?;
            }
            io::Result::Ok(())
        };
        discard().context(|| self.doing("discard"))
    }
}
