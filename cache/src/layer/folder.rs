//! A layer's folder, and the locks on it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::file_names::{DATA, UNRECORDED};
use super::inventory::{State, state, state_of};
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::{Context, Result};

/// A layer's folder under a shared lock, which keeps it from being swept away.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    pub(super) path: PathBuf,
    pub(super) folder: File,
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

    /// Notes that a disk uses the layer, which puts it last in line for eviction.
    pub fn touch(&self) {
        let _ = self.folder.set_modified(std::time::SystemTime::now());
    }

    /// Lets the layer be swept. Files that are open stay readable.
    pub fn unlock(&self) -> io::Result<()> {
        self.folder.unlock()
    }

    /// The data file, locked. A discard removes it last, so the other files are this one's until the lock goes.
    pub(super) fn take_turn(&self) -> io::Result<File> {
        loop {
            let data = self.create_file(DATA)?;
            data.lock()?;
            if crate::host::lock::is_still_at(&data, &self.data_path())? {
                return Ok(data);
            }
        }
    }

    pub(super) fn sync_folders(&self) -> io::Result<()> {
        self.folder.sync_all()?;
        medium::sync_folder(self.parent())
    }

    pub(super) fn create_file(&self, name: &str) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path.join(name))
    }

    pub(super) fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn doing(&self, verb: &str) -> String {
        format!("cannot {verb} layer {}", self.path.display())
    }
}

/// The descriptor that carries the lock.
impl AsFd for Layer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
