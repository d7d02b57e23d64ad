//! A layer as an overlay: creating, linking, opening and checking its three files.

use std::fs::{self, File};
use std::io;

use super::file_names::{DATA, DURABLE_MAP, LIVE_MAP};
use super::folder::Layer;
use super::overlay::OverlayFiles;
use crate::host::medium;
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::{Code, Context, Result};

impl Layer {
    /// Makes a new layer into a durable, empty overlay that ends at `end`.
    pub fn start_overlay(&self, end: Block) -> Result<()> {
        let start = || {
            let files = [
                self.create_file(DATA)?,
                self.create_file(LIVE_MAP)?,
                self.create_file(DURABLE_MAP)?,
            ];
            OverlayFiles::new(files).format(end)?;
            self.folder.sync_all()?;
            Result::Ok(medium::sync_folder(self.parent())?)
        };
        start().context(|| self.doing("create"))
    }

    /// Makes a new layer into a durable overlay that has the very files of `old`. The caller holds the writer lock.
    pub fn link_overlay(&self, old: &Self) -> Result<()> {
        let link_file = |name| if_present(fs::hard_link(old.path.join(name), self.path.join(name)));
        let link = || {
            // A live map that is missing is rebuilt.
            link_file(LIVE_MAP)?;
            for name in [DATA, DURABLE_MAP] {
                link_file(name)?
                    .ok_or_else(|| Code::Corrupt.error(format!("its file {name:?} is missing")))?;
            }
            Result::Ok(self.sync_folders()?)
        };
        link().context(|| old.doing("link"))
    }

    /// Opens an overlay and recovers it. The caller holds the disk's writer lock.
    pub fn open_overlay(&self) -> Result<OverlayFiles> {
        let open = || {
            let existing = |name| {
                let file = if_present(
                    File::options()
                        .read(true)
                        .write(true)
                        .open(self.path.join(name)),
                )?;
                file.ok_or_else(|| Code::Corrupt.error(format!("its file {name:?} is missing")))
            };
            let (data, durable) = (existing(DATA)?, existing(DURABLE_MAP)?);
            let files = OverlayFiles::new([data, self.create_file(LIVE_MAP)?, durable]);
            files.recover().map(|()| files)
        };
        open().context(|| self.doing("open"))
    }

    /// Checks that an overlay's files are whole, without touching them, since it may be in use.
    pub fn check_overlay(&self) -> Result<()> {
        let check = || self.overlay_for_reading()?.check();
        check().context(|| self.doing("verify"))
    }

    pub(super) fn overlay_for_reading(&self) -> io::Result<OverlayFiles> {
        let [data, live, durable] =
            [DATA, LIVE_MAP, DURABLE_MAP].map(|name| File::open(self.path.join(name)));
        Ok(OverlayFiles::new([data?, live?, durable?]))
    }
}
