//! Opens a layer for reading.

use std::fs::{self, File};
use std::io;

use super::arrivals::Arrivals;
use super::contents::{Contents, LayerFiles};
use super::file_names::{DATA, EXTENTS, FILLED_MAP, PENDING_EXTENTS};
use super::folder::Layer;
use super::inventory::State;
use crate::host::lock;
use crate::model::error::if_present;
use crate::model::extents::{Content, Extents};
use crate::model::frames::Frames;
use crate::{Code, Context, Error, Result};

/// The files that say which blocks of a data file can be read.
struct BlockLists {
    extents: File,
    filled: Option<File>,
}

/// The frames that a layer has on this host.
#[derive(Debug)]
pub struct PresentFrames {
    /// How the layer is cut into frames.
    pub layout: Frames,
    /// Their numbers, in order.
    pub numbers: Vec<usize>,
}

impl Layer {
    /// Opens the files of a layer that is sealed or being filled.
    ///
    /// Returns `None` for an overlay, and for an incomplete layer that has neither a fill from this
    /// boot nor a checkpoint.
    pub fn files(&self) -> Result<Option<LayerFiles>> {
        self.open_matching_files().context(|| self.cannot("open"))
    }

    /// Like [`Self::files`], but a sealed layer with any data comes with a map too, in which every frame has arrived.
    pub fn files_with_map(&self) -> Result<Option<LayerFiles>> {
        let Some(mut files) = self.files()? else {
            return Ok(None);
        };
        if files.filled.is_none() {
            files.filled = self.map_of_sealed(&files).context(|| self.cannot("open"))?;
        }
        Ok(Some(files))
    }

    fn map_of_sealed(&self, files: &LayerFiles) -> Result<Option<File>> {
        let extents = files.read_extents()?;
        if extents.bytes(Content::Data) == 0 {
            return Ok(None);
        }
        if let Some(map) = self.open_complete_map(&extents)? {
            return Ok(Some(map));
        }

        let _fillers_lock = self.lock_data()?;
        if self.state() != State::Sealed || !lock::is_still_at(&files.data, &self.data_path())? {
            return Ok(None);
        }
        if self.open_complete_map(&extents)?.is_none() {
            // The old map may be what a server has for an earlier data file, so it is not written.
            if_present(fs::remove_file(self.path.join(FILLED_MAP)))?;
            let frames = self.frames_of_sealed(&extents)?;
            Arrivals::format_complete(&self.create_file(FILLED_MAP)?, &frames)?;
        }
        Ok(self.open_if_present(FILLED_MAP)?)
    }

    /// The layer's map, if that is trusted and has every frame.
    fn open_complete_map(&self, extents: &Extents) -> Result<Option<File>> {
        let Some(map) = self.open_if_present(FILLED_MAP)? else {
            return Ok(None);
        };
        let is_complete = Arrivals::is_trusted(&map)?
            && Arrivals::open(map.try_clone()?, extents)?.missing_bytes()? == 0;
        Ok(is_complete.then_some(map))
    }

    /// A layer that has come from a store, or gone to one, has its object's frame size in its digest.
    fn frames_of_sealed(&self, extents: &Extents) -> Result<Frames> {
        let digest = self.digest_file()?.read();
        Ok(Frames::new(
            extents,
            digest.map(|digest| digest.frame_blocks),
        ))
    }

    /// The frames that are on this host, of a layer that is sealed or being filled.
    pub fn present_frames(&self) -> Result<Option<PresentFrames>> {
        let Some(contents) = self.contents_if_begun()? else {
            return Ok(None);
        };
        let Some(arrivals) = contents.arrivals else {
            let layout = self.frames_of_sealed(&contents.extents)?;
            let numbers = (0..layout.count()).collect();
            return Ok(Some(PresentFrames { layout, numbers }));
        };
        Ok(Some(PresentFrames {
            numbers: arrivals.arrived()?,
            layout: arrivals.frames,
        }))
    }

    /// A discard may replace the files while they are being opened, and the lists would then
    /// describe another copy of the data. So this tries until the data file has stayed in place.
    fn open_matching_files(&self) -> Result<Option<LayerFiles>> {
        loop {
            let data = self.open_if_present(DATA)?;
            let Some(BlockLists { extents, filled }) = self.open_block_lists()? else {
                return Ok(None);
            };

            if let Some(data) = data {
                if lock::is_still_at(&data, &self.data_path())? {
                    return Ok(Some(LayerFiles {
                        data,
                        extents,
                        filled,
                    }));
                }
            } else if !self.data_path().try_exists()? {
                return Err(Code::Corrupt.error("its data file is missing"));
            }
        }
    }

    fn open_block_lists(&self) -> Result<Option<BlockLists>> {
        // A fill ends by renaming its extent list, and one of the first release then removes its map.
        // Opening them in this order therefore finds either the fill's two files or the sealed list.
        let filled = self.open_if_present(FILLED_MAP)?;
        let pending = self.open_if_present(PENDING_EXTENTS)?;
        let sealed = self.open_if_present(EXTENTS)?;

        if let Some(extents) = sealed {
            return Ok(Some(BlockLists {
                extents,
                filled: None,
            }));
        }
        if let Some(extents) = pending
            && let Some(filled) = filled
            && self.trusts_or_restores(&filled)?
        {
            return Ok(Some(BlockLists {
                extents,
                filled: Some(filled),
            }));
        }
        Ok(None)
    }

    fn trusts_or_restores(&self, filled: &File) -> Result<bool> {
        if Arrivals::is_trusted(filled)? {
            return Ok(true);
        }
        // The file is asked again, since it may have been replaced before we had the lock.
        Ok(Arrivals::has_checkpoint(filled)?
            && self.restore_checkpoint()?
            && Arrivals::is_trusted(filled)?)
    }

    fn open_if_present(&self, name: &str) -> io::Result<Option<File>> {
        if_present(File::open(self.path.join(name)))
    }

    /// The contents of a layer that is sealed or being filled, or else `None`.
    pub fn contents_if_begun(&self) -> Result<Option<Contents>> {
        let Some(files) = self.files()? else {
            return Ok(None);
        };
        let contents = files.load().context(|| self.cannot("open"))?;
        Ok(Some(contents))
    }

    /// The contents of a layer of which every block can be read, or else `None`.
    pub fn contents_if_complete(&self) -> Result<Option<Contents>> {
        match self.contents_if_begun()? {
            Some(contents) if contents.is_complete()? => Ok(Some(contents)),
            _ => Ok(None),
        }
    }

    /// Like [`Self::contents_if_complete`], but an incomplete layer is an error.
    pub fn contents(&self) -> Result<Contents> {
        self.contents_if_complete()?
            .ok_or_else(|| self.missing_error())
    }

    /// The error for a layer that should be on this host and is not.
    pub fn missing_error(&self) -> Error {
        let id = self.id();
        let folder = self.parent().display();
        Code::Corrupt.error(format!("layer {id} is missing from {folder}"))
    }

    /// The blocks that an overlay or a sealed layer holds. Reading them changes nothing.
    pub fn extents(&self) -> Result<Extents> {
        if self.state() != State::Open {
            return Ok(self.contents()?.extents);
        }
        let failed = || self.cannot("read");
        let overlay = self.open_overlay_read_only().context(failed)?;
        overlay.held_extents().context(failed)
    }

    /// Opens the data file of a sealed layer as a plain image that is `size_bytes` long.
    ///
    /// The layer must never have been an overlay, since an overlay's file can have blocks that its
    /// extents leave out.
    pub fn open_image(&self, size_bytes: u64) -> Result<File> {
        let failed = || self.cannot("open");
        let data = self.contents().context(failed)?.data;
        self.extend_data(&data, size_bytes).context(failed)?;
        Ok(data)
    }

    /// A fill or a merge ends the data file at its last data block, which may come before the end
    /// of the image.
    fn extend_data(&self, data: &File, size_bytes: u64) -> io::Result<()> {
        if data.metadata()?.len() < size_bytes {
            let writable = File::options().write(true).open(self.data_path())?;
            writable.set_len(size_bytes)?;
        }
        Ok(())
    }
}
