//! Opening a layer for reading.

use std::fs::File;

use super::arrivals::Arrivals;
use super::contents::{Contents, LayerFiles};
use super::file_names::{DATA, EXTENTS, FILLED_MAP, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use crate::host::lock;
use crate::model::error::if_present;
use crate::model::extents::Extents;
use crate::{Code, Context, Result};

impl Layer {
    /// Opens a layer for reading. Returns `None` for an overlay, and for a layer that has no fill
    /// from this boot to speak for its blocks.
    pub fn files(&self) -> Result<Option<LayerFiles>> {
        let read = |name| if_present(File::open(self.path.join(name)));
        let open = || loop {
            let data = read(DATA)?;
            // The end of a fill renames the list and then removes its map, so ask in the other order.
            let (filled, pending) = (read(FILLED_MAP)?, read(PENDING_EXTENTS)?);
            let (extents, filled) = match (read(EXTENTS)?, pending, filled) {
                (Some(extents), ..) => (extents, None),
                (None, Some(pending), Some(filled)) if Arrivals::is_trusted(&filled)? => {
                    (pending, Some(filled))
                }
                _ => return Ok(None),
            };
            // After a discard, the other files would speak for another copy of the data.
            match data {
                Some(data) if lock::is_still_at(&data, &self.data_path())? => {
                    return Ok(Some(LayerFiles {
                        data,
                        extents,
                        filled,
                    }));
                }
                None if !self.data_path().try_exists()? => {
                    return Err(Code::Corrupt.error("its data file is missing"));
                }
                _ => {}
            }
        };
        open().context(|| self.doing("open"))
    }

    /// Opens a layer that is sealed or being filled, or returns `None`.
    pub fn begun(&self) -> Result<Option<Contents>> {
        self.files()?
            .map(|files| files.load().context(|| self.doing("open")))
            .transpose()
    }

    /// Opens a layer of which every block can be read, or returns `None`.
    pub fn complete(&self) -> Result<Option<Contents>> {
        let Some(contents) = self.begun()? else {
            return Ok(None);
        };
        Ok(contents.is_complete()?.then_some(contents))
    }

    /// Like [`Self::complete`], where an incomplete layer is an error.
    pub fn contents(&self) -> Result<Contents> {
        self.complete()?.ok_or_else(|| self.lost())
    }

    /// The error for a layer that should be here and is not.
    pub fn lost(&self) -> crate::Error {
        Code::Corrupt.error(format!(
            "layer {} is missing from {}",
            self.id(),
            self.parent().display()
        ))
    }

    /// The blocks that an overlay or a sealed layer holds, read without changing anything.
    pub fn extents(&self) -> Result<Extents> {
        if self.state() != State::Open {
            return Ok(self.contents()?.extents);
        }
        let read = || self.overlay_for_reading()?.held_extents();
        read().context(|| self.doing("read"))
    }

    /// Opens the data file of a sealed layer as an image of this length. A fill and a merge end it at its last block.
    ///
    /// It is no image if the layer was an overlay, whose file can have blocks that its extents leave out.
    pub fn as_image(&self, size_bytes: u64) -> Result<File> {
        let open = || {
            let Contents { data, .. } = self.contents()?;
            if data.metadata()?.len() < size_bytes {
                File::options()
                    .write(true)
                    .open(self.data_path())?
                    .set_len(size_bytes)?;
            }
            Result::Ok(data)
        };
        open().context(|| self.doing("open"))
    }
}
