//! File locks that end with their process, and that notice when their file has been removed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::host::root::{Root, RunFile};
use crate::model::error::if_present;
use crate::model::id::RecordId;
use crate::{Context, Result};

/// Whether `path` still leads to `file`.
///
/// `flock` succeeds on a file that has been removed or renamed, so every lock is followed by this
/// check.
pub fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    let opened = file.metadata()?;
    let Some(named) = if_present(fs::metadata(path))? else {
        return Ok(false);
    };
    Ok(named.dev() == opened.dev() && named.ino() == opened.ino())
}

/// Takes an exclusive lock if nobody holds one of any kind. Returns whether it did.
pub fn try_exclusive(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A lock that is held until it is dropped. Its file is empty, and so needs no space on the disk.
#[derive(Debug)]
pub struct Lock {
    file: File,
}

impl Lock {
    /// Waits for the exclusive lock on `path`.
    pub fn wait(path: &Path) -> Result<Self> {
        Self::take_blocking(path, File::lock).context(|| cannot_lock(path))
    }

    /// Waits for a shared lock on `path`.
    pub fn wait_shared(path: &Path) -> Result<Self> {
        Self::take_blocking(path, File::lock_shared).context(|| cannot_lock(path))
    }

    /// Takes the exclusive lock on `path` if it is free.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        Self::take_if_free(path).context(|| cannot_lock(path))
    }

    /// Takes a disk's edit lock, once no other command is changing the disk's record.
    pub fn edit(root: &Root, disk: RecordId) -> Result<Self> {
        Self::wait(&root.run_file(disk, RunFile::EditLock))
    }

    fn take_blocking(path: &Path, lock: fn(&File) -> io::Result<()>) -> io::Result<Self> {
        loop {
            let file = open_lock_file(path)?;
            lock(&file)?;
            if is_still_at(&file, path)? {
                return Ok(Self { file });
            }
        }
    }

    fn take_if_free(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = open_lock_file(path)?;
            if !try_exclusive(&file)? {
                return Ok(None);
            }
            if is_still_at(&file, path)? {
                return Ok(Some(Self { file }));
            }
        }
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn open_lock_file(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

fn cannot_lock(path: &Path) -> String {
    format!("cannot lock {}", path.display())
}
