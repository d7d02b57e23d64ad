//! Creates, links, opens and checks the three files of a layer that is an overlay.

use std::fs::{self, File};
use std::io;

use super::file_names::{DATA, DURABLE_MAP, FIRST_WRITE, LIVE_MAP};
use super::folder::Layer;
use super::overlay::OverlayFiles;
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::{Code, Context, Error, Result};

impl Layer {
    /// Makes a new layer into a durable, empty overlay that ends at `end`.
    pub fn start_overlay(&self, end: Block) -> Result<()> {
        self.create_overlay_files(end)
            .context(|| self.cannot("create"))
    }

    fn create_overlay_files(&self, end: Block) -> Result<()> {
        let data = self.create_file(DATA)?;
        let live = self.create_file(LIVE_MAP)?;
        let durable = self.create_file(DURABLE_MAP)?;
        OverlayFiles::new([data, live, durable]).format(end)?;
        self.sync_folders()?;
        Ok(())
    }

    /// Makes a new layer into a durable overlay whose files are hard links to those of `old`. The
    /// caller holds the disk's writer lock.
    pub(crate) fn link_overlay(&self, old: &Self) -> Result<()> {
        self.link_overlay_files(old).context(|| old.cannot("link"))
    }

    fn link_overlay_files(&self, old: &Self) -> Result<()> {
        let link = |name| if_present(fs::hard_link(old.path.join(name), self.path.join(name)));
        // The live map may be missing, since it can be rebuilt. The other two cannot.
        link(LIVE_MAP)?;
        for name in [DATA, DURABLE_MAP] {
            link(name)?.ok_or_else(|| missing_file(name))?;
        }
        link(FIRST_WRITE)?;
        self.sync_folders()?;
        Ok(())
    }

    /// Opens an overlay and recovers it. The caller holds the disk's writer lock.
    pub fn open_overlay(&self) -> Result<OverlayFiles> {
        self.open_and_recover().context(|| self.cannot("open"))
    }

    fn open_and_recover(&self) -> Result<OverlayFiles> {
        let data = self.open_existing(DATA)?;
        let durable = self.open_existing(DURABLE_MAP)?;
        let live = self.create_file(LIVE_MAP)?;
        let files = OverlayFiles::new([data, live, durable]);
        files.recover()?;
        Ok(files)
    }

    fn open_existing(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        let opened = File::options().read(true).write(true).open(path);
        if_present(opened)?.ok_or_else(|| missing_file(name))
    }

    /// Checks that an overlay's files are whole. It changes nothing, since they may be in use.
    pub fn check_overlay(&self) -> Result<()> {
        let failed = || self.cannot("verify");
        let overlay = self.open_overlay_read_only().context(failed)?;
        overlay.check().context(failed)
    }

    pub(super) fn open_overlay_read_only(&self) -> io::Result<OverlayFiles> {
        let data = File::open(self.path.join(DATA))?;
        let live = File::open(self.path.join(LIVE_MAP))?;
        let durable = File::open(self.path.join(DURABLE_MAP))?;
        Ok(OverlayFiles::new([data, live, durable]))
    }
}

fn missing_file(name: &str) -> Error {
    Code::Corrupt.error(format!("its file {name:?} is missing"))
}
