//! A layer's folder, and the locks on it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::file_names::{DATA, UNRECORDED};
use super::inventory::{self, State};
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::{Context, Result};

/// A layer's folder under a shared lock. While the lock is held, the layer is neither swept nor
/// evicted.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    pub(super) path: PathBuf,
    /// The open folder, which carries the lock.
    pub(super) folder: File,
}

impl Layer {
    /// Makes the folder of a new layer.
    pub fn create(root: &Root) -> Result<Self> {
        let layer = Self::open(root, LayerId::random())?;
        layer.mark_unrecorded()?;
        Ok(layer)
    }

    /// Locks a layer. A layer that has no folder gets an empty one, and so is incomplete.
    pub fn open(root: &Root, id: LayerId) -> Result<Self> {
        let path = root.layer(id);
        let folder = lock_folder(&path).context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { id, path, folder })
    }

    /// Locks a layer only if it is sealed. It makes no folder for a layer that is not on this host.
    pub fn open_sealed(root: &Root, id: LayerId) -> Result<Option<Self>> {
        if inventory::state(root, id) != State::Sealed {
            return Ok(None);
        }
        let layer = Self::open(root, id)?;
        // It may have been evicted before we had the lock.
        if layer.state() != State::Sealed {
            return Ok(None);
        }
        Ok(Some(layer))
    }

    /// Gives a sealed layer that no record has yet another ID, durably. Returns false, and changes nothing,
    /// if that ID has a folder, or if the filesystem cannot promise to leave such a folder alone.
    pub fn rename(&mut self, root: &Root, id: LayerId) -> Result<bool> {
        let path = root.layer(id);
        match rustix::fs::renameat_with(CWD, &self.path, CWD, &path, RenameFlags::NOREPLACE) {
            Ok(()) => {}
            Err(Errno::EXIST | Errno::INVAL) => return Ok(false),
            Err(errno) => return Err(errno).context(|| self.cannot("rename")),
        }
        self.id = id;
        self.path = path;
        medium::sync_folder(self.parent()).context(|| self.cannot("rename"))?;
        Ok(true)
    }

    /// The layer's ID.
    pub fn id(&self) -> LayerId {
        self.id
    }

    /// The layer's state at this moment.
    pub fn state(&self) -> State {
        inventory::state_of(&self.path)
    }

    /// The path of the data file.
    pub fn data_path(&self) -> PathBuf {
        self.path.join(DATA)
    }

    /// Makes the data file of a new layer that ends at `end`.
    pub fn create_data(&self, end: Block) -> Result<File> {
        let failed = || self.cannot("create");
        let data = self.create_file(DATA).context(failed)?;
        data.set_len(end.offset()).context(failed)?;
        Ok(data)
    }

    /// Notes that a disk uses the layer, which puts it last in line for eviction.
    pub fn touch(&self) {
        // If this fails, the layer is only evicted sooner than it would have been.
        let _ = self.folder.set_modified(SystemTime::now());
    }

    /// Lets the layer be swept or evicted. Files that are open stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        self.folder.unlock()
    }

    /// Marks the layer as being made, so that it can be deleted if no record ever gets it.
    pub(crate) fn mark_unrecorded(&self) -> Result<()> {
        self.create_file(UNRECORDED)
            .context(|| self.cannot("create"))?;
        Ok(())
    }

    /// Opens the data file under an exclusive lock, which fills, repairs and discards take in turn.
    ///
    /// A discard removes the data file last. So while the lock is held, the other files in the
    /// folder belong to this data file.
    pub(super) fn lock_data(&self) -> io::Result<File> {
        loop {
            let data = self.create_file(DATA)?;
            data.lock()?;
            if lock::is_still_at(&data, &self.data_path())? {
                return Ok(data);
            }
        }
    }

    /// Makes the names of the layer's files durable, and then the name of its folder.
    pub(super) fn sync_folders(&self) -> io::Result<()> {
        self.folder.sync_all()?;
        medium::sync_folder(self.parent())
    }

    /// Opens one of the layer's files, and creates it if it is missing.
    pub(super) fn create_file(&self, name: &str) -> io::Result<File> {
        medium::open_or_create(&self.path.join(name))
    }

    /// The folder of all layers.
    pub(super) fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The start of an error's message, such as `cannot seal layer PATH`.
    pub(super) fn cannot(&self, verb: &str) -> String {
        format!("cannot {verb} layer {}", self.path.display())
    }
}

/// The descriptor that carries the lock.
impl AsFd for Layer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

/// Opens a folder under a shared lock, and creates it if it is missing.
fn lock_folder(path: &Path) -> io::Result<File> {
    loop {
        let Some(folder) = if_present(File::open(path))? else {
            create_folder(path)?;
            continue;
        };
        folder.lock_shared()?;
        // It may have been moved to the trash while we waited for the lock.
        if lock::is_still_at(&folder, path)? {
            return Ok(folder);
        }
    }
}

fn create_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        // Another process has just made it.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}
