//! A layer's folder, and the locks on it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::file_names::{DATA, UNRECORDED};
use super::inventory::{self, State};
use super::readers;
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::block::Block;
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::{Context, Result};

/// A layer's folder under a shared lock. While the lock is held, the layer is not swept, and none of it
/// is evicted.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    pub(super) path: PathBuf,
    /// The open folder, which carries the lock.
    pub(super) folder: File,
    /// The open data file, which carries the lock that [`Self::allow_frame_eviction`] takes instead.
    watched_data: Option<File>,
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
        Ok(Self {
            id,
            path,
            folder,
            watched_data: None,
        })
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

    /// The space that the layer's data takes on this host.
    pub fn allocated_bytes(&self) -> u64 {
        inventory::allocated_bytes_of(&self.path)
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

    /// Lets the layer be swept, or evicted as a whole. All that can be read from `data` stays readable.
    pub(super) fn allow_deletion(&self, data: &File) -> io::Result<()> {
        readers::keep_all_frames(data)?;
        self.folder.unlock()
    }

    /// Lets frames be evicted, while the layer itself stays. From now on, every read of `data` must be checked by a
    /// [`super::FrameWatch`] on `map`.
    pub fn allow_frame_eviction(&mut self, data: &File, map: &File) -> io::Result<()> {
        // The lock needs an open of its own, so that it does not live on in a worker.
        let watched_data = File::open(self.data_path())?;
        if watched_data.metadata()?.ino() != data.metadata()?.ino() {
            // The layer's files have been replaced, and the folder's lock is all that covers the new ones.
            return Ok(());
        }
        readers::register(&watched_data, map)?;
        self.watched_data = Some(watched_data);
        self.folder.unlock()
    }

    /// Undoes [`Self::allow_frame_eviction`]. It waits for an eviction that is under way.
    pub fn forbid_frame_eviction(&self) -> io::Result<()> {
        self.folder.lock_shared()
    }

    /// Keeps frames from being evicted until the result is dropped. Unlike the layer's own lock, it can be taken by
    /// several threads, each for itself.
    pub(super) fn postpone_frame_eviction(&self) -> io::Result<Option<File>> {
        if self.watched_data.is_none() {
            return Ok(None);
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::openat(&self.folder, ".", flags, Mode::empty())?);
        folder.lock_shared()?;
        Ok(Some(folder))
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
