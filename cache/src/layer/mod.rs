//! One layer's folder, and the steps from writable or empty to sealed.
//!
//! | files | state |
//! | --- | --- |
//! | `data`, `extents` | sealed: complete, durable, and never changed again |
//! | `data`, `map`, `live` | open: an overlay, or one that was swapped out and not yet sealed |
//! | anything else | incomplete: being filled from the store, or lost |
//!
//! `extents` gets its name last, after everything else is durable, so it alone proves a layer whole.

mod arrivals;
mod contents;
pub mod diff;
mod digest;
mod fill;
pub mod hints;
pub mod merge;
pub mod overlay;
pub mod stack;
pub mod stack_map;
mod stamp;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use self::arrivals::Arrivals;
pub use self::contents::{Contents, LayerFiles};
pub use self::digest::{Digest, DigestFile};
pub use self::fill::Fill;
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::layer::overlay::{Overlay, OverlayFiles};
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::model::extents::Extents;
use crate::model::id::LayerId;
use crate::{Code, Context, Result};

const DATA: &str = "data";
const EXTENTS: &str = "extents";
const DIGEST: &str = "hash";
const DURABLE_MAP: &str = "map";
const LIVE_MAP: &str = "live";
/// The extent list, until the data that it describes is complete and durable.
const PENDING_EXTENTS: &str = "extents.pending";
/// The map of the frames that a fill has published.
const FILLED_MAP: &str = "filled";
/// The index of the object that a fill reads.
const INDEX: &str = "index";
/// An empty file that a layer has from its creation until a durable record has the layer.
const UNRECORDED: &str = "unrecorded";

/// How far a layer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Complete, durable and immutable.
    Sealed,
    /// An overlay.
    Open,
    /// Being filled, or lost.
    Incomplete,
}

/// A layer's folder under a shared lock, which keeps it from being swept away.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    path: PathBuf,
    folder: File,
}

impl Layer {
    /// Makes the folder of a new layer.
    pub fn create(root: &Root) -> Result<Self> {
        let layer = Self::open(root, LayerId::random())?;
        layer.mark_unrecorded()?;
        Ok(layer)
    }

    /// Records that the layer is being made, so that it can be deleted if no record ever gets it.
    pub(crate) fn mark_unrecorded(&self) -> Result<()> {
        self.create_file(UNRECORDED)
            .map(drop)
            .context(|| self.doing("create"))
    }

    /// Locks a layer. One that has no folder gets an empty one, and so is incomplete.
    pub fn open(root: &Root, id: LayerId) -> Result<Self> {
        let path = root.layer(id);
        let open = || loop {
            let Some(folder) = if_present(File::open(&path))? else {
                match DirBuilder::new().mode(0o700).create(&path) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                        return Err(error);
                    }
                    _ => continue,
                }
            };
            folder.lock_shared()?;
            if lock::is_still_at(&folder, &path)? {
                return Ok(folder);
            }
        };
        let folder = open().context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { id, path, folder })
    }

    /// The layer's ID.
    pub fn id(&self) -> LayerId {
        self.id
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        state_of(&self.path)
    }

    /// Opens a layer only if it is sealed, and so makes no folder for one that is not here.
    pub fn open_sealed(root: &Root, id: LayerId) -> Result<Option<Self>> {
        let layer = (state(root, id) == State::Sealed)
            .then(|| Self::open(root, id))
            .transpose()?;
        Ok(layer.filter(|layer| layer.state() == State::Sealed))
    }

    /// The path of the data file, for a program that writes an image into a new layer.
    pub fn data_path(&self) -> PathBuf {
        self.path.join(DATA)
    }

    /// Makes the data file of a new layer that ends at `end`.
    pub fn create_data(&self, end: Block) -> Result<File> {
        let create = || {
            let data = self.create_file(DATA)?;
            data.set_len(end.offset()).map(|()| data)
        };
        create().context(|| self.doing("create"))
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

    /// The blocks that an overlay or a sealed layer holds, read without changing anything.
    pub fn extents(&self) -> Result<Extents> {
        if self.state() != State::Open {
            return Ok(self.contents()?.extents);
        }
        let read = || self.overlay_for_reading()?.held_extents();
        read().context(|| self.doing("read"))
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

    fn overlay_for_reading(&self) -> io::Result<OverlayFiles> {
        let [data, live, durable] =
            [DATA, LIVE_MAP, DURABLE_MAP].map(|name| File::open(self.path.join(name)));
        Ok(OverlayFiles::new([data?, live?, durable?]))
    }

    /// Notes that a disk uses the layer, which puts it last in line for eviction.
    pub fn touch(&self) {
        let _ = self.folder.set_modified(std::time::SystemTime::now());
    }

    /// Lets the layer be swept. Files that are open stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        self.folder.unlock()
    }

    /// Seals an overlay that nobody writes any more.
    pub fn seal_overlay(&self) -> Result<()> {
        let overlay = Overlay::attach(self.open_overlay()?).context(|| self.doing("open"))?;
        overlay.sync_data().context(|| self.doing("sync"))?;
        self.seal_flushed(&overlay.blocks().extents())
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

    /// Seals a new layer whose data file holds `extents`.
    pub fn seal_new(&self, data: &File, extents: &Extents) -> Result<()> {
        medium::sync(data)
            .and_then(|()| self.sync_folders())
            .context(|| self.doing("sync"))?;
        self.seal_flushed(extents)
    }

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
            self.id,
            self.parent().display()
        ))
    }

    fn write_extents(&self, extents: &Extents) -> Result<File> {
        let file = self.create_file(PENDING_EXTENTS)?;
        let bytes = extents.to_file()?;
        medium::write(&file, &bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        Ok(file)
    }

    fn publish(&self, pending: &File) -> Result<()> {
        medium::sync(pending)?;
        fs::rename(self.path.join(PENDING_EXTENTS), self.path.join(EXTENTS))?;
        self.drop_maps()
    }

    /// The maps go only once the name `extents` is durable, so their absence says that it is.
    fn drop_maps(&self) -> Result<()> {
        self.folder.sync_all()?;
        for name in [DURABLE_MAP, LIVE_MAP, FILLED_MAP, INDEX] {
            if_present(fs::remove_file(self.path.join(name)))?;
        }
        Ok(())
    }

    fn sync_folders(&self) -> io::Result<()> {
        self.folder.sync_all()?;
        medium::sync_folder(self.parent())
    }

    fn create_file(&self, name: &str) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path.join(name))
    }

    fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn doing(&self, verb: &str) -> String {
        format!("cannot {verb} layer {}", self.path.display())
    }
}

/// The descriptor that carries the lock.
impl AsFd for Layer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

/// Every layer that has a folder.
pub fn all(root: &Root) -> Result<Vec<LayerId>> {
    let list = || listed(root)?.collect::<io::Result<_>>();
    list().context(|| format!("cannot list {}", root.layers().display()))
}

/// Whether any layer has a folder.
pub fn has_any(root: &Root) -> io::Result<bool> {
    Ok(listed(root)?.next().transpose()?.is_some())
}

fn listed(root: &Root) -> io::Result<impl Iterator<Item = io::Result<LayerId>>> {
    let id_of = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    Ok(fs::read_dir(root.layers())?.filter_map(move |entry| entry.map(id_of).transpose()))
}

/// Notes that a durable record has the layer.
pub(crate) fn mark_recorded(root: &Root, id: LayerId) {
    // Most have had a record before. A mark that stays does harm only if the layer's record is lost as well.
    let _ = fs::remove_file(root.layer(id).join(UNRECORDED));
}

/// Whether the layer's own folder shows that its creation never finished.
pub fn is_unfinished(root: &Root, id: LayerId) -> bool {
    let path = root.layer(id);
    let has = |name| path.join(name).exists();
    if has(UNRECORDED) {
        return true;
    }
    let has_no_data = match fs::metadata(path.join(DATA)) {
        Ok(data) => data.blocks() == 0,
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    state_of(&path) == State::Incomplete && (has(PENDING_EXTENTS) || has_no_data)
}

/// How far a layer has come, at this moment.
pub fn state(root: &Root, id: LayerId) -> State {
    state_of(&root.layer(id))
}

/// Whether a layer is an overlay, or was one and its seal is not known to be durable.
pub fn has_overlay_map(root: &Root, id: LayerId) -> bool {
    root.layer(id).join(DURABLE_MAP).exists()
}

fn state_of(path: &Path) -> State {
    // A seal makes `extents` before it removes `map`, so asking in this order never misses both.
    let open = path.join(DURABLE_MAP).exists();
    match (path.join(EXTENTS).exists(), open) {
        (true, _) => State::Sealed,
        (false, true) => State::Open,
        (false, false) => State::Incomplete,
    }
}

/// The inode of a layer's data file, if it has one.
pub fn data_inode(root: &Root, id: LayerId) -> Option<u64> {
    fs::metadata(root.layer(id).join(DATA))
        .ok()
        .map(|data| data.ino())
}

/// The space that a layer's data takes on this host.
pub fn allocated_bytes(root: &Root, id: LayerId) -> u64 {
    fs::metadata(root.layer(id).join(DATA)).map_or(0, |data| data.blocks() * 512)
}
